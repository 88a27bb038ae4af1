"""The checks of `spmd_rl doctor`."""
