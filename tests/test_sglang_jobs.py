"""Whole jobs on real SGLang, on the CPU and on a GPU."""

import json
import signal
import subprocess
import time
from importlib import metadata

import pytest
import torch

from spmd_rl.config.load import load_config
from spmd_rl.config.schema import ModelConfig
from spmd_rl.errors import UsageError
from spmd_rl.models.source import ModelSource
from spmd_rl.rollout.backends.choice import check_model
from spmd_rl.rollout.backends.protocol import EngineLimits
from spmd_rl.rollout.backends.sglang.arguments import engine_arguments
from tests.support.engines import HYBRID_KERNELS, SGLANG_ON_CPU, SGLANG_ON_GPU, TWO_SHARDS
from tests.support.jobs import Job, read_jsonl, run, small_run, steps_logged
from tests.support.models import (
    GPU_HYBRID_SHAPE,
    GPU_SHAPE,
    make_model,
    make_model_with_tower,
    plain_greedy,
    plain_log_probs,
    plain_model,
)
from tests.support.next_digit import NextDigit, rewards


class Platform:
    def __init__(self, is_gpu, folder):
        self.is_gpu, self.settings = is_gpu, SGLANG_ON_GPU if is_gpu else SGLANG_ON_CPU
        self.model = make_model(folder, "qwen2", **(GPU_SHAPE | {"initializer_range": 0.04} if is_gpu else {}))
        self.healthy_gap = 0.05 if is_gpu else 1e-4

    def train(self, data, folder, *settings):
        return ["train", *small_run(self.model, data, folder), *self.settings, *settings]

    def assert_all_is_released(self, job, processes):
        job.assert_nothing_survives(processes)
        if self.is_gpu:
            query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
            holders = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()
            assert not {str(process.pid) for process in processes} & set(holders)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(False, id="cpu", marks=pytest.mark.sglang),
        pytest.param(True, id="gpu", marks=pytest.mark.gpu),
    ],
)
def platform(request, tmp_path_factory):
    return Platform(request.param, tmp_path_factory.mktemp("model"))


@pytest.mark.sglang
def test_sglang_knows_the_arguments_for_a_gpu_and_a_typo_is_named(model):
    from spmd_rl.rollout.backends.sglang.engine import check_engine_kwargs

    config = load_config(
        [f"model.path={model}", "examples/triton_backend.yaml", "rollout.max_num_batched_tokens=64"], "check"
    )
    gpu, source = torch.device("cuda", 0), ModelSource(config.model)
    check_engine_kwargs(
        list(engine_arguments(config.rollout, source, gpu, torch.bfloat16, EngineLimits(8, 4096), 0, False))
    )
    with pytest.raises(UsageError, match="Did you mean attention_backend"):
        check_engine_kwargs(["atention_backend"])


def assert_greedy(platform, model, samples):
    trained = plain_model(model)
    for sample in read_jsonl(samples):
        prompt, response = sample["prompt_ids"], sample["response_ids"]
        log_probs = plain_log_probs(trained, prompt, response)
        assert (log_probs.max(-1).values - log_probs[range(len(response)), response]).max() < 0.15
        assert platform.is_gpu or response == plain_greedy(trained, prompt, len(response))


def sensitive_model(folder, architecture, **shape):
    """Any step changes its greedy text. A tied model would repeat the prompt's last token, trained or not."""
    return make_model(folder, architecture, tie_word_embeddings=False, initializer_range=0.04, **shape)


def assert_followed_the_weights(platform, folder, steps):
    gaps = [row["rollout/logprob_gap"] for row in read_jsonl(folder / "metrics.jsonl") if "rollout/logprob_gap" in row]
    before, after = ([s["response_ids"] for s in read_jsonl(folder / f"val/{step}.jsonl")] for step in (0, steps))
    assert max(gaps) < platform.healthy_gap
    assert before != after
    assert_greedy(platform, folder / "model", folder / f"val/{steps}.jsonl")


