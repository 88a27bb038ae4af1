"""`check --gpus`, against peaks that `make bench` measured on one H100 or H200."""

import pytest
from transformers import AutoConfig, Qwen3MoeConfig

from benchmarks.workloads import CASES, SHAPES
from spmd_rl.config.load import load_config
from spmd_rl.engine.memory.estimate import Memory
from spmd_rl.engine.memory.sizing import Sizing
from spmd_rl.jobs.parts import open_models
from tests.support.jobs import run
from tests.support.models import make_classifier, make_tokenizer

BUDGET, OFFLOAD = "actor.ppo_max_token_len_per_gpu=", "actor.fsdp_config.optimizer_offload=true"
RECOMPUTE, GROUPS = "model.enable_gradient_checkpointing=true", "rollout.n=8 data.max_prompt_length=128"
ENGINE, SEQUENCE = "rollout.tensor_model_parallel_size=", "actor.ulysses_sequence_parallel_size="
LARGE = {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64}
LARGE["num_key_value_heads"] = 8


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """Folders without weights."""
    root = tmp_path_factory.mktemp("shapes")
    for name, shape in (SHAPES | {"72b": SHAPES["7b"] | LARGE}).items():
        AutoConfig.for_model(**{"model_type": "qwen2"} | shape).save_pretrained(root / name)
        make_tokenizer().save_pretrained(root / name)
    return root


def estimate(folder, settings="", gpus=1, gpu_gib=80):
    config = load_config([f"model.path={folder}", *settings.split()], "check")
    return Memory(config, open_models(config), gpu_gib).estimate(config, gpus)


@pytest.mark.parametrize(
    ("shape", "settings", "measured_gib"),
    [
        ("0.5b", f"{BUDGET}8192", 18.4),
        ("1.5b", f"{BUDGET}8192", 41.4),
        ("1.5b", f"{BUDGET}41984", 104.4),
        ("1.5b", f"{BUDGET}32768 {RECOMPUTE}", 32),
        ("7b", f"{BUDGET}4096 {OFFLOAD}", 79),
        ("7b", f"{BUDGET}9216 {OFFLOAD}", 94.8),
        ("7b", f"{BUDGET}4096 model.lora_rank=32 actor.use_kl_loss=true", 36),
        # Warm-up steps of one micro-batch, at their mean lengths.
        ("1.5b", f"{BUDGET}41984 {GROUPS} data.train_batch_size=32 data.max_response_length=86", 74.7),
        ("7b", f"{BUDGET}9216 {OFFLOAD} {GROUPS} data.train_batch_size=16 data.max_response_length=33", 61),
    ],
)
def test_the_update_is_within_15_percent_of_the_measured_peak(shapes, shape, settings, measured_gib):
    assert estimate(shapes / shape, settings).update == pytest.approx(measured_gib, rel=0.15)


@pytest.mark.parametrize(
    ("name", "update_gib", "sampling_gib"),
    [
        ("short", 105.6, 56.6),
        ("context", 101.7, 41.1),
        ("tail", 105.8, 52.3),
        ("partial", 104.8, 82.1),
        ("7b", 94.8, 54.3),
        ("7b-lora", 101.4, 39.8),
        ("long", 27.1, None),
        ("0.5b-long", 10.2, None),
    ],
)
def test_with_the_default_budget_too(shapes, name, update_gib, sampling_gib):
    case = CASES[name]
    settings = [*case.workload.settings(), *case.settings, f"data.train_batch_size={case.workload.prompts}"]
    found = estimate(shapes / case.shape, " ".join(settings), gpu_gib=139.8)
    assert found.update == pytest.approx(update_gib, rel=0.15)
    assert sampling_gib is None or found.sampling == pytest.approx(sampling_gib, rel=0.15)


@pytest.mark.parametrize(
    ("name", "more", "gpu_gib", "measured_gib"),
    [
        ("hybrid", "", 79.2, (52.1, 71.7, None)),
        ("hybrid", "", 139.8, (74.6, 107.1, 29.8)),
        ("moe-offload", "", 139.8, (42.6, 59.8, 31.8)),
        ("moe", "", 79.2, (55.5, 78.5, None)),
        ("moe", f"data.train_batch_size=32 {BUDGET}8192", 139.8, (46.8, 78.1, 47.6)),
        ("7b-80gb", "", 139.8, (55.0, 79.1, 49.4)),
        ("tail", "", 139.8, (52.8, 117.4, 25.2)),
    ],
)
def test_the_cards_own_peaks_are_within_10_percent(shapes, name, more, gpu_gib, measured_gib):
    case = CASES[name]
    settings = [*case.workload.settings(), *case.settings, f"data.train_batch_size={case.workload.prompts}", more]
    found = estimate(shapes / case.shape, " ".join(settings), gpu_gib=gpu_gib).card
    for phase, measured in zip(("sampling", "update", "weight_sync"), measured_gib, strict=True):
        assert measured is None or found[phase] == pytest.approx(measured, rel=0.1), phase


