"""The groups and pass rates that a run folder keeps."""

import re
from collections import defaultdict

import numpy as np
import pytest
from transformers import AutoTokenizer

from spmd_rl.run import kept
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.history import read_groups, read_pass_rates, read_warnings, sampled_steps
from spmd_rl.types import Sequence
from tests.support import diseases
from tests.support.jobs import ROOT, job_on, on_ranks, read_jsonl, read_samples, small_run


def settings(model, digits, folder):
    own = [f"reward.custom_reward_function={{path: {diseases.__file__}, name: judge}}", "reward.num_workers=1"]
    own += [f"trainer.rollout_data_dir={folder}/all", "trainer.total_training_steps=4", "trainer.save_freq=2"]
    return [*small_run(model, digits, folder), *own, "data.train_batch_size=6", "rollout.stop_token_ids=[5,6,7,8,9]"]


def train_and_go_back(ranks, arguments, folder):
    """Steps 3 and 4 are taken twice, as after a kill."""
    job_on(ranks, "train", arguments)
    job_on(ranks, "train", [*arguments, f"trainer.resume_from_path={folder}/checkpoints/step_2"])


def groups_of(path):
    groups = defaultdict(list)
    for sample in read_jsonl(path):
        groups[sample["uid"]].append(sample)
    return list(groups.values())


def scores(group):
    return [sample["score"] for sample in group if sample["score"] is not None]


def test_a_run_keeps_the_telling_groups_and_pass_rates_on_any_ranks(model, digits, here, tmp_path):
    alone, pair = RunFolder(tmp_path / "alone"), RunFolder(tmp_path / "pair")
    printed = here("train", *settings(model, digits, alone.path)).err
    on_ranks(2, train_and_go_back, settings(model, digits, pair.path), pair.path)
    assert sampled_steps(pair) == [1, 2, 3, 4]
    assert read_pass_rates(pair) == read_pass_rates(alone)
    assert read_warnings(pair) == read_warnings(alone) != []
    merits = {
        "widest spread": lambda group: round(np.std(scores(group) or [0]), 9),
        "longest": lambda group: max(len(sample["response_ids"]) for sample in group),
        "failed": lambda group: len(group) - len(scores(group)),
        "cut off": lambda group: sum(sample["finish_reason"] == "length" for sample in group),
    }
    visits = defaultdict(list)
    for step in sampled_steps(pair):
        assert read_samples(pair.samples / f"{step}.jsonl") == read_samples(alone.samples / f"{step}.jsonl")
        groups = groups_of(alone.path / f"all/{step}.jsonl")
        found = {reason: group[0]["uid"] for group in read_groups(alone, step) for reason in group[0]["kept"]}
        assert found == {reason: max(groups, key=merit)[0]["uid"] for reason, merit in merits.items()}
        for group in groups:
            own = scores(group)
            mean = pytest.approx(np.mean(own), abs=1e-4) if own else None
            visits["default", group[0]["row"]].append((step, own.count(1), len(own), mean))
            assert_advantages_and_details(group)
        cut = sum(map(merits["cut off"], groups)) / 24
        uniform = np.mean([len(set(scores(group))) < 2 for group in groups])
        assert re.search(rf"step {step}/4 .* entropy \d.* cut off {cut:.0%}  uniform {uniform:.0%} ", printed)
    assert read_pass_rates(alone) == visits and len(visits) == 12
    assert read_pass_rates(alone, only={("default", 3)}).keys() == {("default", 3)}


def assert_advantages_and_details(group):
    own = scores(group)
    for sample in group:
        details = sample["reward_details"]["custom"]
        if sample["score"] is None:
            assert sample["advantage"] is None and "the judge is away" in details["failure"]
            continue
        assert details == {"score": sample["score"], "verdict": f"<b>{sample['output']}</b> will do"}
        if len(own) > 1:
            expected = (sample["score"] - np.mean(own)) / (np.std(own, ddof=1) + 1e-6)
            assert sample["advantage"] == pytest.approx(expected, abs=1e-4)


def test_an_agents_branches_read_as_its_sequences_and_large_steps_are_thinned(
    model, digits, here, tmp_path, monkeypatch
):
    monkeypatch.setattr(kept, "_RUN_BYTES", 1)
    own = [f"rollout.custom_episode={{path: {diseases.__file__}, name: forks}}", "data.max_response_length=16"]
    here("train", *small_run(model, digits, tmp_path), *own, "rollout.n=2", "data.max_prompt_length=64")
    folder, tokenizer = RunFolder(tmp_path), AutoTokenizer.from_pretrained(model)
    assert sampled_steps(folder) == [1, 3] and len(read_pass_rates(folder)) == 12
    for sample in read_groups(folder, 1)[0]:
        texts = []
        for node in sample["branches"]:
            texts.append(("" if node["parent"] is None else texts[node["parent"]]) + node["text"])
        leaves = [text for n, text in enumerate(texts) if n not in {node["parent"] for node in sample["branches"]}]
        known = [[token for token in each["token_ids"] if token < len(tokenizer)] for each in sample["sequences"]]
        assert leaves == [tokenizer.decode(ids) for ids in known] and len(leaves) == 2


def test_a_tree_by_hand():
    def sequence(text):
        return Sequence(list(text.lower().encode()), [int(letter.isupper()) for letter in text])

    tree = kept.branches(list(map(sequence, ["abCDeF", "abcdgH", "xY", "abcd"])), lambda ids: bytes(ids).decode())
    assert [(node["parent"], node["text"].upper() if node["sampled"] else node["text"]) for node in tree] == [
        *[(None, "ab"), (0, "CD"), (1, "e"), (2, "F"), (1, "g"), (4, "H")],
        *[(None, "x"), (6, "Y")],
    ]


@pytest.mark.parametrize("size", [10_000, 100_000, 3_000_000, 20_000_000])
def test_a_long_run_keeps_to_its_bytes(size):
    steps = [step for step in range(1, 5001) if kept._is_due(step, 5000, size)]
    assert min(5000 * size, 200e6) <= len(steps) * size <= 400e6 + 2 * size and (steps[0], steps[-1]) == (1, 5000)


def test_a_folder_of_the_release_is_read():
    folder = RunFolder(ROOT / "tests/released/files/grpo")
    assert sampled_steps(folder) == [1, 2] and list(map(len, read_groups(folder, 2))) == [4, 4]
    assert (read_pass_rates(folder), read_warnings(folder), read_groups(folder, 3)) == ({}, [], [])
