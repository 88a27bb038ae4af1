#!/usr/bin/env bash
# From the project's folder, with its environment active, and with the options that the real job will have:
#   sbatch [--nodes=4 --partition=...] scripts/doctor.sbatch [CONFIG.yaml] [key=value ...]
# Options for launch.sh may come first, as in: scripts/doctor.sbatch --nproc=4
#SBATCH --job-name=spmd_rl-doctor
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=00:20:00
set -euo pipefail

options=()
while [[ ${1:-} == --*=* ]]; do options+=("$1") && shift; done
exec "${SPMD_RL_LAUNCH:-scripts/launch.sh}" "${options[@]}" doctor "$@"