def test_sampling_by_hand(shapes):
    parameters, cache = 7_614_699_008, 10 * 1024 * 28 * 2 * 4 * 128 * 2
    for settings, expected in {
        "": parameters * (12 / 8 + 2) + cache,
        "actor.use_kl_loss=true": parameters * (14 / 8 + 2) + cache,
        f"{ENGINE}8 actor.fsdp_config.fsdp_size=4": parameters * (12 / 4 + 2 / 8) + cache / 4,  # 4 KV heads
        "actor.fsdp_config.param_offload=true": parameters * (8 / 8 + 2) + cache,
        "rollout.ranks=2": parameters * 2 + cache,
    }.items():
        found = estimate(shapes / "7b", f"rollout.max_num_seqs=10 {settings}", 8)
        assert found.sampling * 2**30 == pytest.approx(expected)


def test_validation_may_fill_the_engines_cache(shapes):
    few = "rollout.max_num_seqs=100 data.train_batch_size=8 rollout.n=2"
    without, validating = (estimate(shapes / "7b", f"{few} {more}", 8) for more in ("", "data.val_files=a"))
    assert (validating.sampling - without.sampling) * 2**30 == pytest.approx(98 * 1024 * 28 * 2 * 4 * 128 * 2)


def test_only_a_step_of_several_micro_batches_holds_gradients_beside_activations(shapes):
    def update(settings, gpus=1):
        return estimate(shapes / "1.5b", f"{BUDGET}18432 rollout.n=8 {settings}", gpus).update * 2**30

    gradients = 4 * 1_543_714_304  # a group has 512 + 8 x 512 tokens, so four fill the budget
    lone = update("data.train_batch_size=4")
    assert update("data.train_batch_size=5") - lone == pytest.approx(gradients)
    assert update("data.train_batch_size=4 actor.share_prefix=false") - lone == pytest.approx(gradients)
    assert update("data.train_batch_size=8 actor.ppo_mini_batch_size=4") == lone
    assert update("data.train_batch_size=9", 2) - update("data.train_batch_size=8", 2) == pytest.approx(gradients / 2)


def test_a_critic_and_a_reward_model_count(shapes, tmp_path):
    more = ["", "algorithm.adv_estimator=gae", f"reward.reward_model.model_path={make_classifier(tmp_path)}"]
    alone, with_critic, with_judge = (estimate(shapes / "1.5b", settings).weight_sync for settings in more)
    assert with_critic - alone == pytest.approx(12 * 1.5437e9 / 2**30, rel=1e-3) and with_judge > alone


@pytest.mark.parametrize(
    ("shape", "settings", "gpus", "advice"),
    [
        ("7b", "", 8, "It should fit."),
        ("1.5b", "data.max_response_length=32000", 1, f"if you set {RECOMPUTE}."),
        ("1.5b", f"{BUDGET}65536", 1, f"if you set {BUDGET}null."),
        ("7b", "", 1, f"if you set {OFFLOAD}."),
        ("72b", "", 64, f"if you set {ENGINE}4."),
        ("72b", f"data.max_response_length=32000 {ENGINE}8 {RECOMPUTE}", 64, f"if you set {SEQUENCE}2."),
        ("72b", "rollout.ranks=3", 64, f"if you set {ENGINE}4 rollout.ranks=0."),
        ("72b", "rollout.name=hf", 64, "Nor on more GPUs"),
        ("7b", "rollout.gpu_memory_utilization=0.02", 8, "if you set rollout.gpu_memory_utilization=0.8."),
        ("7b", "actor.fsdp_config.fsdp_size=1", 8, "if you set actor.fsdp_config.fsdp_size=-1."),
    ],
)
def test_advice(shapes, shape, settings, gpus, advice):
    config = load_config([f"model.path={shapes / shape}", *settings.split()], "check")
    assert advice in Sizing(config, Memory(config, open_models(config), 80)).describe(gpus)


def test_the_example_of_a_30b_mixture_fits_8_gpus_and_the_advice_finds_a_layout(tmp_path):
    sizes = {"hidden_size": 2048, "num_hidden_layers": 48, "head_dim": 128, "max_position_embeddings": 40960}
    Qwen3MoeConfig(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, **sizes).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)

    def describe(*settings, gpu_gib=80):
        config = load_config(["examples/gsm8k.yaml", *settings, f"model.path={tmp_path}"], "check")
        return Sizing(config, Memory(config, open_models(config), gpu_gib)).describe(8)

    assert "It should fit" in describe("examples/moe.yaml") and f"if you set {ENGINE}4." in describe()
    assert f"host memory: {30.532e9 * (12 + 8) / 2**30:.1f} GiB" in describe("examples/moe.yaml")
    gathered = "examples/moe.yaml", "actor.fsdp_config.keep_gathered=true"
    split = describe(*gathered, "actor.expert_parallel_size=8", gpu_gib=141)
    assert "all-to-all" in split and "It should fit" in split and "not fit" in describe(*gathered, gpu_gib=141)


def test_the_command_needs_no_data_and_no_weights(shapes):
    printed = run("check", f"model.path={shapes / '7b'}", "--gpus", 4, "--gpu-memory=40").stdout
    assert "each of 4 GPU(s), of which 37 GiB are usable" in printed and "It will not fit" in printed
