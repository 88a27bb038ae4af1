"""Training on what real SGLang samples with an EAGLE draft."""

from importlib import metadata

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from spmd_rl.errors import UsageError
from tests.support.engines import DRAFT_KERNELS, SGLANG_ON_CPU, SGLANG_ON_GPU
from tests.support.jobs import read_jsonl, run, small_run, weights
from tests.support.models import EOS, GPU_SHAPE, make_model

KEY = "rollout.engine_kwargs.speculative_"
STOPS = [EOS, *range(20, 34)]


def make_draft(folder, target):
    """Its layer does nothing, so it is right wherever the target's next token follows from the last alone."""
    config = AutoConfig.from_pretrained(target, num_hidden_layers=1, architectures=["LlamaForCausalLMEagle"])
    config.save_pretrained(folder)
    tensors = {name.removeprefix("model."): 0 * each for name, each in weights(target).items() if "layers.0." in name}
    del tensors["layers.0.input_layernorm.weight"]
    size = config.hidden_size
    save_file(
        tensors | {"fc.weight": torch.eye(size, 2 * size), "fc.bias": torch.zeros(size)}, folder / "model.safetensors"
    )
    return folder


def make_predictable(folder):
    """On a GPU a draft's token is accepted with the target's probability for it. Flat odds would hide a lost draft."""
    tensors = weights(folder)
    tensors["model.embed_tokens.weight"] *= 100
    tensors["lm_head.weight"] *= 3
    save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    "is_gpu",
    [pytest.param(False, id="cpu", marks=pytest.mark.sglang), pytest.param(True, id="gpu", marks=pytest.mark.gpu)],
)
def test_log_probs_stay_the_policys_the_draft_outlasts_syncs_and_nothing_follows_a_stop(is_gpu, digits, tmp_path):
    if metadata.version("sglang") != "0.5.17":
        pytest.skip("training with a draft needs a patch of 0.5.17")
    model = make_model(tmp_path / "start", initializer_range=0.03, **(GPU_SHAPE if is_gpu else {}))
    if is_gpu:
        make_predictable(model)
    settings = SGLANG_ON_GPU if is_gpu else [*SGLANG_ON_CPU, "rollout.engine_kwargs.attention_backend=intel_amx"]
    own = [f"{KEY}algorithm=EAGLE", f"{KEY}draft_model_path={make_draft(tmp_path / 'draft', model)}"]
    own += [f"{KEY}num_steps=3", f"{KEY}eagle_topk=1", f"{KEY}num_draft_tokens=4", f"rollout.stop_token_ids={STOPS}"]
    own += ["data.max_response_length=5", "rollout.n=16", "rollout.temperature=0.7", "trainer.total_training_steps=3"]
    own += [f"trainer.rollout_data_dir={tmp_path / 'all'}"]
    run("train", *small_run(model, digits, tmp_path / "run"), *settings, *own, env={} if is_gpu else DRAFT_KERNELS)
    rows = read_jsonl(tmp_path / "run/metrics.jsonl")
    print([(row["rollout/logprob_gap"], row["rollout/draft_acceptance"]) for row in rows])
    assert max(row["rollout/logprob_gap"] for row in rows) < (0.05 if is_gpu else 1e-4)
    assert all((0.05 if is_gpu else 0.2) < row["rollout/draft_acceptance"] < 1 for row in rows)
    responses = [each["response_ids"] for step in (1, 2, 3) for each in read_jsonl(tmp_path / f"all/{step}.jsonl")]
    assert {len(ids) for ids in responses} == {1, 2, 3, 4, 5}
    assert not {token for ids in responses for token in ids[:-1]} & set(STOPS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([f"{KEY}accept_threshold_acc=0.5"], "would not draw"),
        (["rollout.renormalize=true", "rollout.top_k=5"], "not work"),
    ],
)
def test_what_would_change_the_samples_is_refused(model, digits, here, tmp_path, settings, message):
    with pytest.raises(UsageError, match=message):
        here("check", *small_run(model, digits, tmp_path), "rollout.name=sglang", f"{KEY}algorithm=EAGLE", *settings)
