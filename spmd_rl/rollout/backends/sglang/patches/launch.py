"""Starts SGLang 0.5.17 with our changes."""

from functools import partial
from typing import Any

from spmd_rl.rollout.backends.sglang.patches import bursts, earliest_end
from spmd_rl.rollout.backends.sglang.patches.sampler import FusedEngine


class PatchedEngine(FusedEngine):
    def __init__(self, decode_steps: int = 1, **arguments: Any) -> None:
        self.run_scheduler_process_func = partial(_run_scheduler, decode_steps)  # type: ignore[method-assign]
        super().__init__(**arguments)

    @classmethod
    def _launch_detokenizer_subprocesses(cls, server_args: Any, **others: Any) -> tuple[list[Any], list[str]]:
        """Without a tokenizer that process gets no work, yet it would import all of SGLang on every rank."""
        if server_args.skip_tokenizer_init:
            return [], []
        return super()._launch_detokenizer_subprocesses(server_args, **others)


def _run_scheduler(decode_steps: int, *args: Any, **kwargs: Any) -> None:
    earliest_end.install()
    if decode_steps > 1:
        bursts.install(decode_steps)
    FusedEngine.run_scheduler_process_func(*args, **kwargs)
