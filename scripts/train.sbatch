#!/usr/bin/env bash
# From the project's folder, with its environment active:
#   sbatch [--nodes=4 --partition=...] scripts/train.sbatch CONFIG.yaml [key=value ...]
# Options for launch.sh may come first, as in: scripts/train.sbatch --max-restarts=2 CONFIG.yaml
#SBATCH --job-name=spmd_rl-train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
# This many seconds before the limit the job saves, exits and is requeued. Allow for one update and one save.
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

options=()
while [[ ${1:-} == --*=* ]]; do options+=("$1") && shift; done
exec "${SPMD_RL_LAUNCH:-scripts/launch.sh}" --requeue "${options[@]}" train "$@"
