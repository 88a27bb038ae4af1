"""However the ranks divide the work, the gradient and the steps are those of one rank."""

import asyncio

import pytest
import torch

from spmd_rl.engine.updater import Updater
from spmd_rl.errors import UsageError
from spmd_rl.parallel import relay
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks
from tests.support.gradients import Rig, make_groups, plain_gradient, plain_terms, relative_error, rig_config
from tests.support.jobs import job_on, largest_difference, on_ranks, read_jsonl, read_samples, small_run, write_jsonl
from tests.support.models import TEMPLATE, make_model, plain_log_probs, plain_model
from tests.support.plain_algorithms import move, plain_gradients
from tests.test_gradients import algorithm_settings

SEQUENCE, SHARDS, SAMPLERS = "actor.ulysses_sequence_parallel_size=", "actor.fsdp_config.fsdp_size=", "rollout.ranks="
ENGINE = "rollout.tensor_model_parallel_size="
OFFLOAD = "actor.fsdp_config.param_offload=true actor.fsdp_config.optimizer_offload=true"
# On 4 ranks. The models have 4 heads and 2 KV heads; "six heads" has 6 and 2.
GRADIENTS = [
    ("llama", f"{SEQUENCE}2"),
    ("llama", f"{SEQUENCE}4 model.enable_gradient_checkpointing=true"),
    ("llama", f"{SHARDS}2"),
    ("llama", f"{SHARDS}1"),
    ("llama", f"{SHARDS}2 {OFFLOAD} actor.fsdp_config.keep_gathered=true"),
    ("llama", f"{SAMPLERS}1"),
    ("llama", f"{SAMPLERS}3 {OFFLOAD}"),
    ("llama", f"{SAMPLERS}2 {SEQUENCE}2 {SHARDS}1"),
    ("six heads", f"{SAMPLERS}1 {SEQUENCE}3"),
    ("qwen2", f"{SEQUENCE}4 {SHARDS}2 {OFFLOAD}"),
    ("qwen3.5", f"{SHARDS}2 {OFFLOAD}"),
    *((name, f"{SEQUENCE}2 {SHARDS}2") for name in ("qwen2-window", "gemma2", "gpt2", "gpt-oss", "qwen3-moe")),
]
EVERYTHING = f"{SEQUENCE}2 {SHARDS}2 {OFFLOAD}"
CRITIC = "critic.fsdp_config.param_offload=true critic.fsdp_config.optimizer_offload=true"
REFERENCE = "ref.fsdp_config.param_offload=true"
ALGORITHMS = {"dr-grpo, gspo": "", "grpo, KL in the reward": REFERENCE, "ppo": f"{CRITIC} {REFERENCE}", "lora": ""}
ALGORITHMS["distillation"] = REFERENCE


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, names = tmp_path_factory.mktemp("models"), {name for name, _ in GRADIENTS} - {"six heads"}
    six = make_model(root / "six", hidden_size=48, num_attention_heads=6)
    return {name: make_model(root / name, name) for name in names} | {"six heads": six}


def measure_gradients(ranks, folders):
    results = {}
    for name, layout in GRADIENTS:
        rig = Rig(ranks, folders[name], layout.split())
        results[name, layout] = [(rig.gradient(make_groups(), budget), rig.metrics) for budget in (104, 4096)]
    for name, more in ALGORITHMS.items():
        rig = Rig(ranks, folders["llama"], [*algorithm_settings(name, folders), *f"{EVERYTHING} {more}".split()])
        results[name] = rig.gradients(make_groups(), 52, move=move)
        models = filter(None, [*rig.updater.models, rig.updater.reference])
        held = (parameter.to_local() for model in models for parameter in model.model.parameters())
        with torch.no_grad():
            results[name, "bytes"] = sum(shard.untyped_storage().nbytes() for shard in held)
    results["local rows"] = [
        len(next(iter(Rig(ranks, folders["llama"], [f"{SHARDS}{size}"]).policy.parameters.values())).to_local())
        for size in (-1, 2, 1)
    ]
    with pytest.raises(UsageError, match="cannot be split, since it has linear_attention layers"):
        Rig(ranks, folders["qwen3.5"], [f"{SEQUENCE}2"])
    return results


