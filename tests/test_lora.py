"""LoRA runs: what the engine samples from, what checkpoints hold, and what peft makes of the export."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, PeftModel, get_peft_model

from spmd_rl.config.load import load_config, load_translated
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


def peft_adapter(model, folder, **options):
    """One that has changed the model, made without any code of ours."""
    config = LoraConfig(**{"r": 2, "lora_alpha": 1, "target_modules": "all-linear"} | options, init_lora_weights=False)
    adapted = get_peft_model(plain_model(model), config)
    adapted.save_pretrained(folder)
    return adapted


@pytest.mark.parametrize("excluded", [r".*\.0\.mlp.*", ["o_proj", "1.self_attn.q_proj"]])
def test_excluded_layers_are_those_that_peft_leaves_out(model, tmp_path, excluded):
    settings = load_config([{"model": {"path": model, "lora_rank": 2, "exclude_modules": excluded}}], "check").model
    ours = add_adapters(plain_model(model), settings)
    theirs = peft_adapter(model, tmp_path, exclude_modules=excluded).base_model.model
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    assert sum("lora_A" in name for name in ours.state_dict()) == 14 - 3


def test_a_run_goes_on_from_pefts_adapter(model, digits, here, tmp_path):
    start = tmp_path / "adapter"
    peft_adapter(model, start, exclude_modules=["o_proj"]).merge_and_unload().save_pretrained(tmp_path / "merged")
    line = [*LORA[1:], f"model.lora_adapter_path={start}", "rollout.load_format=safetensors"]
    here(
        "train",
        *small_run(model, digits, tmp_path / "still"),
        *line,
        "actor.optim.lr=0",
        "trainer.total_training_steps=1",
    )
    assert largest_difference(tmp_path / "still/model", tmp_path / "merged") < 1e-6

    run_line = [*small_run(model, digits, tmp_path / "run"), *line]
    with pytest.raises(Stopped):
        here("train", *run_line, episode=stopping_at(4))
    here("train", *run_line)
    here("train", *small_run(model, digits, tmp_path / "whole"), *line)
    rows = read_jsonl(tmp_path / "run/metrics.jsonl")
    assert max(row["rollout/logprob_gap"] for row in rows) < 1e-4
    assert rows[0]["actor/kl_loss"] > 1e-3  # as in verl, the reference is the model without the adapter
    assert largest_difference(tmp_path / "run/model", tmp_path / "whole/model") < 1e-6
    assert largest_difference(tmp_path / "run/model", tmp_path / "merged") > 1e-4

    peft_adapter(model, start, exclude_modules=["o_proj"])
    with pytest.raises(UsageError, match=r"content of model\.lora_adapter_path"):
        here("check", *run_line)
    shutil.rmtree(start)
    export(str(tmp_path / "run"), str(tmp_path / "out"), "auto", False)
    assert_peft_agrees(model, tmp_path / "out")
    again = [f"model.path={model}", f"model.lora_adapter_path={tmp_path}/out", "model.lora_rank=8"]
    config, translation = load_translated(again, "check")
    assert "model.lora_rank is 2, as in the adapter" in translation.notice()
    adapted = add_adapters(plain_model(model), config.model)
    torch.testing.assert_close(
        merge_adapters(adapted, adapted.state_dict()), plain_model(tmp_path / "out").state_dict()
    )


def test_an_adapter_that_does_not_fit_is_refused(model, digits, here, tmp_path):
    line = [*small_run(model, digits, tmp_path / "run"), f"model.lora_adapter_path={tmp_path}/adapter"]
    with pytest.raises(UsageError, match=r"not a folder with adapter_model\.safetensors"):
        here("check", *line)
    peft_adapter(model, tmp_path / "adapter", use_rslora=True)
    with pytest.raises(UsageError, match="use_rslora=True is not plain LoRA"):
        here("check", *line)
    peft_adapter(make_model(tmp_path / "wider", hidden_size=128), tmp_path / "adapter")
    with pytest.raises(UsageError, match=r"does not fit model\.path"):
        here("check", *line)
    with pytest.raises(UsageError, match="needs the merged model"):
        load_config(line, "generate")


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
