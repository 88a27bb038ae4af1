"""LoRA runs: what the engine samples from, what checkpoints hold, and what peft makes of the export."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import PeftModel

from spmd_rl.config.schema import ModelConfig
from spmd_rl.errors import Stopped, UsageError
from spmd_rl.models.lora import add_adapters, merge_adapters
from spmd_rl.run.export_checkpoint import export
from tests.support.jobs import largest_difference, read_jsonl, run, small_run, stopping_at, weights
from tests.support.models import make_model, plain_model

LORA = ["model.lora_rank=4", "actor.use_kl_loss=true", "trainer.total_training_steps=3"]


def assert_peft_agrees(start, folder):
    merged = PeftModel.from_pretrained(plain_model(start), folder / "lora_adapter").merge_and_unload()
    torch.testing.assert_close(plain_model(folder).state_dict(), merged.state_dict(), atol=1e-6, rtol=0)
    assert weights(folder).keys() == weights(start).keys() and largest_difference(folder, start) > 1e-3


@pytest.mark.parametrize("architecture", ["qwen2", "gpt2", "qwen3-moe", "qwen3.5"])
def test_the_engine_and_the_export_have_the_adapted_weights(digits, here, tmp_path, architecture):
    start = make_model(tmp_path / "start", architecture)
    here("train", *small_run(start, digits, tmp_path), *LORA)
    rows = read_jsonl(tmp_path / "metrics.jsonl")
    assert max(row["rollout/logprob_gap"] for row in rows) < 1e-4
    assert rows[0]["actor/kl_loss"] == 0 and rows[-1]["actor/kl_loss"] > 1e-4
    assert_peft_agrees(start, tmp_path / "model")


def test_checkpoints_hold_only_adapters_and_resume_and_export(model, digits, here, tmp_path):
    start, whole, broken = shutil.copytree(model, tmp_path / "start"), tmp_path / "whole", tmp_path / "broken"
    lora = [*LORA, "model.target_modules=[q_proj,down_proj]"]
    here("train", *small_run(start, digits, whole), *lora)
    stored = dcp.FileSystemReader(whole / "checkpoints/step_3").read_metadata().state_dict_metadata
    assert len(stored) == 3 * 8 and all(".lora_" in name for name in stored)
    with pytest.raises(Stopped):
        here("train", *small_run(start, digits, broken), *lora, episode=stopping_at(4))
    run("train", *small_run(start, digits, broken), *lora, ranks=2)
    assert largest_difference(whole / "model", broken / "model") < 1e-4

    export(str(broken), str(tmp_path / "out"), "auto", False)
    assert largest_difference(tmp_path / "out", broken / "model") < 1e-6
    assert_peft_agrees(start, tmp_path / "out")
    shutil.rmtree(start)
    for base in (None, str(whole / "model")):
        with pytest.raises(UsageError, match="--base-model"):
            export(str(broken), str(tmp_path / "moved"), "auto", False, base)
    export(str(broken), str(tmp_path / "moved"), "auto", False, model)
    assert largest_difference(tmp_path / "moved", tmp_path / "out") == 0
    with pytest.raises(UsageError, match="another architecture"):
        here("check", *small_run(model, digits, whole), "trainer.resume_mode=force")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_change_below_bfloat16s_precision_survives_the_merge(tmp_path, device):
    settings = ModelConfig(lora_rank=4, lora_alpha=4)
    adapted = add_adapters(plain_model(make_model(tmp_path, hidden_size=256)).bfloat16().to(device), settings)
    name = "model.layers.0.self_attn.q_proj"
    layer = adapted.get_submodule(name)
    base, down, up = (each.weight.data for each in (layer.base_layer, layer.lora_A.default, layer.lora_B.default))
    assert torch.equal(merge_adapters(adapted, adapted.state_dict())[f"{name}.weight"], base)
    change = up.normal_(std=1e-3).float() @ down.float()
    found = merge_adapters(adapted, adapted.state_dict())[f"{name}.weight"].float() - base
    plain = (base + change).bfloat16().float() - base
    kept, plainly_kept = (float((each * change).sum() / change.square().sum()) for each in (found, plain))
    assert plainly_kept < 0.5 and kept == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("targets", ["lm_head", "embed_tokens", "[q_proj,kproj]"])
def test_check_refuses_wrong_targets(model, digits, here, tmp_path, targets):
    with pytest.raises(UsageError, match=r"model.target_modules: \w+ is none of the decoder's linear layers"):
        here("check", *small_run(model, digits, tmp_path), *LORA, f"model.target_modules={targets}")
