"""Our reading of verl's keys and rewards, against verl's own files."""

import importlib.util
import itertools
import json
import re
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
from omegaconf import OmegaConf

from spmd_rl.compat.verl.keys import native_name
from spmd_rl.config.arguments import read_settings
from spmd_rl.config.load import load_config, load_translated
from spmd_rl.config.schema import leaves
from spmd_rl.reward.grader import score_as_verl
from tests.support.jobs import read_jsonl, shared_data

pytestmark = pytest.mark.verl
LINE = ["actor_rollout_ref.model.path=m", "critic.model.path=m", "data.train_files=t", "data.val_files=v"]
LINE += ["actor_rollout_ref.rollout.multi_turn={enable: true, tool_config_path: t.yaml}"]
# verl's defaults that change no result, and that we do not take over.
OUR_OWN = {
    *("actor.ppo_max_token_len_per_gpu", "reward.num_workers", "trainer.default_local_dir", "trainer.seed"),
    *("rollout.dtype", "rollout.gpu_memory_utilization", "rollout.max_num_batched_tokens", "rollout.max_num_seqs"),
    *("rollout.update_weights_bucket_megabytes", "rollout.tensor_model_parallel_size"),
}


@pytest.fixture(scope="module")
def folder():
    return Path(importlib.util.find_spec("verl").origin).parent / "trainer/config"


def values(*arguments):
    return {name: value for name, _, value in leaves(load_config([*map(str, arguments), *LINE]))}


def test_every_key_is_classified_and_every_default_is_ours(folder):
    spelled_out, left_out = values(folder / "_generated_ppo_trainer.yaml"), values()
    assert {name for name in left_out if left_out[name] != spelled_out[name]} == OUR_OWN


def test_defaults_lists_compose_as_hydra_composed_them(folder):
    composed, generated = (
        {name: value for name, value, _ in read_settings([f"--config-path={folder}", f"--config-name={config}"])}
        for config in ("ppo_trainer", "_generated_ppo_trainer")
    )
    assert len(generated) > 700 and composed.keys() - {"model_engine"} == generated.keys()
    assert values(f"--config-path={folder}", "--config-name=ppo_trainer") == values(
        folder / "_generated_ppo_trainer.yaml"
    )


def test_a_whole_config_gives_a_short_notice(folder):
    notice = load_translated([str(folder / "_generated_ppo_trainer.yaml"), *LINE, "trainer.nnodes=2"], "train")[
        1
    ].notice()
    assert re.search(r"trainer.nnodes, \d{3} keys from files", notice) and len(notice) < 1000


def test_mapped_keys_have_verls_values(folder):
    theirs, ours = OmegaConf.load(folder / "_generated_ppo_trainer.yaml"), values()
    names = [name for name, *_ in read_settings([str(folder / "_generated_ppo_trainer.yaml")])]
    numbers = {
        name: value
        for name in names
        if native_name(name) in ours.keys() - OUR_OWN
        and isinstance(value := OmegaConf.select(theirs, name), int | float)
    }
    differing = {name.rpartition(".")[2] for name, value in numbers.items() if ours[native_name(name)] != value}
    assert len(numbers) > 50 and differing == {"lr_warmup_steps", "max_num_gen_batches", "enable"}  # -1, 0 and LINE


def test_every_key_of_the_sft_trainer_is_classified_and_every_default_is_ours(folder):
    line = ["model.path=m", "data.train_files=t", "engine=fsdp"]
    spelled_out, left_out = (
        {name: value for name, _, value in leaves(load_config([*files, *line], "sft"))}
        for files in ([str(folder / "sft_trainer_engine.yaml")], [])
    )
    assert {name for name in left_out if left_out[name] != spelled_out[name]} == {
        *("actor.ppo_max_token_len_per_gpu", "trainer.default_local_dir")
    }


def test_distillation_has_verls_defaults(folder):
    line = ["distillation.enabled=true", "distillation.teacher_models.teacher_model.model_path=t"]
    for more in ([], ["distillation.distillation_loss={use_policy_gradient:true,use_task_rewards:false}"]):
        spelled_out, left_out = values(folder / "_generated_ppo_trainer.yaml", *line, *more), values(*line, *more)
        assert {name for name in left_out if left_out[name] != spelled_out[name]} == OUR_OWN


def test_the_form_that_geometry3k_rewards(monkeypatch):
    monkeypatch.setitem(sys.modules, "mathruler.grader", Mock())  # compares answers, and is not installed
    from verl.utils.reward_score.geo3k import format_reward

    for parts in itertools.product(("", " ", "<think>", "</think>", "\\boxed{", "7}\n"), repeat=4):
        response = "".join(parts)
        assert score_as_verl("hiyouga/geometry3k", response, "8", {})["score"] == 0.1 * format_reward(response)


@pytest.mark.parametrize(
    ("source", "ending"),
    [
        *(("openai/gsm8k", ending) for ending in ("#### {}", "#### {}.", "####{}", "#### ${}", "A: {}")),
        *(("math_dapo", ending) for ending in ("Answer: {}", "answer : ${}$", "\\boxed{{{}}}", "It is {}")),
        *(("lighteval/MATH", ending) for ending in ("\\boxed{{{}}}", "Answer: {}")),
    ],
)
def test_rewards(source, ending):
    from verl.utils.reward_score import default_compute_score

    for number, row in enumerate(read_jsonl(shared_data("gsm8k_test.jsonl"))[:300]):
        steps, _, truth = row["answer"].replace(",", "").partition("#### ")
        response = steps + ending.format(int(truth) + number % 2)
        theirs = default_compute_score(source, response, truth)
        expected = theirs["score"] if isinstance(theirs, dict) else theirs
        assert score_as_verl(source, response, truth, {})["score"] == expected, json.dumps(response)
