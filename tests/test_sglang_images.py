"""Our models for Gemma 3 and SmolVLM on SGLang, against plain transformers."""

from dataclasses import replace

import pytest
import torch

from spmd_rl.images import image_spans
from tests.support.engines import SGLANG_ON_CPU, SGLANG_ON_GPU
from tests.support.jobs import weights
from tests.support.live_engine import started
from tests.support.vision import Plain, make_seeing_model
from tests.test_image_gradients import PROMPTS, make_groups, plain_log_probs


@pytest.mark.parametrize("kind", ["gemma3", "idefics3"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.sglang), pytest.param("cuda:0", marks=pytest.mark.gpu)]
)
def test_log_probs_from_disk_from_the_prefix_cache_and_after_a_sync(ranks, tmp_path, device, kind):
    is_gpu = device != "cpu"
    shape = {"hidden_size": 256, "head_dim": 128, "initializer_range": 0.04} if is_gpu else {}
    folders = [make_seeing_model(tmp_path / str(seed), kind, seed=seed, **shape) for seed in (0, 1)]
    groups = make_groups(folders[0])
    # The second round finds the first one's prompts in the cache, and holds a sampled id of an image's places.
    rounds = [[(group.prompt_ids, parts) for group, parts in zip(groups, PROMPTS, strict=True)]]
    rounds += [[(g.trajectories[1].sequences[0].token_ids, parts) for g, parts in zip(groups, PROMPTS, strict=True)]]
    # Chunks of 8 would end inside an image.
    settings = [*(SGLANG_ON_GPU if is_gpu else SGLANG_ON_CPU), "rollout.max_num_batched_tokens=8"]
    settings += ["model.use_vision_tower=true"]
    if kind == "gemma3":  # a last token is always computed again, so the cache's part of this one ends there too
        ids = groups[2].prompt_ids
        rounds[1] += [(ids[: image_spans(ids)[0][1]], PROMPTS[2][:1])]
    with started(replace(ranks, device=torch.device(device)), folders[0], settings) as (sample, weight_sync):
        for folder in folders:
            if folder != folders[0]:
                weight_sync.sleep()
                weight_sync.sync(((name, each.to(device)) for name, each in weights(folder).items()), 1)
            plain = Plain(folder)
            for cases in rounds:
                for (ids, parts), completion in zip(cases, sample([ids for ids, _ in cases]), strict=True):
                    wanted = plain_log_probs(plain, ids + completion.tokens.token_ids, parts, len(ids))
                    assert completion.tokens.log_probs == pytest.approx(wanted.tolist(), abs=0.15 if is_gpu else 1e-4)
