"""Each family that the manual accepts on SGLang trains there, with the trainer's log-probs.

Triton's interpreter runs SGLang's GPU kernels where its torch code lacks soft caps, sinks or latent attention.
"""

import pytest

import spmd_rl
from spmd_rl.config.schema import ModelConfig
from spmd_rl.models.instantiate import load_model, stored_weights
from spmd_rl.models.source import ModelSource
from tests.support.engines import HYBRID_KERNELS, SGLANG_ON_CPU
from tests.support.jobs import read_jsonl, run, small_run, write_jsonl
from tests.support.live_engine import started
from tests.support.models import FAMILIES, make_model
from tests.support.vision import SEEING, make_seeing_model, picture
from tests.test_families import IN_TABLE, documented_paths

pytestmark = pytest.mark.families

SHAPE = {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.1}  # on a CPU, SGLang pads narrower ones
EXPERTS = {"moe_intermediate_size": 96}
# SGLang's kernels for latent attention know only the published sizes.
LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "head_dim": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "mscale": 1, "mscale_all_dim": 1}
DEEPSEEK = LATENT | {"moe_layer_freq": 1, "rope_parameters": YARN}
WIDE_WINDOW = {"sliding_window": 200}  # Triton's decoding sees one token too few
# With what the published config.json has, and transformers does not write for a new model.
ON_TRITON = {
    "gemma2": WIDE_WINDOW | {"hidden_act": "gelu_pytorch_tanh"},
    "gpt-oss": WIDE_WINDOW | {"swiglu_limit": 7.0},
    "glm4-moe-lite": LATENT,
    "deepseek-v2": DEEPSEEK | {"scoring_func": "softmax"},
    "deepseek-v3": DEEPSEEK | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
}
# SGLang's code has these numbers of the published towers in it.
TOWERS = {
    "qwen2_5_vl": {"patch_size": 14, "window_size": 56},
    "qwen3_vl_moe": {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]},
}
ENVIRONMENT = HYBRID_KERNELS | {"TRITON_INTERPRET": "1"}
REPLAY = "rollout.enable_rollout_routing_replay=true"
ACCEPTED = [name for name in IN_TABLE if documented_paths()[FAMILIES[name][0]][1] == "Accepted"]


def train(model, rows, folder, *settings):
    """Returns the job, and the largest gap of its steps."""
    sizes = ["data.train_batch_size=2", "rollout.n=3", "data.max_prompt_length=90", "data.max_response_length=4"]
    line = [*small_run(model, write_jsonl(folder / "rows.jsonl", rows), folder / "run"), *sizes, *SGLANG_ON_CPU]
    line += ["trainer.total_training_steps=2", "reward.num_workers=1", *settings]
    job = run("train", *line, ranks=1, env=ENVIRONMENT)
    metrics = read_jsonl(folder / "run/metrics.jsonl")
    assert len(metrics) == 2 and metrics[0]["actor/grad_norm"] > 0
    if REPLAY in settings:
        assert all(row["moe/replayed"] == 1 and row["moe/router_disagreement"] == 0 for row in metrics)
    return job, max(row["rollout/logprob_gap"] for row in metrics)


def assert_the_export_samples(folder, *settings):
    """On SGLang as on the hf engine, which other tests compare with plain transformers."""
    line = [f"model.path={folder}/run/model", f"data.path={folder}/rows.jsonl", "data.max_prompt_length=90"]
    line += ["data.max_response_length=3", "rollout.temperature=0", "data.output_fields=[token_ids,log_probs]"]
    run("generate", *line, f"data.output_path={folder}/out.jsonl", *SGLANG_ON_CPU, *settings, env=ENVIRONMENT)
    expected = spmd_rl.generate(*line).to_pylist()
    for row, wanted in zip(read_jsonl(folder / "out.jsonl"), expected, strict=True):
        assert row["token_ids"] == wanted["token_ids"]
        assert row["log_probs"][0] == pytest.approx(wanted["log_probs"][0], abs=5e-4)


