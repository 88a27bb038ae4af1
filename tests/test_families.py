"""Each family of models from a step to a reload, and the models that are refused."""

import json
import re
import shutil
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForImageTextToText

from spmd_rl.config.schema import ModelConfig, RolloutConfig
from spmd_rl.engine import attention, flops
from spmd_rl.engine.cudnn_attention import has_cudnn
from spmd_rl.engine.packing import pack
from spmd_rl.errors import UsageError
from spmd_rl.jobs.parts import open_models
from spmd_rl.models.instantiate import as_on_disk, load_model, saved_tensors, skeleton, stored_weights, trained_tensors
from spmd_rl.models.lora import add_adapters
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.buckets import in_buckets
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.topology import Topology
from spmd_rl.rollout.backends.choice import check_model, check_replay, start_engine
from spmd_rl.rollout.backends.protocol import EngineLimits, Request, SamplingParams
from spmd_rl.rollout.backends.sglang.arguments import engine_arguments
from spmd_rl.rollout.backends.sglang.patches import weight_loader
from spmd_rl.rollout.weight_sync import WeightSync
from spmd_rl.run import export as exports
from spmd_rl.run.export import export_model
from spmd_rl.run.export_checkpoint import export
from spmd_rl.runtime.event_loop import BackgroundLoop
from tests.support.gradients import TEMPERATURE, Rig, make_groups, plain_gradient, rig_config
from tests.support.jobs import ROOT, largest_difference, small_run, weights
from tests.support.models import FAMILIES, TOWERS, make_model, make_model_with_tower, plain_log_probs, plain_model
from tests.support.vision import SEEING, make_seeing_model

CPU = torch.device("cpu")
IN_TABLE = [name for name in FAMILIES if not re.search("-(window|tied|untied)$|hyperclovax|granite|gpt2", name)]


def documented_paths():
    """The table of docs/models.md: the path of each model_type."""
    rows = [line.split("|") for line in (ROOT / "docs/models.md").read_text().splitlines() if line.startswith("|")]
    return {kind: [cell.strip() for cell in row[3:6]] for row in rows for kind in re.findall(r"`(\w+)`", row[2])}


def engine_verdict(name, source):
    try:
        check_model(name, source, is_trained=True)
    except UsageError:
        return "Refused"
    return "Accepted"


def watch_attention(monkeypatch):
    """Returns a list that gets, for each call of packed attention, whether a GPU would use the fused kernel."""
    fused = []
    by_segment = attention._by_segment

    def watched(query, key, value, arguments):
        on_gpu = SimpleNamespace(shape=query.shape, dtype=torch.bfloat16, is_cuda=True)
        fused.append(attention._fits_flash(on_gpu, value) and not attention._needs_scores(arguments))
        return by_segment(query, key, value, arguments)

    monkeypatch.setattr(attention, "_by_segment", watched)
    return fused


def synced_sample(rig, source, prompt):
    with closing(BackgroundLoop(CPU)) as loop:
        engine = loop.run(start_engine("hf", rig.config.rollout, source, rig.ranks, EngineLimits(1, 32), 0, False))
        loop.closers.append(engine.close)
        topology = Topology(rig.ranks, ParallelDims(1))
        WeightSync(engine, loop, rig.config.rollout, topology).sync(rig.policy.named_weights(), 1)
        return loop.run(engine.generate(Request(prompt, 3, SamplingParams(TEMPERATURE), 0))).tokens


def test_the_table_lists_just_the_models_that_are_tested():
    tested = {FAMILIES[name][0] for name in IN_TABLE} | {model_type for model_type, _ in TOWERS.values()}
    assert documented_paths().keys() == tested


