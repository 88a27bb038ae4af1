import itertools

import pytest

from spmd_rl.reward.grader import compute_score
from tests.support.jobs import read_jsonl, shared_data


def score(response, truth):
    return compute_score("any", response, truth, {})["score"]


@pytest.mark.parametrize(
    ("response", "truth"),
    [
        ("#### 1,250", 1250),
        ("#### $1250.00", "1250"),
        ("\\boxed{1250}", 1250.0),
        ("\\boxed{1{,}250}", "It is 1000 + 250.\n#### 1,250"),
        ("**Answer:** 1250 dollars", "1250"),
        ("So she pays 1250.", "1250"),
        ("#### 1250\nThat took 3 steps, and I hope it helps.", "1250"),
        ("The answer is \\boxed{1250}. Check: 1250 / 5 = 250.", "1250"),
        ("\\boxed{1250}\nLet us verify the answer: 5 * 250 = 1250 and 250 > 0", "1250"),
        ("<think>#### 3</think> It is 1250", "1250"),
        ("#### 1. First step:\nAdd 2.\n\\boxed{1250}", "1250"),
        ("#### 25", "025"),
        ("Answer: Apollo 11", "Apollo 11"),
        ("Answer: 4 times 5 = 20", "20"),
        ("Answer: 18 dollars for 3 days (6 * 3 = 18)", "18"),
        ("The answer is $2.5 million.", "2500000"),
        ("Answer: 2 pi", "2\\pi"),
        ("B", "B"),
        ("The answer is 12 apples because 20 - 12 = 8.", "12"),
        ("#### 120 minutes = 2 hours", "120"),
        ("The answer is 18 dollars, 2 more than yesterday.", "18"),
        ("The answer is 90 minutes, or about 1.5 hours.", "90"),
        ("Yes.", "yes"),
        ("#### 1250", "1\u00a0250"),
        ("#### 1250", "1.25E+03"),
        ("#### 12", "\uff11\uff12"),
        ("#### 3.5", "3.50"),
        ("\\boxed{0.5}", "\\frac{1}{2}"),
        ("\\boxed{(x+1)^2}", "x^2 + 2x + 1"),
        ("Answer: paris", "Paris"),
        ("#### 2", ["1", "2"]),
    ],
)
def test_right(response, truth):
    assert score(response, truth) == 1


@pytest.mark.parametrize(
    ("response", "truth"),
    [
        ("#### 12500", "1250"),
        ("#### -1250", "1250"),
        ("#### 1250.01", "1250"),
        ("1250 is tempting, but\n#### 7", "1250"),
        ("#### 1249, 1250, 1251", "1250"),
        ("#### 1250 or 1251", "1250"),
        ("#### 1249 or 1250", "1250"),
        ("\\boxed{1249} \\boxed{1250}", "1250"),
        ("#### 1249\n#### 1250", "1250"),
        ("Answer: 17 apples, 18 apples, 19 apples", "17"),
        ("The answer is 18 or maybe it is 19", "18"),
        ("Answer: 2 million", "2"),
        ("Answer: 2 pi", "2"),
        ("Answer: on", "no"),
        ("\\boxed{nan}", float("nan")),
        ("1248 1249 1250", "1250"),
        ("Answer: listen", "silent"),
        ("I do not know.", "1250"),
        ("", ""),
        ("\\boxed{}", ""),
        ("Answer: None", None),
    ],
)
def test_wrong(response, truth):
    assert score(response, truth) == 0


@pytest.mark.parametrize("wrapper", ["#### {}", "\\boxed{{{}}}", "Answer: ${}$", "\\boxed{{\\text{{{}}}}}"])
def test_an_answer_is_never_executed(tmp_path, wrapper):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    assert score(wrapper.format(code), "x + 1") == 0
    assert not (tmp_path / "ran").exists()


def test_agrees_with_every_gsm8k_label():
    rows = read_jsonl(shared_data("gsm8k_model_solutions.jsonl"))
    cases = [(entry, row["ground_truth"]) for row in rows for entry in row.values() if isinstance(entry, dict)]
    assert len(cases) == 5276
    assert [entry for entry, truth in cases if score(entry["solution"], truth) != entry["is_correct"]] == []


def test_accepts_the_math500_solutions_and_not_their_neighbours():
    rows = read_jsonl(shared_data("math500.jsonl"))
    assert len(rows) == 500
    assert [row["answer"] for row in rows if not score(row["solution"], row["answer"])] == []
    others = [(a["solution"], b["answer"]) for a, b in itertools.pairwise(rows) if a["answer"] != b["answer"]]
    assert [truth for solution, truth in others if score(solution, truth)] == ["x=5"]  # its neighbour's is 5
