"""SGLang 1.0, which takes weights only inside a session."""

import sglang
from sglang.srt.managers import io_struct

from spmd_rl.rollout.backends.sglang.engine import SGLangEngine
from spmd_rl.rollout.backends.sglang.patches.weight_loader import Message


class SessionEngine(SGLangEngine):
    _launch = sglang.Engine  # its sampler has another interface
    _is_in_session = False

    async def finish_sync(self, version: int) -> None:
        await super().finish_sync(version)
        await self._update(lambda: self._manager.end_weight_update(io_struct.EndWeightUpdateReqInput()))
        self._is_in_session = False

    async def _send(self, message: Message) -> None:
        if not self._is_in_session:
            await self._update(lambda: self._manager.begin_weight_update(io_struct.BeginWeightUpdateReqInput()))
            self._is_in_session = True
        await super()._send(message)
