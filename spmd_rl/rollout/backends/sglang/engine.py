"""The Engine protocol on `sglang.Engine`, which the rank owns. There is no HTTP server."""

import asyncio
import atexit
import base64
import difflib
import gc
import inspect
import math
import re
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from multiprocessing import util
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sglang.srt.managers import io_struct
from sglang.srt.server_args import ServerArgs
from sglang.srt.utils import MultiprocessingSerializer

from spmd_rl.errors import RunError, UsageError
from spmd_rl.metrics import Summary
from spmd_rl.models.spec import ModelSpec
from spmd_rl.models.vision import Vision
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.rollout.backends.protocol import NO_WEIGHTS, NOT_FINITE, Completion, Request, SamplingParams
from spmd_rl.rollout.backends.sglang.arguments import LOADER, engine_environment
from spmd_rl.rollout.backends.sglang.images import prompt_arguments
from spmd_rl.rollout.backends.sglang.patches import weight_loader
from spmd_rl.rollout.backends.sglang.patches.sleep import SafelySleepingEngine
from spmd_rl.rollout.backends.sglang.patches.sockets import closing_sockets
from spmd_rl.rollout.backends.sglang.shards import Rendezvous
from spmd_rl.types import ROUTE_DTYPE


def check_engine_kwargs(names: list[str]) -> None:
    known = list(inspect.signature(ServerArgs).parameters)
    for name in set(names) - set(known):
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise UsageError(f"rollout.engine_kwargs.{name}: SGLang has no such argument. Did you mean {nearest}?")


