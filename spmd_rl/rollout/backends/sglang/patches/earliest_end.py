"""Ends a request at its earliest end when a step adds several tokens, as bursts and drafts do. For 0.5.17.

SGLang takes the first kind of end that it checks: an abort, the length, a stop string, and only then a stop token.
So it would return tokens that lie past a stop.
"""

from typing import Any

from sglang.srt.managers.schedule_batch import Req

_update = Req.update_finish_state


def install() -> None:
    """Call it in the scheduler's process. An ended request's `finished_len` then says how many tokens count."""
    Req.update_finish_state = _update_finish_state


def _update_finish_state(request: Any, count: int = 1) -> None:
    if count <= 1 or request.finished():
        _update(request, count)
        return
    new = request.output_ids[-count:]  # SGLang's check replaces an id that is out of range
    if not request.to_finish:  # an abort
        _update(request, count)
        if not request.finished():
            return
    del request.output_ids[-count:]
    request.finished_reason = None
    for token in new:
        request.output_ids.append(token)
        if not request.finished():
            _update(request)
            request.finished_len = len(request.output_ids) if request.finished() else None
