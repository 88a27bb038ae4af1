"""Makes SGLang's memory saver wait for queued kernels before it unmaps memory. For 0.5.17 and 1.0.1.

SGLang queues a copy of the model's buffers and unmaps them at once. On a busy GPU that is an illegal access.
"""

from typing import Any

import torch
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.utils.torch_memory_saver_adapter import _TorchMemorySaverAdapterReal as MemorySaver


class SafelySleepingEngine(Engine):
    @staticmethod
    def run_scheduler_process_func(*args: Any, **kwargs: Any) -> None:
        pause = MemorySaver.pause

        def pause_when_idle(saver: Any, tag: str) -> None:
            torch.cuda.synchronize()
            pause(saver, tag)

        MemorySaver.pause = pause_when_idle
        Engine.run_scheduler_process_func(*args, **kwargs)
