"""The embedded engine: a plain batched KV-cache sampler on transformers, for where SGLang cannot run."""

import asyncio
import copy
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from spmd_rl.errors import RunError
from spmd_rl.models.instantiate import load_model, skeleton, some_of
from spmd_rl.models.source import ModelSource
from spmd_rl.rollout.backends.hf.images import showing_images
from spmd_rl.rollout.backends.hf.routes import noting_routes, routes_by_row
from spmd_rl.rollout.backends.hf.token_choice import choose_token
from spmd_rl.rollout.backends.protocol import NO_WEIGHTS, Completion, Request
from spmd_rl.runtime.status import Progress

_QUIET_SECONDS = 0.02
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")


def cache_obstacle(source: ModelSource) -> str | None:
    accepted = inspect.signature(skeleton(source).forward).parameters
    return None if any(name in accepted for name in _CACHE_NAMES) else "it takes no cache"


@dataclass
class _Decoding:
    request: Request
    result: asyncio.Future[Completion]
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    kept_tokens: list[int] = field(default_factory=list)
    routes: list[bytes] = field(default_factory=list)  # of the prompt too
    finish_reason: str | None = None


@dataclass
class HFEngine:
    source: ModelSource
    device: torch.device
    dtype: torch.dtype
    batch_size: int
    from_disk: bool
    progress: Progress

    def __post_init__(self) -> None:
        self._skeleton = skeleton(self.source)
        self._model: Any = load_model(self.source, self.dtype).to(self.device) if self.from_disk else None
        self._version = 0
        self._incoming: dict[str, torch.Tensor] = {}
        self._waiting: deque[_Decoding] = deque()
        self._running: list[_Decoding] = []
        self._server: asyncio.Task[None] | None = None
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rollout-hf")

    async def generate(self, request: Request) -> Completion:
        if self._model is None:
            raise RunError(NO_WEIGHTS)
        self._waiting.append(sequence := _Decoding(request, asyncio.get_running_loop().create_future()))
        if self._server is None or self._server.done():
            self._server = asyncio.create_task(self._serve())
        return await sequence.result

    async def prefill(self, prompt_ids: list[int]) -> None:
        """Nothing to do ahead: each batch computes its equal prompts once."""

    async def abort(self) -> None:
        for sequence in (*self._running, *self._waiting):
            sequence.finish_reason = sequence.finish_reason or "abort"
        if self._server:
            await self._server

    async def sleep(self) -> None:
        self._model = None

    async def begin_sync(self) -> None:
        self._model = None
        self._incoming = {}

    async def load_weights(self, bucket: list[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in bucket:
            self._incoming[name] = tensor.to("cpu", self.dtype if tensor.is_floating_point() else None, copy=True)

    async def finish_sync(self, version: int) -> None:
        """Builds the model anew, which leaves the mapping from checkpoint names to transformers."""
        weights = self._incoming
        self._incoming = {}
        model, report = type(self._skeleton).from_pretrained(
            None,
            config=copy.deepcopy(self._skeleton.config),
            state_dict=weights,
            dtype=self.dtype,
            attn_implementation=self.source.spec.attention_implementation,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise RunError(f"the weight sync did not reach {some_of(sorted(report['missing_keys']))}")
        if report["unexpected_keys"]:
            raise RunError(f"the engine does not know the tensors {some_of(sorted(report['unexpected_keys']))}")
        self.source.spec.correct(model)
        self._model = model.to(self.device).eval()
        self._version = version

    def close(self) -> None:
        self._thread.shutdown()
        self._model = None

    async def _serve(self) -> None:
        while self._waiting:
            await self._let_requests_arrive()
            count = min(len(self._waiting), self.batch_size)
            self._running = [self._waiting.popleft() for _ in range(count)]
            try:
                steps = _decode(self._model, self._running, self.source, self.device)
                while await asyncio.get_running_loop().run_in_executor(self._thread, next, steps, False):
                    self._hand_back()
                self._hand_back()
            except Exception as error:
                for sequence in self._running:
                    if not sequence.result.done():
                        sequence.result.set_exception(error)

    async def _let_requests_arrive(self) -> None:
        """Waits until a burst of requests is over, since none can join a running batch."""
        seen = 0
        while seen < len(self._waiting) < self.batch_size:
            seen = len(self._waiting)
            await asyncio.sleep(_QUIET_SECONDS)

    def _hand_back(self) -> None:
        self.progress()
        for each in self._running:
            if each.finish_reason and not each.result.done():
                log_probs = each.log_probs if each.request.sampling.log_probs else []
                completion = Completion.of(each.token_ids, each.finish_reason, self._version, log_probs=log_probs)
                completion.tokens.kept_tokens = each.kept_tokens
                each.result.set_result(replace(completion, routes=each.routes[each.request.routes_from :]))


@torch.no_grad()
def _decode(model: Any, batch: list[_Decoding], source: ModelSource, device: torch.device) -> Iterator[bool]:
    """Yields after each token. Equal prompts are prefilled once, and finished rows leave the cache."""
    if not (batch := [sequence for sequence in batch if not sequence.finish_reason]):
        return
    with noting_routes(model, is_on=any(each.request.sampling.routes for each in batch)) as chosen:
        yield from _steps(model, batch, source, device, chosen)


def _steps(
    model: Any, batch: list[_Decoding], source: ModelSource, device: torch.device, chosen: dict[int, Any]
) -> Iterator[bool]:
    prompts = list(dict.fromkeys(tuple(sequence.request.prompt_ids) for sequence in batch))
    width = max(map(len, prompts))
    ids = torch.tensor([(0,) * (width - len(prompt)) + prompt for prompt in prompts], device=device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
    rows = [prompts.index(tuple(sequence.request.prompt_ids)) for sequence in batch]
    with showing_images(model, source.vision if source.sees else None, prompts, ids) as images:
        logits, cache = _forward(model, ids, mask, None, images)
    last = images["position_ids"].amax((0, 2))[:, None] if "position_ids" in images else mask.sum(-1, keepdim=True) - 1
    del images
    while True:
        routes = routes_by_row(chosen, source.spec.config.num_hidden_layers, len(ids)) if chosen else None
        for sequence, row in zip(batch, rows, strict=True):
            if routes:
                sequence.routes += routes[row][-len(sequence.request.prompt_ids) :]  # without the padding
            _extend(sequence, logits[row], source.decode)
        yield True
        if not (alive := [(s, row) for s, row in zip(batch, rows, strict=True) if not s.finish_reason]):
            return
        batch = [sequence for sequence, _ in alive]
        rows = [row for _, row in alive]
        if rows != list(range(len(mask))):
            cache.reorder_cache(torch.tensor(rows, device=device))
        mask = torch.nn.functional.pad(mask[rows], (0, 1), value=1)
        ids = torch.tensor([sequence.token_ids[-1:] for sequence in batch], device=device)
        last = last[rows] + 1
        rows = list(range(len(batch)))
        logits, cache = _forward(model, ids, mask, cache, {"position_ids": last})


def _forward(
    model: Any, ids: torch.Tensor, mask: torch.Tensor, cache: Any, given: dict[str, Any]
) -> tuple[torch.Tensor, Any]:
    accepted = inspect.signature(model.forward).parameters
    cache_name = next(name for name in _CACHE_NAMES if name in accepted)
    optional = {"position_ids": (mask.cumsum(-1) - 1).clamp(min=0)[:, -ids.shape[1] :], "logits_to_keep": 1}
    inputs = {name: value for name, value in (optional | given).items() if name in accepted} | {cache_name: cache}
    output = model(**{"input_ids": ids} | inputs, attention_mask=mask, use_cache=True)
    return output.logits[:, -1], getattr(output, cache_name)


def _extend(sequence: _Decoding, logits: torch.Tensor, decode: Callable[..., str]) -> None:
    request = sequence.request
    sampling = request.sampling
    token, log_prob, kept = choose_token(logits, request, sequence.token_ids)
    sequence.token_ids.append(token)
    sequence.log_probs.append(log_prob)
    sequence.kept_tokens.append(kept)
    # A token is at least a byte, so this many tokens hold any stop string that the last one completes.
    tail = max((len(stop.encode()) for stop in sampling.stop), default=0)
    text = decode(sequence.token_ids[-tail - 1 :]) if tail else ""
    if token in sampling.stop_token_ids or any(stop in text for stop in sampling.stop):
        sequence.finish_reason = "stop"
    elif len(sequence.token_ids) >= request.max_tokens:
        sequence.finish_reason = "length"
