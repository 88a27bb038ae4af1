"""What every engine must do, checked against plain transformers."""

import asyncio
import math
import os
from contextlib import closing
from dataclasses import replace
from functools import partial
from importlib import metadata

import pytest
import torch

from spmd_rl.config.load import load_config
from spmd_rl.config.schema import MOST_KEPT_TOKENS
from spmd_rl.errors import RunError
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.rendezvous import join
from spmd_rl.parallel.topology import Topology
from spmd_rl.rollout.backends.choice import start_engine
from spmd_rl.rollout.backends.protocol import EngineLimits, Request, SamplingParams
from spmd_rl.rollout.gate import Gate
from spmd_rl.rollout.weight_sync import WeightSync
from spmd_rl.runtime.cleanup import leaving_nothing_behind
from spmd_rl.runtime.event_loop import BackgroundLoop
from spmd_rl.runtime.status import Status
from tests.support.engines import SGLANG_ON_CPU, SGLANG_ON_GPU
from tests.support.jobs import weights
from tests.support.models import EOS, GPU_SHAPE, make_model, plain_greedy, plain_log_probs, plain_model

PROMPT = [1, 3, 9, 20, 31, 12, 4]
GREEDY = SamplingParams(temperature=0)
LIMIT = 512
BURSTS = "rollout.decode_steps=5"


def nccl_settings():
    return {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}


class Harness:
    def __init__(self, ranks, folder, settings, device):
        self.device, self.is_exact = torch.device(device), device == "cpu"
        self.tolerance = 1e-4 if self.is_exact else 0.15
        shape = {} if self.is_exact else GPU_SHAPE | {"initializer_range": 0.06}
        self.folders = [make_model(folder / str(seed), seed=seed, **shape) for seed in range(2)]
        self.models = [plain_model(path) for path in self.folders]
        arguments = [
            f"model.path={self.folders[0]}",
            "data.train_files=unused",
            "rollout.stop=unused",
            *settings,
        ]
        self.config = load_config([*arguments, "rollout.update_weights_bucket_megabytes=1"])
        self.source, self.loop = ModelSource(self.config.model), BackgroundLoop(self.device)
        rollout, limits = self.config.rollout, EngineLimits(32, LIMIT)
        alone = replace(ranks, device=self.device)
        self.nccl_before = nccl_settings()
        self.nccl_in_pauses = []
        start = partial(start_engine, rollout.name, rollout, self.source, alone, limits, 0, False)
        self.engine = self.loop.run(start(lambda: self.nccl_in_pauses.append(nccl_settings())))
        self.loop.closers.append(self.engine.close)
        self.status = ranks.status
        self.weight_sync = WeightSync(self.engine, self.loop, rollout, Topology(alone, ParallelDims(1)))

    def weights(self, which):
        dtype = torch.float32 if self.is_exact else torch.bfloat16
        return {name: tensor.to(self.device, dtype) for name, tensor in weights(self.folders[which]).items()}

    def sync(self, which, version=0):
        self.weight_sync.sync(self.weights(which).items(), version)

    def many(self, requests):
        async def together():
            return await asyncio.gather(*map(self.engine.generate, requests))

        return self.loop.run(together())

    def one(self, sampling=GREEDY, count=12, prompt=PROMPT):
        return self.many([Request(prompt, count, sampling, seed=1)])[0]

    @torch.no_grad()
    def assert_sampled_from(self, which, completion, temperature=1.0, prompt=PROMPT):
        everything = plain_log_probs(self.models[which], prompt, completion.tokens.token_ids, temperature)
        expected = everything[range(len(everything)), completion.tokens.token_ids].tolist()
        assert completion.tokens.log_probs == pytest.approx(expected, abs=self.tolerance / temperature)
        return everything

    def assert_greedy(self, which, completion, prompt=PROMPT):
        best = self.assert_sampled_from(which, completion, prompt=prompt).max(-1).values
        assert completion.tokens.log_probs == pytest.approx(best.tolist(), abs=self.tolerance)
        if self.is_exact:
            assert completion.tokens.token_ids == plain_greedy(
                self.models[which], prompt, len(completion.tokens.token_ids)
            )


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((["rollout.name=hf"], "cpu"), id="hf"),
        pytest.param((SGLANG_ON_CPU, "cpu"), id="sglang-cpu", marks=pytest.mark.sglang),
        pytest.param(([*SGLANG_ON_CPU, BURSTS], "cpu"), id="bursts-cpu", marks=pytest.mark.sglang),
        pytest.param(([*SGLANG_ON_GPU, BURSTS], "cuda:0"), id="bursts-gpu", marks=pytest.mark.gpu),
        pytest.param((["rollout.name=hf"], "cuda:0"), id="hf-gpu", marks=pytest.mark.gpu),
        pytest.param(([*SGLANG_ON_GPU, "rollout.decode_steps=1"], "cuda:0"), id="sglang-gpu", marks=pytest.mark.gpu),
    ],
)
def started(request, tmp_path_factory):
    if BURSTS in request.param[0] and metadata.version("sglang") != "0.5.17":
        pytest.skip("bursts are a patch of 0.5.17")
    with leaving_nothing_behind(), join(Status(), collective_timeout=600) as ranks:
        with pytest.MonkeyPatch.context() as patch:
            if SGLANG_ON_CPU[1] in request.param[0]:  # so that the scheduler samples with the GPU's kernel
                patch.setenv("TRITON_INTERPRET", "1")
            harness = Harness(ranks, tmp_path_factory.mktemp("engine"), *request.param)
        with closing(harness.loop):
            yield harness