@pytest.mark.parametrize("name", [*IN_TABLE, *(f"{name} with its tower" for name in TOWERS)])
def test_a_step_a_sync_an_export_and_a_reload(ranks, tmp_path, monkeypatch, name):
    family, _, tower = name.partition(" ")
    start = (make_model_with_tower if tower else make_model)(tmp_path / "start", family)
    monkeypatch.setattr(attention, "_MOST_SCORES", 200)  # so that attention goes in blocks, as for a long sequence
    rig = Rig(ranks, start, ["actor.optim.lr=1e-2", "model.enable_gradient_checkpointing=true"])
    policy = rig.policy
    source = ModelSource(rig.config.model)
    fused = watch_attention(monkeypatch)
    groups = make_groups(((5, (4, 9)),))
    gradients = [gradient for gradient in plain_gradient(start, groups).values() if gradient is not None]
    norm = float(torch.nn.utils.get_total_norm(gradients))
    # Gemma 4 does not scale the scores of its heads of 512. On some CPUs even plain float32 is 4e-5 from float64.
    tolerance = 1e-3 if family == "gemma4" else 1e-4
    assert rig.update(groups, 4096)["actor/grad_norm"] == pytest.approx(norm, rel=tolerance)
    path = "Slow" if policy.packing_obstacle else "Fast" if all(fused) else "Packed"
    verdicts = [engine_verdict(engine, source) for engine in ("sglang", "hf")]
    assert [path, *verdicts] == documented_paths()[source.config.model_type]

    export_model(tmp_path / "out", policy.named_weights(), {}, source, policy.model, policy.dtype, {})
    assert largest_difference(tmp_path / "out", start) > 5e-3  # which also compares their names
    if tower:
        assert_is_whole(tmp_path / "out", start)
    prompt = groups[0].prompt_ids * 2
    sample = synced_sample(rig, source, prompt) if verdicts[1] == "Accepted" else None
    response = sample.token_ids if sample else [7, 8, 9]
    with torch.no_grad():
        reloaded = plain_log_probs(plain_model(tmp_path / "out"), prompt, response, TEMPERATURE)[range(3), response]
        row = pack([np.array(prompt + response)], [np.arange(13) >= 10], CPU)
        torch.testing.assert_close(policy.predict(row)[0], reloaded, atol=1e-3, rtol=0)
    assert not sample or sample.log_probs == pytest.approx(reloaded.tolist(), abs=1e-3)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "qwen3-next", "mixtral", "glm4-moe", "deepseek-v3", "gpt-oss"])
def test_the_default_adapters_leave_fused_experts_alone(tmp_path, name):
    settings = ModelConfig(make_model(tmp_path, name), lora_rank=2)
    adapted = " ".join(trained_tensors(add_adapters(skeleton(ModelSource(settings)), settings)))
    assert "o_proj.lora_A" in adapted and ".experts." not in adapted


def test_flops_count_neither_towers_nor_embeddings_nor_idle_experts(ranks, tmp_path):
    row = pack([np.arange(11)], [np.arange(11) >= 10], CPU)  # 10 tokens, and one target
    for folder, is_counted in {
        make_model(tmp_path / "dense"): lambda name: 1,
        make_model(tmp_path / "experts", "deepseek-v3"): lambda name: (
            0.5 if ".experts." in name else "bias" not in name
        ),
        make_model_with_tower(tmp_path / "tower", "gemma3"): lambda name: "language_model" in name,
    }.items():
        body = {name: t.numel() for name, t in weights(folder).items() if not re.search("embed_tokens|lm_head", name)}
        expected = 6 * (10 * sum(count * is_counted(name) for name, count in body.items()) + 64 * 32)
        policy = Rig(ranks, folder).policy
        assert flops.training_flops(policy, [row]) - flops._attention_flops(policy.spec, row.positions) == expected


def test_a_rotary_embedding_that_follows_the_longest_sequence_gets_a_warning(tmp_path, capfd):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4, "factor": 8.0}
    folder = make_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=64)
    open_models(rig_config(folder, ["rollout.max_model_len=64"]))
    assert "rotary" not in capfd.readouterr().err
    open_models(rig_config(folder, []))
    assert "Set rollout.max_model_len=64" in capfd.readouterr().err


def test_deepseek_v2_scales_its_attention_as_published(tmp_path):
    rope = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 16, "mscale_all_dim": 0.707}
    model = load_model(ModelSource(ModelConfig(make_model(tmp_path, "deepseek-v2", rope_parameters=rope))))
    # (1 + 0.1 x 0.707 x ln 40)^2 / sqrt(8 + 8)
    assert [layer.self_attn.scaling for layer in model.model.layers] == pytest.approx([0.39741] * 2, abs=1e-5)