def test_two_ranks_train_are_preempted_and_resume_on_one(platform, digits, tmp_path):
    command = platform.train(
        digits,
        tmp_path,
        f"data.val_files={digits}",
        f"trainer.validation_data_dir={tmp_path / 'val'}",
        "actor.use_kl_loss=true",
        f"trainer.rollout_data_dir={tmp_path / 'all'}",
        "actor.ppo_mini_batch_size=2",
        "rollout.temperature=0.7",
        "actor.fsdp_config.optimizer_offload=true",
    )
    job = Job(
        *command,
        "trainer.total_training_steps=1000",
        ranks=2,
        env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    )
    job.wait_until(lambda: 3 in steps_logged(tmp_path))
    processes = job.processes()
    job.process.send_signal(signal.SIGTERM)  # torchrun passes it to each rank's whole process group
    job.wait(None, seconds=40)
    platform.assert_all_is_released(job, processes)
    stopped = steps_logged(tmp_path)[-1]
    assert f"stopped after step {stopped}, which is saved" in job.stderr, job.stderr[-6000:]

    run(*command, f"trainer.total_training_steps={stopped + 2}")
    assert steps_logged(tmp_path) == list(range(stopped + 3))
    metrics = read_jsonl(tmp_path / "metrics.jsonl")[1:]
    assert max(row["rollout/logprob_gap"] for row in metrics) < platform.healthy_gap
    assert min(row["actor/grad_norm"] for row in metrics) > 0
    first, second = ([s["response_ids"] for s in read_jsonl(tmp_path / "all/1.jsonl") if s["uid"] == n] for n in (0, 1))
    assert len({tuple(ids) for ids in first + second}) > 4
    assert_greedy(platform, tmp_path / "model", tmp_path / "val" / f"{stopped + 2}.jsonl")


@pytest.mark.parametrize("example", ["ppo", "lora", "distillation", "grpo rollout.top_k=8 rollout.renormalize=true"])
def test_an_algorithm_learns_with_a_healthy_gap(platform, tmp_path, example):
    example, *more = example.split()
    if not platform.is_gpu and example != "lora":
        pytest.skip("only LoRA changes what the engine gets")
    task = NextDigit(tmp_path, **GPU_SHAPE if platform.is_gpu else {})
    steps, lr = (40, 2e-4) if platform.is_gpu else (14, 1e-3)
    run("train", *task.settings(example, tmp_path, steps, lr), *more, *platform.settings, ranks=1)
    curve, gaps = rewards(tmp_path), [row["rollout/logprob_gap"] for row in read_jsonl(tmp_path / "metrics.jsonl")]
    print(f"{example}: reward {[round(each, 2) for each in curve[::4]]}, largest gap {max(gaps):.3g}")
    assert curve[0] < 0.4 and sum(curve[-3:]) / 3 > 0.55 and max(gaps) < platform.healthy_gap


def test_a_mixture_of_experts_trains_and_syncs(platform, digits, tmp_path):
    shape = GPU_SHAPE | {"head_dim": 128, "moe_intermediate_size": 128}
    start = sensitive_model(tmp_path / "start", "qwen3-moe", **shape if platform.is_gpu else {})
    own = [f"model.path={start}", f"data.val_files={digits}", f"trainer.validation_data_dir={tmp_path}/val"]
    own += ["actor.optim.lr=1e-2", "trainer.total_training_steps=2", "rollout.enable_rollout_routing_replay=true"]
    run(*platform.train(digits, tmp_path, *own), ranks=1)
    assert_followed_the_weights(platform, tmp_path, 2)
    for row in read_jsonl(tmp_path / "metrics.jsonl")[1:]:
        assert row["moe/replayed"] == 1 and row["moe/router_disagreement"] < (0.2 if platform.is_gpu else 0.01)