@pytest.fixture
def harness(started):
    started.sync(0)
    return started


def test_nccls_settings_stay_those_of_a_rank_without_an_engine(started):
    assert [nccl_settings()] == started.nccl_in_pauses == [started.nccl_before]  # the trainer loads in the pause


def test_greedy_output_equals_transformers_for_prompts_of_mixed_lengths(harness):
    prompts = [PROMPT[:length] for length in (1, 3, 7, 7)]
    completions = harness.many([Request(prompt, 5 + 4 * n, GREEDY, 0) for n, prompt in enumerate(prompts)])
    assert [(len(c.tokens.token_ids), c.finish_reason) for c in completions] == [(n, "length") for n in (5, 9, 13, 17)]
    for prompt, completion in zip(prompts, completions, strict=True):
        harness.assert_greedy(0, completion, prompt)


@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.5])
def test_log_probs_are_after_temperature_and_before_truncation(harness, temperature):
    completion = harness.one(SamplingParams(temperature=temperature, top_k=5, top_p=0.9), count=30)
    everything = harness.assert_sampled_from(0, completion, temperature)
    fifth_best = everything.topk(5).values[:, -1]
    assert (torch.tensor(completion.tokens.log_probs) >= fifth_best - 2 * harness.tolerance / temperature).all()


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (MOST_KEPT_TOKENS, 0.6), (8, 0.3)])
def test_renormalised_log_probs_are_among_the_tokens_kept(harness, top_k, top_p):
    sampling = SamplingParams(temperature=0.7, top_k=top_k, top_p=top_p, renormalize=True)
    *completions, plain = harness.many([Request(PROMPT, 20, each, 1) for each in (sampling, sampling, GREEDY)])
    harness.assert_greedy(0, plain)
    for tokens in (completion.tokens for completion in completions):
        rows = plain_log_probs(harness.models[0], PROMPT, tokens.token_ids, 0.7).detach()
        for row, token, found, kept in zip(rows, tokens.token_ids, tokens.log_probs, tokens.kept_tokens, strict=True):
            best = row.sort(descending=True).values
            assert found == pytest.approx(float(row[token] - best[:kept].logsumexp(0)), abs=harness.tolerance / 0.7)
            assert not harness.is_exact or kept == min(top_k, 1 + (best.exp().cumsum(0) < top_p).sum())


