"""Keeps the next forward from overwriting recorded experts while another stream copies them to the host. For 0.5.17."""

from typing import Any

from sglang.srt.state_capturer.routed_experts import RoutedExpertsCapturer

_forward_end = RoutedExpertsCapturer.on_forward_end


def install() -> None:
    """Call it in the scheduler's process."""
    RoutedExpertsCapturer.on_forward_end = _on_forward_end


def _on_forward_end(*args: Any, **kwargs: Any) -> Any:
    if pending := _forward_end(*args, **kwargs):  # only where the scheduler overlaps steps
        pending.topk = pending.topk.clone()
    return pending