@pytest.mark.sglang
def test_olmo3_keeps_its_rotary_settings_as_transformers_saves_them(digits, tmp_path):
    if metadata.version("sglang") == "0.5.17":
        pytest.skip("it is refused there")
    yarn = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
    start = make_model(tmp_path / "start", "olmo3", rope_scaling=yarn)
    run("train", *small_run(start, digits, tmp_path / "run"), *SGLANG_ON_CPU, "trainer.total_training_steps=1", ranks=1)
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["rollout/logprob_gap"] < 1e-4


@pytest.mark.sglang
def test_dynamic_rotary_scaling_leaves_short_sequences_alone(digits, tmp_path):
    start = make_model(tmp_path / "start", rope_scaling={"type": "dynamic", "factor": 4.0})
    run("train", *small_run(start, digits, tmp_path / "run"), *SGLANG_ON_CPU, "trainer.total_training_steps=1", ranks=1)
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["rollout/logprob_gap"] < 1e-4


@pytest.mark.sglang
def test_biases_that_sglang_would_leave_out_are_refused(tmp_path):
    with pytest.raises(UsageError, match="biases of the MLPs"):
        check_model("sglang", ModelSource(ModelConfig(make_model(tmp_path, mlp_bias=True))), is_trained=False)


@pytest.mark.parametrize(("name", "has_tower"), [("qwen3.5", True), ("qwen3.5", False), ("qwen3-next", False)])
def test_a_hybrid_trains_and_syncs(platform, digits, tmp_path, name, has_tower):
    """One has a vision tower, and its export samples; the others have partial rollouts."""
    if name == "qwen3-next" and not platform.is_gpu:
        pytest.skip("it needs Triton's interpreter, in which make test-families runs it")
    shape = {"tie_word_embeddings": False, "initializer_range": 0.04, "rope_parameters": {"rope_type": "default"}}
    shape |= GPU_HYBRID_SHAPE | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    if name == "qwen3-next":  # of fewer experts, rounding would choose others where the router all but ties
        shape |= {"num_experts": 4, "num_experts_per_tok": 4}
    start = (make_model_with_tower if has_tower else make_model)(tmp_path / "start", name, **shape)
    engine = [*platform.settings, "rollout.engine_kwargs.enable_multimodal=false"]  # the tokenizer has no image marks
    env = {} if platform.is_gpu else HYBRID_KERNELS
    own = [f"model.path={start}", f"data.val_files={digits}", f"trainer.validation_data_dir={tmp_path}/val"]
    own += ["actor.optim.lr=1e-3", "trainer.total_training_steps=3", "reward.num_workers=1"]
    own += [] if has_tower else ["rollout.max_staleness=1", "rollout.max_logprob_gap=1"]
    run(*platform.train(digits, tmp_path, *engine, *own), ranks=1, env=env)
    assert_followed_the_weights(platform, tmp_path, 3)
    if has_tower:
        output = tmp_path / "out.jsonl"
        files = [f"model.path={tmp_path}/model", f"data.path={digits}", f"data.output_path={output}"]
        run(
            "generate",
            *files,
            "data.max_response_length=8",
            "data.output_fields=[token_ids,log_probs]",
            *engine,
            env=env,
        )
        assert_log_probs_are_of(platform, plain_model(tmp_path / "model"), output)