class SGLangEngine:
    """Build it inside the running event loop, which SGLang then takes as its own.

    All ranks of `tp_group` sleep and sync together. Only the first has SGLang's front end, and can sample.
    """

    def __init__(
        self,
        arguments: dict[str, Any],
        spec: ModelSpec,
        tp_group: Ranks,
        from_disk: bool,
        vision: Vision | None,
        pause: Callable[[], None],
    ) -> None:
        self._tp_group = tp_group
        self._device = tp_group.device
        self._rendezvous = Rendezvous(tp_group)
        with ExitStack() as sockets, closing_sockets(sockets):
            self._engine = self._launch(self._rendezvous.arguments | arguments, pause)
            self._sockets = sockets.pop_all()  # after a start that fails they close at once
        self._policy_only = {"disable_draft_model": True} if arguments.get("speculative_algorithm") else {}
        self._spec = spec
        self._vision = vision
        self._towers = "(?!)" if vision else spec.tower_pattern  # a tower that runs is audited with the rest
        self._remove_leftovers = util.Finalize(None, _remove_leftovers, [self._engine.port_args], exitpriority=0)
        self._manager = self._engine.tokenizer_manager
        self._version: int | None = 0 if from_disk else None
        self._asleep: set[str] = set()

    async def freeze_heaps(self) -> None:
        """Takes what exists now out of garbage collection, whose walks over torch and SGLang would stall rollout."""
        gc.collect()
        await self._ask(lambda: self._manager.freeze_gc())

    async def generate(self, request: Request) -> Completion:
        if (version := self._version) is None:
            raise RunError(NO_WEIGHTS)
        output = await self._generate(
            **await prompt_arguments(request.prompt_ids, self._vision),
            return_routed_experts=request.sampling.routes,
            routed_experts_start_len=request.routes_from,
            return_sampling_mask=request.sampling.renormalize,
            sampling_params=_sampling_params(request),
            return_logprob=request.sampling.log_probs or _hides_nan(request.sampling),
        )
        token_ids = list(output["output_ids"])
        details = output["meta_info"]
        log_probs = [entry[0] for entry in details.get("output_token_logprobs") or ()]
        if math.isnan(sum(log_probs)) or details["finish_reason"].get("matched") == "NaN happened":
            raise RunError(NOT_FINITE)
        log_probs = log_probs if request.sampling.log_probs else []
        arrays = _among_kept(details, len(token_ids)) if request.sampling.renormalize else {"log_probs": log_probs}
        completion = Completion.of(token_ids, _finish_reason(request, token_ids, details), version, **arrays)
        drafts = Summary(details.get("spec_num_proposed_drafts", 0), details.get("spec_num_correct_drafts", 0))
        return replace(completion, routes=_routes(details.get("routed_experts") or "", self._spec), drafts=drafts)

    async def _generate(self, **fields: Any) -> Any:
        """As `async_generate`, which cannot ask for the sampling mask."""
        return await anext(self._manager.generate_request(io_struct.GenerateReqInput(**fields), None))

    async def prefill(self, prompt_ids: list[int]) -> None:
        """Fills the prefix cache. Requests that arrive together would all miss it."""
        if self._version is not None:
            prompt = await prompt_arguments(prompt_ids, self._vision)
            await self._generate(**prompt, sampling_params={"max_new_tokens": 0})

    async def abort(self) -> None:
        self._manager.abort_request(abort_all=True)

    async def sleep(self) -> None:
        await self._flush_cache()
        self._version = None
        if awake := sorted({"kv_cache", "weights"} - self._asleep):
            request = io_struct.ReleaseMemoryOccupationReqInput(tags=awake)
            await self._ask(lambda: self._manager.release_memory_occupation(request))
            self._asleep.update(awake)

    async def begin_sync(self) -> None:
        self._version = None
        if "kv_cache" not in self._asleep:
            await self._flush_cache()
        await self._wake("weights")
        await self._send(weight_loader.control_message("begin", self._towers, self._device))

    async def load_weights(self, bucket: list[tuple[str, torch.Tensor]]) -> None:
        if used := [(name, tensor) for name, tensor in bucket if not re.search(self._towers, name)]:
            await self._send(weight_loader.bucket_message(used, self._device))

    async def finish_sync(self, version: int) -> None:
        await self._send(message := weight_loader.control_message("finish", self._towers, self._device))
        if problems := weight_loader.read_report(message[1]):
            raise RunError(problems)
        if self._device.type == "cuda":  # the KV cache needs the room that the buckets took
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()
        await self._wake("kv_cache")
        self._version = version

    def close(self) -> None:
        """Lets go of SGLang's processes, which the job then ends with its other children."""
        if watchdog := getattr(self._manager, "_subprocess_watchdog", None):
            watchdog.stop()  # or it would answer their end with a signal to this process
        self._sockets.close()
        self._remove_leftovers()
        gc.unfreeze()

    def _launch(self, arguments: dict[str, Any], pause: Callable[[], None]) -> Any:
        from spmd_rl.rollout.backends.sglang.patches.launch import PatchedEngine  # other versions lack what it imports

        with ExitStack() as environment:

            def pause_in_own_environment() -> None:
                """The trainer's NCCL must not see what SGLang has set for its own."""
                environment.close()
                pause()
                environment.enter_context(engine_environment(self._rendezvous.environment))

            environment.enter_context(engine_environment(self._rendezvous.environment))
            return PatchedEngine(pause_in_own_environment, **arguments)

    async def _wake(self, part: str) -> None:
        if part in self._asleep:
            request = io_struct.ResumeMemoryOccupationReqInput(tags=[part])
            await self._ask(lambda: self._manager.resume_memory_occupation(request))
            self._asleep.remove(part)

    async def _flush_cache(self) -> None:
        """Empties the prefix cache, and waits until the scheduler is idle: releasing memory too early kills it."""
        if not (await self._ask(lambda: self._manager.flush_cache(timeout_s=60))).success:
            raise RunError("SGLang could not flush its prefix cache, whose entries would outlive their weights")

    async def _send(self, message: weight_loader.Message) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # another process is about to read the buffer
        # Only handles pass between ranks: each shard opens that of the rank on its own GPU.
        handles = await self._gather(MultiprocessingSerializer.serialize([message]))
        request = io_struct.UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=handles, load_format=LOADER, flush_cache=False, **self._policy_only
        )
        await self._update(lambda: self._manager.update_weights_from_tensor(request))

    async def _update(self, call: Callable[[], Awaitable[tuple[bool, Any]]]) -> None:
        success, reason = await self._ask(call)
        if not success:
            raise RunError(f"SGLang refused a weight update: {reason}")

    async def _ask(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """The first rank makes the call once all are ready for its effect on their GPUs, and all get the reply."""
        await self._gather(None)
        return (await self._gather(await call() if self._tp_group.rank == 0 else None))[0]

    async def _gather(self, value: Any) -> list[Any]:
        return [value] if self._tp_group.size == 1 else await asyncio.to_thread(self._tp_group.gather, value)


class SessionEngine(SGLangEngine):
    """SGLang 1.0, which takes weights only inside a session."""

    _is_in_session = False

    async def finish_sync(self, version: int) -> None:
        await super().finish_sync(version)
        await self._update(lambda: self._manager.end_weight_update(io_struct.EndWeightUpdateReqInput()))
        self._is_in_session = False

    def _launch(self, arguments: dict[str, Any], pause: Callable[[], None]) -> Any:
        """Without the patches that are for 0.5.17."""
        pause()
        with engine_environment(self._rendezvous.environment):
            engine = SafelySleepingEngine(**arguments)
        atexit.unregister(engine.shutdown)  # it would kill all of the caller's children
        return engine

    async def _send(self, message: weight_loader.Message) -> None:
        if not self._is_in_session:
            await self._update(lambda: self._manager.begin_weight_update(io_struct.BeginWeightUpdateReqInput()))
            self._is_in_session = True
        await super()._send(message)


def _remove_leftovers(ports: Any) -> None:
    """Removes the sockets and the file in /dev/shm that SGLang leaves behind."""
    names = [value for value in vars(ports).values() if str(value).startswith("ipc://")]
    sockets = [Path(name.removeprefix("ipc://")) for name in names]
    for path in (*sockets, *Path("/dev/shm").glob(f"sglang_loads_{ports.instance_id}_*")):
        path.unlink(missing_ok=True)


def _among_kept(details: dict[str, Any], count: int) -> dict[str, list[Any]]:
    """The log-probs among the tokens that top-p and top-k kept, and how many those were."""
    if not count:
        return {}
    masks = details["output_token_sampling_mask"][:count]
    return {"log_probs": details["output_token_sampling_logprobs"][:count], "kept_tokens": list(map(len, masks))}


def _routes(encoded: str, spec: ModelSpec) -> list[bytes]:
    if not encoded:
        return []
    numbers = np.frombuffer(base64.b64decode(encoded), np.int32).astype(ROUTE_DTYPE)
    return [token.tobytes() for token in numbers.reshape(-1, spec.config.num_hidden_layers * spec.active_experts)]


def _hides_nan(sampling: SamplingParams) -> bool:
    """Whether SGLang may pick a token from NaN logits without complaint, so that only its log-prob tells."""
    return sampling.temperature == 0 or sampling.top_k > 0 or sampling.top_p < 1


def _sampling_params(request: Request) -> dict[str, Any]:
    sampling = request.sampling
    return {
        "max_new_tokens": request.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or -1,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
        "stop_token_ids": list(sampling.stop_token_ids),
        "ignore_eos": not sampling.stop_token_ids,
        "stop": list(sampling.stop) or None,
    }


def _finish_reason(request: Request, token_ids: list[int], details: dict[str, Any]) -> str:
    reason = details["finish_reason"]
    if reason["type"] == "length" and len(token_ids) < request.max_tokens:
        raise RunError(
            f"SGLang cut a response at {len(token_ids)} of {request.max_tokens} tokens, since its KV cache is too "
            "small for one sequence: raise rollout.gpu_memory_utilization, or lower data.max_response_length"
        )
    # SGLang calls it "length" when the stop token is also the last one allowed.
    return "stop" if token_ids and token_ids[-1] in request.sampling.stop_token_ids else reason["type"]