def test_requests_of_different_temperatures_share_a_batch(harness):
    temperatures = [0.5, 1.5, 1.0, 0.7]
    requests = [
        Request(PROMPT, 6 + 5 * n, SamplingParams(temperature=value), n) for n, value in enumerate(temperatures)
    ]
    for temperature, completion in zip(temperatures, harness.many(requests), strict=True):
        harness.assert_sampled_from(0, completion, temperature)


def test_logits_that_are_not_finite_are_an_error(harness):
    if harness.config.rollout.name == "sglang" and metadata.version("sglang") != "0.5.17":
        pytest.skip("SGLang's own sampler runs there")
    tensors = harness.weights(0)
    tensors["model.norm.weight"] = torch.full_like(tensors["model.norm.weight"], torch.inf)
    harness.weight_sync.sync(tensors.items(), 1)
    with pytest.raises(RunError, match="not finite"):
        harness.one(SamplingParams())


def test_greedy_sampling_without_log_probs_notices_nan_too(harness):
    greedy = replace(GREEDY, log_probs=False)
    assert all(map(math.isnan, harness.one(greedy).tokens.log_probs))  # none were asked for
    tensors = harness.weights(0)
    tensors["model.norm.weight"] = torch.full_like(tensors["model.norm.weight"], torch.inf)  # a sync refuses NaN itself
    harness.weight_sync.sync(tensors.items(), 1)
    with pytest.raises(RunError, match="not finite"):
        harness.one(greedy)


def test_samples_follow_the_models_distribution(harness):
    completions = harness.many([Request(PROMPT, 1, SamplingParams(), seed) for seed in range(600)])
    seen = torch.bincount(torch.tensor([c.tokens.token_ids[0] for c in completions]), minlength=64) / 600
    expected = plain_log_probs(harness.models[0], PROMPT, [0])[0].exp()
    assert (seen - expected).abs().sum() / 2 < 0.18  # sampling noise is about 0.11; a uniform draw gives 0.3


def test_a_tiny_top_p_is_greedy(harness):
    harness.assert_greedy(0, harness.one(SamplingParams(top_p=1e-4)))


def test_the_stop_token_is_kept_and_wins_at_the_cap(harness):
    free = harness.one().tokens.token_ids
    stop = next(token for token in free if token != free[0])
    upto = free[: free.index(stop) + 1]
    sampling = replace(GREEDY, stop_token_ids=frozenset([stop, 63]))
    results = [harness.one(sampling, count) for count in (12, len(upto), len(upto) - 1)]
    assert [(c.tokens.token_ids, c.finish_reason) for c in results] == [
        (upto, "stop"),
        (upto, "stop"),
        (upto[:-1], "length"),
    ]


def test_a_stop_string_may_span_tokens(harness):
    free = harness.one(count=40).tokens.token_ids
    end = next(n for n in range(3, 40) if all(5 <= token < 49 for token in free[n - 2 : n]))
    stop = harness.source.decode(free[end - 2 : end])
    first = next(n for n in range(1, 40) if stop in harness.source.decode(free[:n]))
    completion = harness.one(replace(GREEDY, stop=(stop,)), count=40)
    assert (completion.tokens.token_ids, completion.finish_reason) == (free[:first], "stop")