def text_rows():
    return [{"prompt": f"{number} is longer than a window", "answer": "1"} for number in range(4)]


def shape_of(name):
    return SHAPE | ON_TRITON.get(name, {}) | (EXPERTS if "moe_intermediate_size" in FAMILIES[name][1] else {})


def backend_of(name):
    return ["rollout.engine_kwargs.attention_backend=triton"] * (name in ON_TRITON)


@pytest.mark.parametrize("name", [*(name for name in ACCEPTED if name != "mistral"), "granite", "hyperclovax"])
def test_a_text_model(tmp_path, name):
    backend = backend_of(name)
    replay = [REPLAY] * ("num_experts_per_tok" in FAMILIES[name][1])  # which leaves out Mixtral
    _, gap = train(make_model(tmp_path / "model", name, **shape_of(name)), text_rows(), tmp_path, *backend, *replay)
    assert gap < 1e-4
    assert_the_export_samples(tmp_path, *backend)


# Our stand-ins for the hybrids' kernels take only float32.
@pytest.mark.parametrize("name", [name for name in ACCEPTED if "linear_key_head_dim" not in FAMILIES[name][1]])
def test_in_half_precision_a_sync_equals_a_load_from_disk(ranks, tmp_path, monkeypatch, name):
    """A float32 copy that a model keeps of a weight can go stale only there: in float32 it is the weight itself."""
    for variable, value in ENVIRONMENT.items():
        monkeypatch.setenv(variable, value)
    old, new = (make_model(tmp_path / str(seed), name, seed, **shape_of(name)) for seed in (0, 1))
    settings = [*SGLANG_ON_CPU, *backend_of(name), "rollout.dtype=float16"]
    prompts = [list(range(5, 25))]
    with started(ranks, old, settings, temperature=0) as (sample, weight_sync):
        [before] = sample(prompts)
        weight_sync.sleep()
        weight_sync.sync(stored_weights(load_model(ModelSource(ModelConfig(new))), ranks.device), 1)
        [synced] = sample(prompts)
    with started(ranks, new, settings, temperature=0) as (sample, _):
        [loaded] = sample(prompts)
    assert before.tokens.log_probs != pytest.approx(loaded.tokens.log_probs, abs=1e-2)
    assert synced.tokens.log_probs == pytest.approx(loaded.tokens.log_probs, abs=1e-5)


@pytest.mark.parametrize("window", [6, 94])
def test_a_window_that_sglang_ignores_gets_a_warning_if_it_matters(tmp_path, window):
    model = make_model(tmp_path / "model", "mistral", sliding_window=window, **SHAPE)
    job, gap = train(model, text_rows(), tmp_path, "rollout.max_logprob_gap=10")
    assert (f"Set rollout.max_model_len={window}" in job.stderr) == (gap > 1e-4) == (window == 6)


@pytest.mark.parametrize("with_images", [True, False], ids=["images", "text"])
@pytest.mark.parametrize("kind", SEEING)
def test_a_model_that_sees(tmp_path, kind, with_images):
    changes = SHAPE | (EXPERTS if "moe" in kind else {}) | ({"num_hidden_layers": 3} if kind == "qwen3_vl_moe" else {})
    model = make_seeing_model(tmp_path / "model", kind, {"intermediate_size": 32} | TOWERS.get(kind, {}), **changes)
    for number in range(3):
        picture(number, (24 + 8 * number, 16)).save(tmp_path / f"{number}.png")
    prompts = {"<image>it": ["0.png"], "<image>or<image>": ["1.png", "2.png"], "no": [], "a<image>": ["1.png"]}
    rows = [{"prompt": text, "images": files, "answer": "1"} for text, files in prompts.items()]
    _, gap = train(model, rows if with_images else text_rows(), tmp_path, *[REPLAY] * ("moe" in kind))
    assert gap < 1e-4
    assert_the_export_samples(tmp_path)