PPO = "algorithm.adv_estimator=gae actor.use_kl_loss=true critic.optim.lr=1e-3 actor.ppo_mini_batch_size=2"
# Each goes on from the checkpoint of the one before.
RELAY_RACE = [f"{SAMPLERS}1", f"{EVERYTHING} {CRITIC} {REFERENCE}", f"{SAMPLERS}3", f"{SAMPLERS}2 {SEQUENCE}2", ""]
OVERLAP_STEPS = 6


def job(model, digits, folder, steps, more=""):
    own = [f"trainer.total_training_steps={steps}", f"trainer.rollout_data_dir={folder}/all", "reward.num_workers=1"]
    return [*small_run(model, digits, folder), *own, f"data.val_files={digits}", *more.split()]


def sft_job(root, name, more=""):
    sizes = ["data.train_batch_size=4", "trainer.total_training_steps=2", "actor.optim.lr=1e-3", *more.split()]
    inputs = [f"model.path={root}/chat", f"data.train_files={root}/talk.jsonl"]
    return [*inputs, f"trainer.default_local_dir={root}/sft-{name}", *sizes]


def run_jobs(ranks, model, digits, root):
    sent, isend = [], relay.dist.isend
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(relay.dist, "isend", lambda part, to, **k: sent.append((to, len(part))) or isend(part, to, **k))
        job_on(ranks, "train", job(model, digits, root / "race", 1, f"{PPO} {RELAY_RACE[0]}"))
    for steps, layout in enumerate(RELAY_RACE[1:], 2):
        job_on(ranks, "train", job(model, digits, root / "race", steps, f"{PPO} {layout}"))
    job_on(ranks, "sft", sft_job(root, "split", EVERYTHING))
    for staleness, more in ((1, ""), (2, "algorithm.filter_groups.enable=true")):
        overlap(ranks, model, digits, root / f"overlap-{staleness}", f"rollout.max_staleness={staleness} {more}")
    return sent


def overlap(ranks, model, digits, folder, more):
    """The first update waits for an episode of the second batch. The second half runs again on another layout."""
    update = Updater.update

    async def episode(episode):
        await asyncio.sleep(0.5 * (episode.draw >= 4))
        await episode.generate(6)
        ranks.store.set(f"{folder}/{episode.draw // 4}", "")

    def late_update(updater, mini_batches, step):
        if step == 1:
            ranks.store.wait([f"{folder}/1"])
        return update(updater, mini_batches, step)

    more += " rollout.ignore_eos=true trainer.snapshot_freq=1 trainer.save_freq=3 data.val_files=null"
    arguments = job(model, digits, folder, OVERLAP_STEPS, more)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Updater, "update", late_update)
        job_on(ranks, "train", [*arguments, f"{SAMPLERS}2"], episode=episode)
    halfway = f"trainer.resume_from_path={folder}/checkpoints/step_3"
    job_on(ranks, "train", [*arguments, f"{SAMPLERS}1", halfway], episode=episode)


def share_process_groups():
    """Each gloo group has a thread that wakes all the time, and so many layouts would leave each rank a hundred."""
    split = Ranks.split
    made = {}

    def split_once(ranks, rows):
        if str(rows) not in made:
            made[str(rows)] = split(ranks, rows)
        return made[str(rows)]

    Ranks.split = split_once


def everything(ranks, folders, digits, root):
    share_process_groups()
    return measure_gradients(ranks, folders), run_jobs(ranks, folders["llama"], digits, root)


@pytest.fixture(scope="module")
def launched(folders, digits, tmp_path_factory):
    """One launch, since starting ranks takes long."""
    root = tmp_path_factory.mktemp("runs")
    make_model(root / "chat", template=TEMPLATE.replace("<u>", "{{ '<u>' if m.role == 'user' else '<a>' }}"))
    write_jsonl(root / "talk.jsonl", [{"question": "1" * n, "answer": "23" * n} for n in range(1, 5)])
    gradients, sent = zip(*on_ranks(4, everything, folders, digits, root), strict=True)
    return gradients[0], sent, root