@pytest.mark.parametrize("kind", SEEING)
def test_a_model_that_sees_is_synced_and_exported_in_its_published_layout(tmp_path, kind):
    folder = make_seeing_model(tmp_path, kind)
    model = load_model(ModelSource(ModelConfig(folder, use_vision_tower=True)))
    torch.testing.assert_close(dict(stored_weights(model, CPU)), weights(folder))


@pytest.mark.parametrize(("width", "verdict"), [(16, "Refused"), (32, "Refused"), (24, "Accepted")])
def test_sglang_gets_no_experts_whose_layout_cannot_be_told_from_their_shape(tmp_path, width, verdict):
    folder = make_seeing_model(tmp_path, "qwen3_vl_moe", moe_intermediate_size=width)
    assert engine_verdict("sglang", ModelSource(ModelConfig(folder, use_vision_tower=True))) == verdict


def test_replay_is_refused_where_sglang_records_no_routes(tmp_path):
    config = RolloutConfig(enable_rollout_routing_replay=True)
    mixtral, qwen = (ModelSource(ModelConfig(make_model(tmp_path / name, name))) for name in ("mixtral", "qwen3-moe"))
    check_replay("sglang", config, qwen)
    check_replay("hf", config, mixtral)
    with pytest.raises(UsageError, match="cannot record the experts"):
        check_replay("sglang", config, mixtral)


@pytest.mark.parametrize("engine", ["hf", "sglang"])
def test_replay_is_refused_at_start_for_a_router_without_top_k(tmp_path, monkeypatch, engine):
    monkeypatch.setitem(FAMILIES, "phimoe", ("phimoe", {"num_local_experts": 4}))
    source = ModelSource(ModelConfig(make_model(tmp_path, "phimoe")))
    check_replay(engine, RolloutConfig(), source)
    with pytest.raises(UsageError, match="does not choose its experts by top-k"):
        check_replay(engine, RolloutConfig(enable_rollout_routing_replay=True), source)


def test_broken_weights_are_refused_at_start(ranks, tmp_path):
    folder = make_model(tmp_path)
    broken = weights(folder) | {"model.norm.weight": torch.full([32], torch.nan)}
    save_file(broken, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(UsageError, match="not finite: its weights are broken"):
        Rig(ranks, folder)


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def sglang_arguments(folder, from_disk, device=CPU):
    source = ModelSource(ModelConfig(str(folder)))
    return engine_arguments(RolloutConfig(), source, device, torch.float32, EngineLimits(1, 8), 0, from_disk)


@pytest.mark.parametrize(
    ("name", "major", "settings", "steps"),
    [
        ("qwen3", 9, {}, 8),
        ("qwen3-moe", 9, {"top_p": 0.9}, 8),
        ("qwen3", 8, {}, None),  # where SGLang picks FlashInfer
        ("qwen3", 9, {"engine_kwargs": {"decode_attention_backend": "flashinfer"}}, None),
        ("qwen3-moe", 9, {"engine_kwargs": {"enable_dp_attention": True}}, None),
        ("qwen3", 9, {"repetition_penalty": 1.1}, None),
        ("qwen3", 9, {"decode_steps": 1}, None),
        ("qwen2-window", 9, {}, None),
        ("qwen3.5", 9, {}, None),
        ("deepseek-v3", 9, {}, None),
    ],
)
def test_bursts_replace_sglangs_overlap_only_where_they_work(tmp_path, monkeypatch, name, major, settings, steps):
    source = ModelSource(ModelConfig(make_model(tmp_path, name)))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (major, 0))
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.5.17")
    found = engine_arguments(RolloutConfig(**settings), source, CPU, torch.float32, EngineLimits(1, 8), 0, False)
    assert (found.get("decode_steps"), "disable_overlap_schedule" in found) == (steps, bool(steps))
    assert found.get("cascade_attention", False) == bool(steps)
    asked = RolloutConfig(**settings, cascade_attention=not steps)
    found = engine_arguments(asked, source, CPU, torch.float32, EngineLimits(1, 8), 0, False)
    assert found.get("cascade_attention", False) == (not steps)