def assert_log_probs_are_of(platform, reference, output):
    for row in read_jsonl(output):
        prompt = [1, 3, 5 + int(row["question"]), 4]
        for ids, log_probs in zip(row["token_ids"], row["log_probs"], strict=True):
            expected = plain_log_probs(reference, prompt, ids)[range(len(ids)), ids].tolist()
            assert log_probs == pytest.approx(expected, abs=2 * platform.healthy_gap)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "rollout.tensor_model_parallel_size=2 actor.fsdp_config.param_offload=true"),
        (6, "rollout.ranks=2 actor.ulysses_sequence_parallel_size=2 actor.fsdp_config.fsdp_size=2"),
    ],
    ids=["tensor-parallel", "4+2"],
)
def test_a_layout_trains_and_syncs(platform, digits, tmp_path, ranks, layout):
    start = sensitive_model(tmp_path / "start", "qwen2", **GPU_SHAPE if platform.is_gpu else {})
    own = [f"model.path={start}", f"data.val_files={digits}", f"trainer.validation_data_dir={tmp_path}/val"]
    own += ["trainer.total_training_steps=3", "rollout.update_weights_bucket_megabytes=1", "reward.num_workers=1"]
    own += layout.split()
    own += ["rollout.max_staleness=1", "rollout.max_logprob_gap=1"] * (ranks == 6)
    run(*platform.train(digits, tmp_path, *own), ranks=ranks, env=TWO_SHARDS if ranks == 2 else {}, is_cold=False)
    assert_followed_the_weights(platform, tmp_path, 3)


@pytest.mark.parametrize("shards", [1, 2])
def test_a_killed_scheduler_ends_the_job(platform, digits, tmp_path, shards):
    """That of the last shard, which SGLang's own watchdog does not see unless it is the only one."""
    if platform.is_gpu and shards > 1:
        pytest.skip("the shards notice each other's death through gloo, as on a CPU")
    own = ["trainer.total_training_steps=1000", f"rollout.tensor_model_parallel_size={shards}"]
    job = Job(
        *platform.train(digits, tmp_path, *own), ranks=shards, env=TWO_SHARDS if shards > 1 else {}, is_cold=False
    )
    job.wait_until(lambda: 2 in steps_logged(tmp_path))
    processes = job.rank(shards - 1).children(recursive=True) + job.processes()
    next(process for process in processes if "sglang::scheduler" in " ".join(process.cmdline())).kill()
    killed = time.monotonic()
    job.wait(None, seconds=30)
    print(f"the job ended {time.monotonic() - killed:.1f} s after the kill")
    assert job.stderr.count("its SGLang engine died") == 1
    assert "rank 0 failed in phase" in job.stderr
    platform.assert_all_is_released(job, processes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "setting", "message"),
    [
        (("skip_sync", 3), "rollout.free_cache_engine=true", "not synced after it started or slept"),
        (("skip_sync", 3), "rollout.free_cache_engine=false", "weights of step 1, not step 2"),
        (
            ("alter_sync", 3, "model.layers.1.self_attn.v_proj.bias", None),
            "trainer.seed=1",
            "did not reach 1 tensors",
        ),
    ],
    ids=["skipped-asleep", "skipped-awake", "left-out"],
)
def test_a_faulty_sync_stops_the_run(digits, tmp_path, fault, setting, message):
    platform = Platform(True, tmp_path / "start")
    command = platform.train(
        digits, tmp_path, setting, "trainer.total_training_steps=5", "actor.use_torch_compile=false"
    )
    assert message in run(*command, fault=fault, code=1).stderr
    assert 3 not in steps_logged(tmp_path)


def test_eval_samples_from_the_weights_on_disk_on_two_shards(platform, digits, tmp_path):
    output = tmp_path / "out.jsonl"
    settings = [f"model.path={platform.model}", f"data.path={digits}", f"data.output_path={output}"]
    sampling = ["rollout.n=3", "data.max_response_length=8", "data.output_fields=[token_ids,log_probs]"]
    own = ["model.override_config.rms_norm_eps=0.5", "rollout.tensor_model_parallel_size=2"]
    job = run("eval", *settings, *sampling, *own, *platform.settings, ranks=2, env=TWO_SHARDS, is_cold=False)
    assert json.loads(job.stdout)["rows/default"] == 12
    reference = plain_model(platform.model)
    for module in reference.modules():
        module.variance_epsilon = 0.5
    assert_log_probs_are_of(platform, reference, output)
