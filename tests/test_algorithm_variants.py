"""verl's other estimators and losses, rollout correction and renormalising: a plain loop's gradient on any ranks."""

import random

import pytest

from spmd_rl.algorithms.estimator import AdvantageEstimator
from spmd_rl.config.load import load_config
from spmd_rl.config.schema import AlgorithmConfig, OverlongConfig
from spmd_rl.errors import RunError, UsageError
from spmd_rl.types import Score
from tests.support.gradients import Rig, make_agent_groups, make_groups, relative_error, rig_config
from tests.support.jobs import REWARDS, on_ranks, read_jsonl, small_run
from tests.support.models import make_model
from tests.support.plain_algorithms import move, plain_gradients

SHORT = {"E=": "algorithm.adv_estimator=", "L=": "actor.policy_loss.loss_mode=", "P.": "actor.policy_loss."}
SHORT |= {"C.": "algorithm.rollout_correction.", "D.": "distillation.", "CLIP=": "actor.clip_ratio="}
SHORT |= {"TEACHER": "distillation.teacher_path={teacher}", "MEANS": "actor.loss_agg_mode=seq-mean-token-mean"}
REJECTS = "C.rollout_rs=token_k1 C.rollout_rs_threshold=3"
# Each with a metric that shows that its special case occurs.
VARIANTS = {
    "gdpo, dppo_tv, bypass": (
        "E=gdpo algorithm.gdpo_reward_keys=[a,b] algorithm.gdpo_reward_weights=[1,3] L=dppo_tv CLIP=0.01 "
        "C.bypass_mode=true",
        "actor/pg_clipfrac",
    ),
    "gpg, weighted bypass": (
        "E=gpg L=gpg C.bypass_mode=true C.rollout_is=sequence C.rollout_is_batch_normalize=true "
        "C.rollout_rs=seq_mean_k2 C.rollout_rs_threshold=1.5 actor.entropy_coeff=0.1",
        "rollout/rejected",
    ),
    "pass@k, geo_mean, rejection": (f"E=grpo_passk L=geo_mean CLIP=0.02 {REJECTS}", "actor/pg_clipfrac"),
    "token baseline, dppo_kl": (
        "E=tir_optimal_token_baseline L=dppo_kl CLIP=0.00002 algorithm.use_kl_in_reward=true C.rollout_is=token "
        "C.rollout_is_lower=0.2 C.rollout_is_batch_normalize=true",
        "actor/pg_clipfrac",
    ),
    "clip_cov, a teacher's loss too": (
        f"L=clip_cov P.clip_cov_ratio=0.05 P.clip_cov_lb=0.1 {REJECTS} MEANS TEACHER D.distillation_loss_coef=0.5 "
        "D.loss_mode=k3 D.use_policy_gradient=false",
        "actor/pg_clipfrac",
    ),
    "kl_cov, renormalised": (
        "L=kl_cov P.kl_cov_ratio=0.2 P.ppo_kl_coef=2 rollout.top_p=0.9 rollout.renormalize=true actor.use_kl_loss=true "
        "actor.kl_loss_coef=0.3 actor.entropy_coeff=0.1",
        "actor/pg_clipfrac",
    ),
    "a teacher's advantage too": (
        "TEACHER D.distillation_loss_coef=0.5 D.loss_mode=k1 D.loss_max_clamp=1 CLIP=0.02",
        "actor/pg_clipfrac",
    ),
}


def spelled_out(line):
    for short, long in SHORT.items():
        line = line.replace(short, long)
    return line


def settings(name, folders):
    line = spelled_out(VARIANTS[name][0]).format(teacher=folders[1])
    return [*line.split(), "data.train_batch_size=4", "actor.ppo_mini_batch_size=2"]


def groups():
    rng = random.Random(0)
    made = make_agent_groups()
    for number, each in enumerate(trajectory for group in made for trajectory in group.trajectories):
        each.score = Score(each.score.value * bool(number % 3), metrics={"a": rng.random(), "b": rng.random()})
        for sequence in each.sequences:
            sequence.kept_tokens = [rng.choice([0, 1, 2, 5, 30]) for _ in sequence.token_ids]
    return made


def measure(ranks, folders, budget):
    results = {}
    for name in VARIANTS:
        rig = Rig(ranks, folders[0], settings(name, folders))
        results[name] = rig.gradients(groups(), budget, move=move)["actor"], rig.metrics
    return results


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return [make_model(tmp_path_factory.mktemp("model"), seed=seed) for seed in range(2)]