def test_a_broken_cudnn_package_costs_only_speed(tmp_path, monkeypatch, capfd):
    (tmp_path / "cudnn.py").write_text("raise OSError('no libcudnn')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    assert not has_cudnn.__wrapped__(torch.device("cuda", 0))
    assert "no libcudnn" in capfd.readouterr().err


def test_on_a_gpu_trained_experts_get_tritons_kernels_and_a_tower_gets_no_pool(tmp_path):
    gpu = torch.device("cuda", 0)
    mixture = make_model(tmp_path / "mixture", "gpt-oss")
    assert sglang_arguments(mixture, False, gpu)["moe_runner_backend"] == "triton"
    assert sglang_arguments(mixture, False, gpu)["disable_hybrid_swa_memory"]
    only_in_train = {"moe_runner_backend", "mm_feature_transport", "disable_hybrid_swa_memory"}
    assert not only_in_train & sglang_arguments(mixture, True, gpu).keys()
    whole = sglang_arguments(make_model_with_tower(tmp_path / "whole", "qwen3.5"), False, gpu)
    assert whole["mm_feature_transport"] == "cpu" and "moe_runner_backend" not in whole


def assert_is_whole(folder, start):
    """All of the start's tensors are there, and only those of the text model have changed."""
    _, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    before = weights(start)
    after = weights(folder)
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert after.keys() == before.keys() and changed
    assert all("language_model" in name or name == "lm_head.weight" for name in changed), changed
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        assert Path(folder, name).read_text() == Path(start, name).read_text()


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_and_its_checkpoint_export_the_whole_model(digits, here, tmp_path, monkeypatch, lora_rank):
    start = make_model_with_tower(tmp_path / "start", "qwen3.5")
    save_file(weights(start) | {"mtp.fc.weight": torch.ones(2)}, f"{start}/model.safetensors", {"format": "pt"})
    run = tmp_path / "run"
    here("train", *small_run(start, digits, run), "trainer.total_training_steps=1", f"model.lora_rank={lora_rank}")
    assert_is_whole(run / "model", start)
    config = json.loads((run / "model/config.json").read_text())
    assert config["architectures"] == ["Qwen3_5ForConditionalGeneration"]
    assert config["text_config"]["full_attention_interval"] == 2  # SGLang reads this
    export(str(run), str(tmp_path / "out"), "auto", False)
    assert_is_whole(tmp_path / "out", start)
    assert largest_difference(tmp_path / "out", run / "model") == 0

    moved = shutil.move(start, tmp_path / "moved")
    with pytest.raises(UsageError, match="needs --base-model"):
        export(str(run), str(tmp_path / "lost"), "auto", False)
    monkeypatch.setattr("spmd_rl.run.export_checkpoint.BASE_NOTE", "absent")  # as in the first release's checkpoints
    export(str(run), str(tmp_path / "found"), "auto", False, str(moved))
    assert largest_difference(tmp_path / "found", run / "model") == 0
    if not lora_rank:
        export(str(run), str(tmp_path / "text"), "auto", False)
        assert "model.embed_tokens.weight" in weights(tmp_path / "text")


@pytest.mark.sglang  # whose transformers builds the bias in the config's dtype
def test_a_checkpoint_exports_a_routers_bias_unrounded(digits, here, tmp_path, monkeypatch):
    start = make_model(tmp_path / "start", "deepseek-v3")
    biases = {name: torch.full([4], 7.001) for name in weights(start) if "e_score" in name}
    save_file(weights(start) | biases, f"{start}/model.safetensors", {"format": "pt"})
    save = exports._save_configs  # which names bfloat16 after a run on a GPU
    monkeypatch.setattr(exports, "_save_configs", lambda *first, **_: save(*first[:3], torch.bfloat16, False))
    here("train", *small_run(start, digits, tmp_path / "run"), "trainer.total_training_steps=1", "rollout.name=hf")
    export(str(tmp_path / "run"), str(tmp_path / "out"), "auto", False)
    assert biases and all(torch.equal(weights(tmp_path / "out")[name], bias) for name, bias in biases.items())


def test_a_text_model_with_the_whole_models_names_never_reaches_sglang_with_them(tmp_path):
    """The first release exported Qwen3.5 like this."""
    folder = make_model(tmp_path, "qwen3.5")
    plain = weights(folder)
    prefixed = {name.replace("model.", "model.language_model."): tensor for name, tensor in plain.items()}
    save_file(prefixed, tmp_path / "model.safetensors", {"format": "pt"})
    model = load_model(ModelSource(ModelConfig(folder)))
    tensors = saved_tensors(model)
    synced = dict(as_on_disk(model, tensors, lambda names: {name: tensors[name] for name in names}))
    torch.testing.assert_close(synced, plain)
    assert json.loads(sglang_arguments(folder, False)["json_model_override_args"]) == {"full_attention_interval": 2}
    with pytest.raises(UsageError, match="SGLang would load none"):
        sglang_arguments(folder, from_disk=True)


def test_llama_4s_text_model_is_sampled_from_disk_only_with_its_experts_apart(tmp_path):
    folder = make_model(tmp_path, "llama4")
    check_model("sglang", ModelSource(ModelConfig(folder)), is_trained=False)
    with pytest.raises(UsageError, match="only into the whole model"):
        sglang_arguments(folder, from_disk=True)
    apart = {name.replace("experts.gate_up", "experts.0.gate"): each for name, each in weights(folder).items()}
    save_file(apart, tmp_path / "model.safetensors", {"format": "pt"})
    assert sglang_arguments(folder, from_disk=True)["load_format"] == "auto"


@pytest.mark.sglang  # whose transformers is the older one
def test_olmo_3_with_one_rotary_setting_for_all_layers_gets_a_warning(tmp_path, capfd):
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
    source = ModelSource(ModelConfig(make_model(tmp_path, "olmo3", rope_scaling=yarn)))
    is_by_layer = "sliding_attention" in source.text_config.rope_parameters
    assert ("to the sliding layers too" in capfd.readouterr().err) != is_by_layer


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((method, {"quant_method": method}) for method in ("mxfp4", "fp8", "awq", "gptq", "bitsandbytes")),
        ("bitsandbytes", {"load_in_4bit": True}),
        ("modelopt", None),
    ],
)
def test_a_quantised_model_is_refused_before_its_weights_are_needed(model, tmp_path, name, settings):
    folder = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    edit_config(folder, quantization_config=settings)
    if not settings:
        (folder / "hf_quant_config.json").write_text("{}")
    with pytest.raises(UsageError, match=rf"^model.path: .* is quantised \({name}\)"):
        open_models(rig_config(folder, []))
    teacher = ["algorithm.adv_estimator=distillation", f"distillation.teacher_path={folder}"]
    with pytest.raises(UsageError, match=r"^distillation\.teacher_path: .* is quantised"):
        open_models(rig_config(model, teacher))