@pytest.mark.parametrize(
    ("presence", "frequency", "repetition"), [(1.5, 0, 1), (0, 0.7, 1), (0, 0, 1.8), (0.4, 0.3, 1), (0.4, 0.3, 1.3)]
)
def test_penalties_count_only_the_response(harness, presence, frequency, repetition):
    if not harness.is_exact:
        pytest.skip("SGLang's overlap scheduler applies penalties a token late")
    if harness.config.rollout.name == "sglang" and presence and repetition != 1:
        pytest.skip("SGLang subtracts and scales in the order of a set, which differs from process to process")
    sampling = replace(GREEDY, presence_penalty=presence, frequency_penalty=frequency, repetition_penalty=repetition)
    expected = []
    for _ in range(25):
        logits = harness.models[0](torch.tensor([PROMPT + expected])).logits[0, -1].tolist()
        for token in set(expected):
            logits[token] -= presence + frequency * expected.count(token)
            logits[token] *= repetition if logits[token] < 0 else 1 / repetition
        expected.append(logits.index(max(logits)))
    assert expected != plain_greedy(harness.models[0], PROMPT, 25)
    assert harness.one(sampling, 25).tokens.token_ids == expected


@torch.no_grad()
def sure_greedy(harness, prompt):
    """Up to the model's own end, or to a choice that rounding could change."""
    ids = plain_greedy(harness.models[0], prompt, 30)
    best, second = plain_log_probs(harness.models[0], prompt, ids).topk(2).values.T
    is_sure = best - second > harness.tolerance / 3
    return ids[: next((n for n, token in enumerate(ids) if token == EOS or not is_sure[n]), None)]


def test_the_first_of_several_ends_holds(harness):
    """In a burst of five, the cap and a stop string may both come after a stop token."""
    prompts = ([*PROMPT, token] for token in range(5, 25))
    prompt, free = max(((each, sure_greedy(harness, each)) for each in prompts), key=lambda pair: len(set(pair[1])))
    assert len(set(free)) > 6
    for end in (n for n in range(1, len(free) - 2) if free[n] not in free[:n]):
        later = harness.source.decode(free[end + 1 : end + 3])
        stop = (later,) * (later not in harness.source.decode(free[: end + 1]))
        sampling = replace(GREEDY, stop_token_ids=frozenset([EOS, free[end]]), stop=stop)
        for completion in harness.many([Request(prompt, count, sampling, 0) for count in (end + 2, 40)]):
            assert (completion.tokens.token_ids, completion.finish_reason) == (free[: end + 1], "stop")


def test_tokens_come_in_bursts_where_those_are_asked_for(harness):
    if f"rollout.decode_steps={harness.config.rollout.decode_steps}" != BURSTS:
        pytest.skip("no bursts")

    async def streamed():
        sampling = {"max_new_tokens": 101, "ignore_eos": True}
        parts = await harness.engine._engine.async_generate(input_ids=PROMPT, sampling_params=sampling, stream=True)
        return [part["meta_info"]["completion_tokens"] async for part in parts]

    counts = harness.loop.run(streamed())
    assert len(counts) > 2 and {count % 5 for count in counts} == {1}


def test_a_crowd_that_overflows_the_cache_loses_no_token(harness):
    """On a CPU, SGLang must take some requests out and begin them again, also while a burst is unread."""
    if (harness.config.rollout.decode_steps or 1) == 1:
        pytest.skip("no bursts")
    prompts = [[5 + n, *PROMPT * 16] for n in range(32)]
    completions = harness.many([Request(prompt, 30, SamplingParams(), 0) for prompt in prompts])
    for prompt, completion in zip(prompts, completions, strict=True):
        assert len(completion.tokens.token_ids) == 30
        harness.assert_sampled_from(0, completion, prompt=prompt)


def test_a_sequence_may_fill_the_whole_limit(harness):
    together = harness.many([Request([7] * (LIMIT - 3), 3, GREEDY, 0), Request(PROMPT, 12, GREEDY, 0)])
    assert [len(completion.tokens.token_ids) for completion in together] == [3, 12]
    assert len(harness.one(count=2, prompt=[7] * (LIMIT - 2)).tokens.token_ids) == 2


