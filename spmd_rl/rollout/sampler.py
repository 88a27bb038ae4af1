"""One episode's use of the engine: its seeds, its pauses and its clock."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from spmd_rl.models.source import ModelSource
from spmd_rl.rollout.backends.protocol import Request, derive_seed
from spmd_rl.rollout.clock import Clock
from spmd_rl.rollout.gate import Gate
from spmd_rl.rollout.settings import SamplingSettings
from spmd_rl.types import Sequence


class Sampler:
    def __init__(self, gate: Gate, source: ModelSource, settings: SamplingSettings, draw: int, index: int) -> None:
        self.gate = gate
        self.settings = settings
        self.calls = 0
        self.error: Exception | None = None  # the engine's: it ends the job, even if the episode catches it
        self.clock = Clock()  # stands still during a wait for the engine, which depends on other episodes and updates
        self._source = source
        self._draw = draw
        self._index = index

    async def sample(self, sequence: Sequence, start: int, end: int, stop: Iterable[str] = ()) -> str:
        """Extends a response that began at `start` up to `end` at most, and returns why it ended.

        A pause of the pool only delays it.
        """
        params = self.settings.params
        if self._index == self.settings.greedy_index:
            params = replace(params, temperature=0)
        if stop:
            params = replace(params, stop=(*params.stop, *stop))
        seed = derive_seed(self.settings.seed, self._draw, self._index, self.calls)
        self.calls += 1
        while (left := end - len(sequence)) > 0:
            known = [*sequence.routed_experts[:-1], b""].index(b"") if params.routes else 0
            try:
                with self._stopped_clock():
                    completion = await self.gate.generate(Request(list(sequence.token_ids), left, params, seed, known))
            except Exception as error:
                self.error = error
                raise
            count = self._first_stop(sequence, start, completion.tokens.token_ids, params.stop)
            sequence.extend(completion.tokens if count is None else completion.tokens[:count])
            routes = completion.routes[: len(sequence) - known]
            sequence.routed_experts[known : known + len(routes)] = routes
            if count is not None:
                return "stop"
            if completion.finish_reason != "abort":
                return completion.finish_reason
        return "length"

    async def share_prompt(self, prompt_ids: list[int]) -> None:
        """Has the engine compute once a prompt that the group's other episodes will send too."""
        with self._stopped_clock():
            await self.gate.share_prompt(prompt_ids, self.settings.n)

    def context(self, token_ids: list[int]) -> Sequence:
        """The ids as tokens that are read, but not trained on."""
        count = len(token_ids)
        return Sequence(token_ids, log_probs=[0.0] * count, weight_version=[self.gate.version or 0] * count)

    def _first_stop(self, sequence: Sequence, start: int, new: list[int], stops: tuple[str, ...]) -> int | None:
        """How many new tokens complete a stop string.

        No engine sees one that began before a pause, and SGLang misses one that the model spelled in small tokens.
        """
        if not stops:
            return None
        reach = max(len(stop.encode()) for stop in stops)  # a token is at least a byte
        before = sequence.token_ids[max(start, len(sequence) - reach - 1) :]

        def has_stop(count: int) -> bool:
            text = self._source.decode(before + new[:count])
            return any(stop in text for stop in stops)

        if new and has_stop(len(new) - 1):
            return bisect_left(range(len(new)), True, key=has_stop)
        return len(new) if has_stop(len(new)) else None

    @contextmanager
    def _stopped_clock(self) -> Iterator[None]:
        self.clock.stop()
        try:
            yield
        finally:
            self.clock.start()