@pytest.fixture(scope="module")
def expected(folders):
    return {name: plain_gradients(rig_config(folders[0], settings(name, folders)), groups()) for name in VARIANTS}


@pytest.fixture(scope="module", params=[(1, 4096), (3, 70)], ids="{0[0]} ranks, budget {0[1]}".format)
def measured(request, folders):
    """The small budget splits groups and trajectories between ranks."""
    count, budget = request.param
    return on_ranks(count, measure, folders, budget)[0]


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_gives_the_gradients_of_a_plain_loop(measured, expected, name):
    gradients, metrics = measured[name]
    assert max(relative_error(*pair) for pair in zip(gradients, expected[name]["actor"], strict=True)) < 1e-4
    assert 0 < metrics[VARIANTS[name][1]] < 1


def test_renormalised_ratios_are_1_on_policy(model, digits, tmp_path, here):
    """In bypass mode the ratio is against the engine's own numbers."""
    line = [*small_run(model, digits, tmp_path), "rollout.top_p=0.6", "rollout.top_k=6", "rollout.temperature=0.7"]
    line += ["rollout.renormalize=true", "algorithm.rollout_correction.bypass_mode=true"]
    here("train", *line, "trainer.total_training_steps=2", f"trainer.rollout_data_dir={tmp_path}/all")
    for row in read_jsonl(tmp_path / "metrics.jsonl"):
        assert row["rollout/logprob_gap"] < 1e-5 and abs(row["actor/ppo_kl"]) < 1e-5 and row["actor/grad_norm"] > 0
    counts = {count for row in read_jsonl(tmp_path / "all/2.jsonl") for count in row["kept_tokens"]}
    assert len(counts) > 1 and counts <= {1, 2, 3, 4, 5, 6}


def test_gdpo_passes_over_a_reward_that_does_not_apply_and_names_one_that_is_unknown():
    config = AlgorithmConfig("gdpo", norm_adv_by_std_in_grpo=False, gdpo_reward_keys=["a", "b"])
    [group] = make_groups(((2, (1, 1, 1)),))
    for each, parts in zip(group.trajectories, ({"a": 1, "b": 4}, {"a": 1}, {"a": 4, "b": 0}), strict=True):
        each.score = Score(0, metrics=parts)
    AdvantageEstimator(config, OverlongConfig(), int, ["a", "b"]).per_trajectory([group])
    assert [each.advantage for each in group.trajectories] == [1, -1, 0]
    with pytest.raises(RunError, match="no reward or entry 'b', only score, a"):
        AdvantageEstimator(config, OverlongConfig(), int, ["a"]).per_trajectory([group])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("E=gdpo", "needs algorithm.gdpo_reward_keys"),
        ("E=gdpo algorithm.gdpo_reward_keys=[a] algorithm.gdpo_reward_weights=[1,2]", "a weight for each"),
        ("E=grpo_passk rollout.n=1", "best two"),
        (f"E=optimal_token_baseline rollout.custom_episode.path={REWARDS}", "use tir_"),
        ("L=gpg CLIP=0.3", "the gpg loss has no clip"),
        ("C.rollout_rs=token", "must name some of token_k1"),
        ("C.rollout_rs=token_k1", "needs one threshold"),
        ("C.rollout_rs=token_k2 C.rollout_rs_threshold=0.5_2", "token_k2 takes one number above 0"),
        ("C.rollout_rs=token_k1 C.rollout_rs_threshold=0.5", "a ratio of at least 1"),
        ("C.bypass_mode=true C.rollout_is=token", "only the gpg loss is weighted"),
        ("C.rollout_is_batch_normalize=true", "it needs rollout_is"),
        ("D.distillation_loss_coef=1", "needs distillation.teacher_path"),
        ("E=distillation TEACHER D.use_policy_gradient=false", "does not depend on the teacher"),
        ("rollout.renormalize=true", "cuts any token"),
        ("rollout.renormalize=true rollout.top_k=5000", "from 2 to 2048"),
    ],
)
def test_what_makes_no_sense_is_refused(line, message):
    with pytest.raises(UsageError, match=message):
        load_config(["model.path=m", "data.train_files=d", *spelled_out(line).split()])
