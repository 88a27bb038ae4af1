"""`spmd_rl report`: runs as one HTML file."""
