"""Makes SGLang's memory saver wait for queued kernels before it unmaps memory. For 0.5.17 and 1.0.1.

SGLang queues a copy of the model's buffers and unmaps them at once. On a busy GPU that is an illegal access.
"""

import functools
import sys
from typing import Any

import torch


@functools.cache
def finish_kernels_before_sleep() -> None:
    if library := sys.modules.get("torch_memory_saver"):
        pause = library.torch_memory_saver.pause

        def pause_when_idle(*args: Any, **kwargs: Any) -> None:
            torch.cuda.synchronize()
            pause(*args, **kwargs)

        library.torch_memory_saver.pause = pause_when_idle
