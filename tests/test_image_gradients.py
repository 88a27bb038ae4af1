"""The trainer and the hf engine on images, against plain transformers."""

import asyncio
import random

import pytest
import torch

from spmd_rl.config.schema import DataConfig, ModelConfig
from spmd_rl.data.rows import TaskReader, Tokeniser
from spmd_rl.images import ImageToken
from spmd_rl.models.chat import ChatFormat
from spmd_rl.models.source import ModelSource
from spmd_rl.rollout.backends.hf.engine import HFEngine
from spmd_rl.rollout.backends.protocol import Request, SamplingParams
from spmd_rl.types import Group, Score, Task, Trajectory
from tests.support.gradients import TEMPERATURE, Rig, advantages_by_hand, relative_error, sampled
from tests.support.jobs import on_ranks
from tests.support.vision import IMAGE_ID, SEEING, Plain, encoded, make_seeing_model, picture

A, B, TALL = picture(0), picture(1), picture(2, (16, 40))
# The first two have equal ids. The last has no image, and is so long that it gets a rank to itself.
PROMPTS = [["see", A, "?"], ["see", B, "?"], [TALL, "and", A, A], ["abc" * 60]]
SETTINGS = ["model.use_vision_tower=true", "data.max_prompt_length=200"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: make_seeing_model(tmp_path_factory.mktemp(kind), kind) for kind in SEEING}


def prompt_ids(source):
    config = DataConfig()
    reader, tokeniser = TaskReader(config, True, False), Tokeniser(ChatFormat(source, {}), config, 200)
    for parts in PROMPTS:
        text = "".join(part if isinstance(part, str) else "<image>" for part in parts)
        yield tokeniser.token_ids(reader.read(0, {"prompt": text, "images": list(map(encoded, pictures(parts)))}))


def pictures(parts):
    return [part for part in parts if not isinstance(part, str)]


def make_groups(folder):
    """Each response holds the id of an image's places, as a model may sample it."""
    rng = random.Random(0)

    def trajectory(prompt, count):
        response = [rng.randrange(40), IMAGE_ID, *(rng.randrange(40) for _ in range(count))]
        return Trajectory(
            [sampled(prompt + response, [0] * len(prompt) + [1] * len(response))], score=Score(rng.random())
        )

    prompts = prompt_ids(ModelSource(ModelConfig(folder)))
    return [Group(n, Task([]), ids, [trajectory(ids, 1), trajectory(ids, 5)]) for n, ids in enumerate(prompts)]


def plain_log_probs(plain, ids, parts, start, temperature=1.0):
    return plain.log_probs(ids, pictures(parts), start, temperature, [type(token) is ImageToken for token in ids])


def plain_gradient(folder, groups):
    plain, losses = Plain(folder), []
    for group, parts in zip(groups, PROMPTS, strict=True):
        assert list(map(int, group.prompt_ids)) == plain.prompt(*parts)["input_ids"][0].tolist()
        for trajectory, advantage in zip(group.trajectories, advantages_by_hand(group), strict=True):
            ids = trajectory.sequences[0].token_ids
            losses.append(-advantage * plain_log_probs(plain, ids, parts, len(group.prompt_ids), TEMPERATURE))
    torch.cat(losses).mean().backward()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in plain.model.named_parameters()}


@pytest.mark.parametrize("kind", SEEING)
def test_the_gradient_and_the_engine_equal_plain_transformers(ranks, folders, kind):
    groups = make_groups(folders[kind])
    rig = Rig(ranks, folders[kind], SETTINGS)
    whole = rig.policy.model.base_model
    calls, features = [], whole.get_image_features
    whole.get_image_features = lambda **inputs: calls.append(1) or features(**inputs)
    expected = plain_gradient(folders[kind], groups)
    assert relative_error(rig.gradient(groups, budget=1000), expected) < 1e-4
    assert len(calls) == 2 * 3  # once for each distinct image, and again in backward
    assert any(grad.any() for name, grad in expected.items() if "vis" in name)

    async def sample():
        source = ModelSource(ModelConfig(folders[kind], use_vision_tower=True))
        engine = HFEngine(source, ranks.device, torch.float32, 8, False, lambda: None)
        await engine.load_weights(list(rig.policy.named_weights()))
        await engine.finish_sync(0)
        requests = [Request(ids, 2 + n, SamplingParams(), n) for n, ids in enumerate(contexts)]
        completions = await asyncio.gather(*map(engine.generate, requests))
        engine.close()
        return completions

    contexts = [group.trajectories[0].sequences[0].token_ids for group in groups]
    plain = Plain(folders[kind])
    for ids, parts, completion in zip(contexts, PROMPTS, asyncio.run(sample()), strict=True):
        wanted = plain_log_probs(plain, ids + completion.tokens.token_ids, parts, len(ids))
        assert completion.tokens.log_probs == pytest.approx(wanted.tolist(), abs=1e-4)


def gradients_on_ranks(ranks, cases):
    return [Rig(ranks, folder, SETTINGS + more).gradient(groups, budget) for folder, more, groups, budget in cases]


def test_ranks_with_and_without_images(folders):
    """With two prompts, one rank has no image at all. With the small budget, some micro-batches are fillers."""
    split = ["actor.ulysses_sequence_parallel_size=2", "model.enable_gradient_checkpointing=true"]
    plans = [("qwen3_vl", [], 1000), ("qwen3_5", [], 200), ("qwen3_vl", split, 1000), ("gemma3", split, 1000)]
    plans += [("idefics3", ["actor.freeze_vision_tower=true"], 1000)]
    cases = [(folders[kind], more, make_groups(folders[kind]), budget) for kind, more, budget in plans]
    for (folder, more, groups, _), actual in zip(cases, on_ranks(2, gradients_on_ranks, cases)[0], strict=True):
        expected = plain_gradient(folder, groups)
        if "actor.freeze_vision_tower=true" in more:
            expected = {name: grad for name, grad in expected.items() if "text_model" in name or "lm_head" in name}
        assert relative_error(actual, expected) < 1e-4
