"""Messages that explain a failure or a stall."""

import errno
import re
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Mapping

import torch

from spmd_rl.errors import RunError, UsageError

_OFFLOAD = "actor.fsdp_config.optimizer_offload=true"
_TRAINER_MEMORY = (
    f"lower actor.ppo_max_token_len_per_gpu, set model.enable_gradient_checkpointing=true or {_OFFLOAD}, or add GPUs. "
    "If one sequence is too long for a GPU, raise actor.ulysses_sequence_parallel_size"
)
ENGINE_MEMORY = (
    "lower rollout.gpu_memory_utilization or rollout.max_num_seqs, or raise rollout.tensor_model_parallel_size"
)
_MEMORY_ADVICE = {
    **dict.fromkeys(("update_actor", "update_critic", "old_log_prob", "ref", "teacher", "values"), _TRAINER_MEMORY),
    "update_weights": "lower rollout.gpu_memory_utilization or rollout.update_weights_bucket_megabytes",
    "measure_memory": f"set {_OFFLOAD}, or add GPUs",
    "load_model": f"set {_OFFLOAD}, or add GPUs: training keeps 16 bytes per parameter, divided among the ranks",
}


def describe_failure(error: BaseException, rank: int, phase: str) -> str:
    if isinstance(error, UsageError):
        return str(error)
    where = f"rank {rank} failed in phase {phase}"
    if isinstance(error, RunError):
        return f"{where}: {error}"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{where}: the disk is full ({error}). Free some space, then run the same command again"
    trace = "".join(traceback.format_exception(error)).rstrip()
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        advice = _MEMORY_ADVICE.get(phase, ENGINE_MEMORY)
        return f"{trace}\nrank {rank} ran out of memory in phase {phase}: {advice}"
    return f"{where}:\n{trace}"


def is_lost_peer(error: BaseException) -> bool:
    """Whether this looks like the effect of another rank's failure, rather than a cause."""
    return re.search(r"gloo|nccl|connection (closed|reset)", str(error), re.IGNORECASE) is not None


def own_stacks() -> str:
    """Where the main thread and the rollout threads are, innermost frames last."""
    frames = sys._current_frames()
    return "".join(
        f"  thread {thread.name}:\n" + "".join(traceback.format_stack(frames[thread.ident], limit=12))
        for thread in threading.enumerate()
        if thread.ident in frames and thread.name.startswith(("MainThread", "rollout", "checkpoint"))
    )


def describe_stall(reports: Mapping[int, tuple[str, bool, str]], size: int, seconds: float) -> str:
    """`reports` has (phase, whether it waits for others, stacks) from each rank that still answers."""
    lines = [f"no progress for {seconds:g} s (trainer.stall_timeout)"]
    if silent := sorted(set(range(size)) - set(reports)):
        return f"{lines[0]}\nrank {_listed(silent)} is stuck: frozen, or cut off from the others"
    working = {rank: report for rank, report in reports.items() if not report[1]} or reports
    # A rank inside a collective is most likely waiting for one that never got there.
    outside = {rank: report for rank, report in working.items() if not _in_collective(report[2])}
    alike = defaultdict(list)
    for rank, (phase, _, stacks) in sorted((outside or working).items()):
        alike[phase, stacks].append(rank)
    for (phase, stacks), ranks in sorted(alike.items(), key=lambda item: len(item[1]))[:3]:
        lines.append(f"rank {_listed(ranks)} is stuck in phase {phase}:\n{stacks.rstrip()}")
    return "\n".join(lines)


def _in_collective(stacks: str) -> bool:
    main = stacks.split("  thread ")[1]
    return "torch/distributed" in main.rsplit('File "', 1)[-1]


def _listed(ranks: list[int]) -> str:
    return ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