@pytest.mark.parametrize(("name", "layout"), GRADIENTS)
def test_gradient_equals_plain_transformers(launched, folders, name, layout):
    expected = plain_gradient(folders[name], make_groups())
    norm = float(torch.cat([grad.flatten() for grad in expected.values()]).norm())
    for actual, metrics in launched[0][name, layout]:
        assert relative_error(actual, expected) < 1e-4
        assert metrics["actor/grad_norm"] == pytest.approx(norm, rel=1e-4)


@pytest.mark.parametrize("name", ALGORITHMS)
def test_algorithms_with_every_layout_at_once(launched, folders, name):
    expected = plain_gradients(rig_config(folders["llama"], algorithm_settings(name, folders)), make_groups())
    assert launched[0][name].keys() == expected.keys() and launched[0][name, "bytes"] == 0
    for learner, steps in expected.items():
        assert max(relative_error(*pair) for pair in zip(launched[0][name][learner], steps, strict=True)) < 1e-4


def test_hybrid_sharding_cuts_a_tensor_only_so_often(launched):
    assert launched[0]["local rows"] == [16, 32, 64]


def test_a_run_that_changes_its_layout_at_each_step_takes_the_steps_of_one_rank(launched, folders, digits, here):
    alone, race = launched[2] / "alone", launched[2] / "race"
    here("train", *job(folders["llama"], digits, alone, len(RELAY_RACE), f"{PPO} trainer.test_freq=1"))
    for step in range(1, len(RELAY_RACE) + 1):
        assert read_samples(race / f"all/{step}.jsonl") == read_samples(alone / f"all/{step}.jsonl")
    assert largest_difference(race / "model", alone / "model") < 2e-5
    assert largest_difference(race / "model", folders["llama"]) > 1e-3
    for actual, expected in zip(*(read_jsonl(run / "metrics.jsonl")[1:] for run in (race, alone)), strict=True):
        names = [name for name in expected if name.startswith(("actor/", "critic/", "val"))]
        assert {n: actual[n] for n in names} == pytest.approx({n: expected[n] for n in names}, rel=1e-3, abs=1e-5)


def test_sft_with_every_layout_at_once(launched, here):
    here("sft", *sft_job(launched[2], "alone"))
    assert largest_difference(launched[2] / "sft-alone/model", launched[2] / "sft-split/model") < 2e-5


def test_each_trainer_sends_an_equal_part_of_the_weights(launched, folders):
    whole = sum(parameter.nbytes for parameter in plain_model(folders["llama"]).parameters())
    *trainers, sampler = launched[1]
    assert sampler == [] and all(sent == [(3, pytest.approx(whole / 3, abs=1))] * 2 for sent in trainers)


@pytest.mark.parametrize("staleness", [1, 2])
def test_sampling_overlaps_training_within_the_bound(launched, folders, staleness):
    folder = launched[2] / f"overlap-{staleness}"
    steps = [read_jsonl(folder / f"all/{step}.jsonl") for step in range(1, OVERLAP_STEPS + 1)]
    assert sorted(sample["uid"] for step in steps for sample in step) == sorted([*range(4 * OVERLAP_STEPS)] * 4)
    lags = [[version - min(sample["weight_versions"]) for sample in step] for version, step in enumerate(steps)]
    assert max(map(max, lags)) <= staleness and max(lags[1]) == 1
    weights = [folders["llama"], *(folder / f"snapshots/step_{step}" for step in range(1, OVERLAP_STEPS))]
    models = list(map(plain_model, weights))
    for sample in (sample for step in steps for sample in step):
        ids = sample["response_ids"]
        by_version = {v: plain_log_probs(models[v], sample["prompt_ids"], ids) for v in set(sample["weight_versions"])}
        expected = [by_version[v][place, ids[place]].item() for place, v in enumerate(sample["weight_versions"])]
        assert len(ids) == 6 and sample["log_probs"] == pytest.approx(expected, abs=1e-3)
    second = read_jsonl(folder / "metrics.jsonl")[1]
    assert second["rollout/importance_weight"] != 1 and second["rollout/stale_logprob_gap"] > 0