@pytest.mark.parametrize("sleeps", [True, False])
def test_a_sync_replaces_the_weights_and_the_prefix_cache(harness, sleeps):
    prompt = PROMPT * 10
    harness.assert_greedy(0, harness.one(prompt=prompt), prompt)
    if sleeps:
        harness.weight_sync.sleep()
    harness.sync(1, version=7)
    completion = harness.one(prompt=prompt)
    harness.assert_greedy(1, completion, prompt)
    assert completion.tokens.weight_version == [7] * 12


def test_a_sleeping_engine_refuses_to_sample(harness):
    harness.weight_sync.sleep()
    with pytest.raises(RunError, match="no weights"):
        harness.one()


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.k_proj.weight", "model.norm.weight", "lm_head.weight"])
def test_a_tensor_left_out_of_a_sync_is_an_error(harness, name):
    tensors = harness.weights(0)
    del tensors[name]
    with pytest.raises(RunError, match=r"did not reach.*" + name.replace("k_proj", "(qkv|k)_proj")):
        harness.weight_sync.sync(tensors.items(), 1)
    with pytest.raises(RunError, match="no weights"):
        harness.one()


def test_an_unknown_tensor_is_an_error(harness):
    tensors = harness.weights(0) | {"model.layers.0.mlp.extra.weight": torch.ones(3, device=harness.device)}
    with pytest.raises(RunError, match=r"does not know.*mlp\.extra"):
        harness.weight_sync.sync(tensors.items(), 1)


def test_samples_of_a_prefilled_prompt_are_right(harness):
    harness.loop.run(harness.engine.prefill(PROMPT * 9))
    for completion in harness.many([Request(PROMPT * 9, 4, SamplingParams(), seed) for seed in range(3)]):
        harness.assert_sampled_from(0, completion, prompt=PROMPT * 9)


def test_a_shared_prompt_and_a_later_turn_hit_sglangs_prefix_cache(harness, monkeypatch):
    if harness.config.rollout.name != "sglang":
        pytest.skip("only SGLang has a prefix cache")
    cached, generate = [], harness.engine._generate

    async def watched(**arguments):
        output = await generate(**arguments)
        cached.append(output["meta_info"]["cached_tokens"])
        return output

    monkeypatch.setattr(harness.engine, "_generate", watched)
    harness.loop.run(harness.engine.prefill(prompt := PROMPT * 9))
    first, _ = harness.many([Request(prompt, 10, SamplingParams(), seed) for seed in range(2)])
    harness.one(prompt=prompt + first.tokens.token_ids + PROMPT)
    assert cached[:3] == [0, len(prompt) - 1, len(prompt) - 1] and cached[3] >= len(prompt) + 9


def test_a_closed_gate_gets_back_running_and_waiting_requests(harness):
    async def interrupted():
        gate = Gate(harness.engine, harness.status)
        await gate.open(0)
        first, *others = (
            asyncio.create_task(gate.generate(Request(PROMPT, 500 if n else 6, SamplingParams(), n))) for n in range(50)
        )
        await first
        await gate.close()
        return [task.result() for task in others]

    completions = harness.loop.run(interrupted())
    assert {completion.finish_reason for completion in completions} == {"abort"}
    assert {bool(completion.tokens.token_ids) for completion in completions} == {True, False}
    assert all(len(completion.tokens.token_ids) == len(completion.tokens.log_probs) for completion in completions)
    assert all(math.isfinite(sum(completion.tokens.log_probs)) for completion in completions)
    harness.weight_sync.sleep()


def test_abort_returns_the_tokens_so_far(harness):
    async def interrupted():
        long = asyncio.create_task(harness.engine.generate(Request(PROMPT, 500, SamplingParams(), 0)))
        await harness.engine.generate(Request(PROMPT, 6, SamplingParams(), 1))
        await harness.engine.abort()
        return await long

    completion = harness.loop.run(interrupted())
    assert completion.finish_reason == "abort"
    assert 0 < len(completion.tokens.token_ids) < 500
    harness.assert_sampled_from(0, completion)
    harness.assert_greedy(0, harness.one())
