"""Empties SGLang's cache of its vision tower's outputs, which neither `flush_cache` nor a weight update does."""

import sys


def forget_image_features() -> None:
    """Call it in the scheduler. The cache is a global of the module that makes it, which differs between versions."""
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.srt.managers.") and (cache := vars(module).get("embedding_cache")) is not None:
            cache.clear()
