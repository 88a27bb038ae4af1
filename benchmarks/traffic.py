"""Counts the collectives and bytes of an update and a weight sync on 4 CPU ranks, beside the formula of `check`."""

import os
import tempfile
from collections import Counter
from typing import Any

import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.utils._python_dispatch import TorchDispatchMode

from spmd_rl.engine.memory.traffic import Passes, sync_traffic, update_traffic
from spmd_rl.jobs.parts import open_models
from spmd_rl.models.instantiate import skeleton
from spmd_rl.models.lora import add_adapters
from tests.support.gradients import Rig, make_groups
from tests.support.jobs import on_ranks
from tests.support.models import make_model

LAYOUTS = [
    ("llama", ""),
    ("llama", "actor.fsdp_config.keep_gathered=true"),
    ("llama", "actor.fsdp_config.fsdp_size=2 model.lora_rank=4"),
    ("llama", "actor.ulysses_sequence_parallel_size=4 model.enable_gradient_checkpointing=true"),
    ("qwen3-moe", "actor.expert_parallel_size=2"),
]


class Counting(TorchDispatchMode):
    """Sees the collectives on tensors. Bytes are those that leave the rank in a ring."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[str] = Counter()
        self.sent: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match str(func).rpartition(".")[0]:
            case "c10d._allgather_base_":
                self._add("all-gather", args[0].nbytes, args[2])
            case "_c10d_functional.all_gather_into_tensor":
                self._add("all-gather", args[0].nbytes * args[1], args[2])
            case "c10d._reduce_scatter_base_":
                self._add("reduce-scatter", args[1].nbytes, args[2])
            case "c10d.allreduce_" if args[0][0].is_floating_point():
                self._add("all-reduce", 2 * args[0][0].nbytes, args[1])
            case "c10d.alltoall_base_" if args[1].is_floating_point():
                self._add("all-to-all", args[1].nbytes, args[2])
            case "spmd_rl.all_to_all":
                self._add("all-to-all", args[0].nbytes, args[1])
        return func(*args, **(kwargs or {})) if all(kind.__name__ != "DTensor" for kind in types) else NotImplemented

    def _add(self, kind: str, size: int, group: Any) -> None:
        ranks = (_resolve_process_group(group) if isinstance(group, str) else dist.ProcessGroup.unbox(group)).size()
        self.calls[kind] += ranks > 1
        self.sent[kind] += size * (ranks - 1) // ranks


def count(ranks: Any, folders: dict[str, str]) -> list[dict[str, tuple[int, int, int]]]:
    """For each layout and kind: this rank's calls, its bytes, and the formula's."""
    results = []
    for name, layout in LAYOUTS:
        rig = Rig(ranks, folders[name], layout.split())
        with Counting() as counted:
            metrics = rig.update(make_groups([(10, (40,) * 4)] * 8), budget=200 // rig.dims.sp_size)
            list(rig.policy.named_weights())
        model = add_adapters(skeleton(open_models(rig.config).policy), rig.config.model)
        work = metrics["perf/micro_batches"], metrics["perf/computed_tokens"] // ranks.size
        passes = Passes(*work, rig.policy.keeps_gathered, rig.config.model.enable_gradient_checkpointing, width=4)
        formula = update_traffic(model, rig.dims, passes) + sync_traffic(model.num_parameters(), rig.dims, width=4)
        results.append(
            {kind: (counted.calls[kind], counted.sent[kind], formula[kind]) for kind in counted.sent | formula}
        )
    return results


def main() -> None:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: make_model(f"{scratch}/{name}", name) for name, _ in LAYOUTS}
        from benchmarks.traffic import count  # by the name under which the ranks find it

        for (name, layout), kinds in zip(LAYOUTS, on_ranks(4, count, folders)[0], strict=True):
            print(name, layout)
            for kind, (calls, sent, formula) in kinds.items():
                print(f"  {kind:15}{calls:4} calls{sent:10,} bytes; the formula says {formula / sent:.3f} times that")


if __name__ == "__main__":
    main()
