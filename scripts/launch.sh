#!/usr/bin/env bash
# Starts spmd_rl under torchrun, once per GPU, on one node or many.
#
# Usage: launch.sh [OPTIONS] COMMAND [CONFIG.yaml ...] [key=value ...]
#
#   --nproc N           ranks on each node (default: its GPUs, or 1)
#   --nnodes N          with --node-rank and --master-addr: run this script on each node
#   --node-rank N       from 0
#   --master-addr HOST  node 0
#   --master-port PORT  default: 29500, or one derived from the Slurm job
#   --max-restarts N    restart all ranks this often after a failure (default: 0)
#   --container 'CMD'   goes before Python, as in 'apptainer exec --nv image.sif'
#   --python PATH       default: $PYTHON, or python3
#   --requeue           under Slurm: requeue the job after a SIGUSR1
#
# In a Slurm allocation it runs itself on every node, and needs no rendezvous options.
# SIGUSR1, SIGTERM and Ctrl-C make the ranks save and exit. A second Ctrl-C gives them 30 s more.
set -euo pipefail

original=("$@")
nproc='' nnodes='' node_rank='' master_addr='' master_port='' max_restarts=0 container='' requeue=''
python=${PYTHON:-python3}
received='' child=''

fail() {
  echo "launch.sh: $1" >&2
  exit 2
}

usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
}

count_gpus() {
  local count
  if [[ -n ${CUDA_VISIBLE_DEVICES+set} ]]; then
    count=$(tr ',' '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[^-]' || true)
  else
    count=$(nvidia-smi -L 2>/dev/null | grep -c '^GPU' || true)
  fi
  echo $((count > 0 ? count : 1))
}

# True in a batch script or salloc's shell, whose step numbers are unset or near 2^32.
is_outside_slurm_step() {
  [[ -n ${SLURM_JOB_ID:-} && ${SLURM_STEP_ID:-4294967295} -gt 4294967000 ]]
}

take_rendezvous_from_slurm() {
  nnodes=$SLURM_STEP_NUM_NODES node_rank=$SLURM_NODEID
  master_port=${master_port:-$((20000 + (SLURM_JOB_ID * 16 + SLURM_STEP_ID) % 10000))}
  if [[ -z $master_addr && $nnodes -gt 1 ]]; then
    local first
    first=$(scontrol show hostnames "$SLURM_STEP_NODELIST" | sed -n 1p)
    master_addr=$(scontrol show node "$first" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
  fi
}

# The processes under $1 that torchrun started; a container may put others between.
ranks_under() {
  local pid
  for pid in $(pgrep -P "$1"); do
    if grep -qz '^TORCHELASTIC_RUN_ID=' "/proc/$pid/environ" 2>/dev/null; then echo "$pid"; else ranks_under "$pid"; fi
  done
}

# SIGUSR1 would kill torchrun and its SIGTERM allows 30 s, so every signal goes to the ranks as a warning.
# srun passes one on by itself, to this script on each node.
send_warning() {
  local targets=("$child")
  if [[ $1 != srun ]]; then mapfile -t targets < <(ranks_under "$child"); fi
  if ((${#targets[@]})); then kill -USR1 "${targets[@]}" 2>/dev/null || true; fi
}

# Runs a command to its end. A warning is repeated each second, since a rank that is starting up cannot hear yet.
supervise() {
  trap 'received=USR1' USR1
  trap 'received=TERM' TERM HUP
  trap 'if [[ $received == INT ]]; then kill -TERM "$child"; fi; received=INT' INT
  set -m # a process group of its own, so that a terminal's Ctrl-C reaches only this script
  (
    trap '' USR1
    exec "$@" </dev/null
  ) &
  child=$!
  set +m
  while kill -0 "$child" 2>/dev/null; do
    if [[ -n $received ]]; then send_warning "$1"; fi
    sleep 1 &
    wait $! || true
  done
  status=0
  wait "$child" || status=$?
  if [[ $status == 0 && $received =~ TERM|INT ]]; then status=$((128 + $(kill -l "$received"))); fi
}

while [[ ${1:-} == -* ]]; do
  option=${1%%=*}
  case $option in
    -h | --help) usage && exit ;;
    --requeue) requeue=yes ;;
    --nproc | --nnodes | --node-rank | --master-addr | --master-port | --max-restarts | --container | --python)
      if [[ $1 == *=* ]]; then value=${1#*=}; else shift && value=${1:-}; fi
      [[ -n $value ]] || fail "$option needs a value"
      [[ $option =~ addr|container|python || $value =~ ^[0-9]+$ ]] || fail "$option takes a number, not '$value'"
      option=${option#--}
      printf -v "${option//-/_}" %s "$value"
      ;;
    *) fail "unknown option $option; see --help" ;;
  esac
  shift
done
(($#)) || fail "name a command, such as train; see --help"

if [[ -z $nnodes ]] && is_outside_slurm_step; then
  # Older srun versions give each task one core unless told again.
  supervise srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \
    ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} --kill-on-bad-exit=1 \
    bash "$(readlink -f "$0")" "${original[@]}"
  if [[ -n $requeue && $received == USR1 ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
  exit "$status"
fi

if [[ -z $nnodes && -n ${SLURM_STEP_NUM_NODES:-} ]]; then take_rendezvous_from_slurm; fi
rendezvous=(--standalone --local-addr=127.0.0.1)
if [[ ${nnodes:-1} -gt 1 ]]; then
  [[ -n $node_rank && -n $master_addr ]] || fail "--nnodes needs --node-rank and --master-addr"
  [[ $node_rank -lt $nnodes ]] || fail "--node-rank must be below --nnodes"
  rendezvous=(--nnodes="$nnodes" --node-rank="$node_rank" --master-addr="$master_addr" --master-port="${master_port:-29500}")
  # torchrun waits for the nodes before any rank starts: 15 minutes, and it names none.
  if [[ $1 == doctor ]]; then
    rendezvous+=(--rdzv-conf=timeout=120)
    echo "launch.sh: node $node_rank of $nnodes ($HOSTNAME) joins at $master_addr:${master_port:-29500}." \
      "If torchrun times out, start the node that lacks this line, or open that port to the node that cannot connect." >&2
  fi
fi
read -ra prefix <<<"$container"
supervise "${prefix[@]}" "$python" -m torch.distributed.run "${rendezvous[@]}" \
  --nproc-per-node="${nproc:-$(count_gpus)}" --max-restarts="$max_restarts" -m spmd_rl "$@"
exit "$status"