def test_stored_tensors_that_the_model_does_not_use_are_named(model, capfd):
    load_model(ModelSource(ModelConfig(model)))
    assert not capfd.readouterr().err
    load_model(ModelSource(ModelConfig(model, override_config={"num_hidden_layers": 1})))
    assert "model.layers.1.input_layernorm.weight" in capfd.readouterr().err


@pytest.mark.parametrize("halves", [("q_a_proj", "kv_a_proj_with_mqa"), ("kv_a_proj_with_mqa", "q_a_proj")])
def test_a_bucket_never_parts_the_pair_that_sglang_fuses(halves):
    layer = ["input_layernorm", *(f"self_attn.{name}" for name in (halves[0], "kv_b_proj", halves[1])), "mlp.up_proj"]
    tensors = [(f"model.layers.{n}.{name}.weight", torch.zeros(1 << 18)) for n in (1, 10) for name in layer]
    assert [len(bucket) for bucket in in_buckets(tensors, megabytes=1)] == [1, 3, 1] * 2


def test_the_audit_of_a_sync_works_on_float8():
    class Loader(torch.nn.ParameterDict):
        def load_weights(self, tensors):
            for name, tensor in tensors:
                self[name].copy_(tensor)

    model = Loader({name: torch.ones(4).to(torch.float8_e4m3fn) for name in ("sent", "forgotten")})
    begin, finish = (weight_loader.control_message(action, "tower", CPU) for action in ("begin", "finish"))
    for message in (begin, weight_loader.bucket_message([("sent", torch.ones(4))], CPU), finish):
        weight_loader.handle_message(model, [message])
    assert weight_loader.read_report(finish[1]) == "the weight sync did not reach 1 tensors: forgotten"
