"""Starts SGLang 0.5.17 with our changes."""

import atexit
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from spmd_rl.rollout.backends.sglang.patches import (
    bursts,
    earliest_end,
    early_start,
    few_tokens,
    parallel_builds,
    route_capture,
    shared_prefixes,
)
from spmd_rl.rollout.backends.sglang.patches.sampler import FusedEngine


class PatchedEngine(FusedEngine):
    def __init__(
        self, pause: Callable[[], None], decode_steps: int = 1, cascade_attention: bool = False, **arguments: Any
    ) -> None:
        try:
            with early_start.pausing_after_spawn(type(self), pause) as gate:
                run = partial(_run_scheduler, gate, decode_steps, cascade_attention)
                self.run_scheduler_process_func = run  # type: ignore[method-assign]
                super().__init__(**arguments)
        finally:
            atexit.unregister(self.shutdown)  # it would kill all of the caller's children

    @classmethod
    def _launch_detokenizer_subprocesses(cls, server_args: Any, **others: Any) -> tuple[list[Any], list[str]]:
        """Without a tokenizer that process gets no work, yet it would import all of SGLang on every rank."""
        if server_args.skip_tokenizer_init:
            return [], []
        return super()._launch_detokenizer_subprocesses(server_args, **others)


def _run_scheduler(gate: Connection, decode_steps: int, cascade_attention: bool, *args: Any, **kwargs: Any) -> None:
    earliest_end.install()
    few_tokens.install()
    parallel_builds.install()
    route_capture.install()
    if decode_steps > 1:
        bursts.install(decode_steps)
    if cascade_attention:
        shared_prefixes.install(decode_steps)
    if early_start.may_start(gate):
        FusedEngine.run_scheduler_process_func(*args, **kwargs)