@pytest.mark.parametrize(("trainers", "samplers"), [(t, s) for t in range(1, 8) for s in range(1, 8)])
def test_every_sampler_is_fed_and_every_trainer_feeds(trainers, samplers):
    layout = ParallelDims(trainers + samplers, samplers)
    feeders = [list(layout.feeders(sampler)) for sampler in layout.rollout_ranks]
    assert {trainer for some in feeders for trainer in some} == set(range(trainers))
    assert 1 <= min(map(len, feeders)) >= max(map(len, feeders)) - 1
    assert (trainers, samplers) != (4, 2) or feeders == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("settings", "gpus", "message"),
    [
        (f"{SAMPLERS}4", 4, "leaves none of the 4 rank"),
        (f"{SAMPLERS}3 {ENGINE}2", 4, "size=2 must divide the number of ranks that sample, which is 3"),
        (f"{SAMPLERS}1 {SHARDS}2", 4, "fsdp_size=2 must divide the number of ranks that train, which is 3"),
        (f"{SEQUENCE}4", 6, "size=4 must divide the number of ranks that train, which is 6"),
        (f"{SEQUENCE}4", 4, "size=4 must divide the 6 attention heads"),
        (f"{ENGINE}4", 4, "size=4 must divide the 6 attention heads"),
        (f"{ENGINE}3", 3, "must divide the model's 2 KV heads"),
        (f"{ENGINE}2 rollout.name=hf", 2, "needs SGLang"),
        ("rollout.engine_kwargs.tp_size=2", 2, "set rollout.tensor_model_parallel_size"),
        (f"{SEQUENCE}2 actor.ppo_max_token_len_per_gpu=255", 2, r"longest allowed sequence \(512\) over 2 ranks"),
        (REFERENCE, 2, "there is no reference model"),
        (CRITIC, 2, "has a critic"),
    ],
)
def test_check_refuses_an_impossible_layout(here, folders, settings, gpus, message):
    with pytest.raises(UsageError, match=message):
        here("check", f"model.path={folders['six heads']}", *settings.split(), gpus=gpus, gpu_gib=80)


@pytest.mark.parametrize("setting", [f"{SAMPLERS}1", f"{SEQUENCE}2"])
def test_train_refuses_too_few_ranks_before_it_writes_and_check_does_not(here, model, digits, tmp_path, setting):
    arguments = [*small_run(model, digits, tmp_path / "run"), setting]
    with pytest.raises(UsageError, match=setting):
        here("train", *arguments)
    assert not (tmp_path / "run").exists() and "are in order" in here("check", *arguments).out


def test_stale_tokens_are_checked_too_with_more_room(ranks, model):
    groups = make_groups()
    for [sequence] in (trajectory.sequences for group in groups for trajectory in group.trajectories):
        sequence.weight_version = [0] * len(sequence)
    lone = groups[0].trajectories[0]  # its one token is fresh and exact, which must not decide
    lone.sequences[0].weight_version[-1] = 1
    lone.sequences[0].log_probs[-1] = plain_terms(plain_model(model), lone)[0].item()
    gap = Rig(ranks, model).update(groups, 4096)["rollout/stale_logprob_gap"]
    Rig(ranks, model, [f"rollout.max_logprob_gap={gap / 1.9}", "rollout.max_staleness=1"]).update(groups, 4096)
    with pytest.raises(RuntimeError, match=r"differ from the sampler's.*count with 1/2"):
        Rig(ranks, model, [f"rollout.max_logprob_gap={gap / 2.1}", "rollout.max_staleness=1"]).update(groups, 4096)
