"""Reward workers, and the figures made from scores."""

import asyncio
import itertools
import pickle
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from spmd_rl.config.schema import RewardConfig, RewardFunctionConfig
from spmd_rl.errors import UsageError
from spmd_rl.reward.scorer import Scorer
from spmd_rl.run.tally import Tally
from spmd_rl.runtime.environment import cores_per_rank
from spmd_rl.types import Score, Task, Trajectory
from tests.support.jobs import REWARDS

KEY = "reward.custom_reward_function"


def score_all(name, texts, truth="1", path=REWARDS, extra=None, **kwargs):
    async def work():
        scorer = Scorer(RewardConfig(timeout=1.5, num_workers=2), RewardFunctionConfig(path, name, kwargs), KEY)
        task = Task([{"role": "user", "content": "q"}], truth, data_source="source", extra_info=extra or {})
        await scorer.start()
        return await asyncio.gather(*(scorer.score(task, Trajectory(text=t, finish_reason="stop")) for t in texts))

    before = set(psutil.Process().children())
    try:
        return asyncio.run(work())
    finally:
        for worker in set(psutil.Process().children()) - before:
            worker.kill()


@pytest.mark.parametrize("name", ["misbehaves", "misbehaves_async"])
def test_each_failure_is_told_apart_and_harms_no_other_sample(name):
    expected = {"loop": "timeout", "raise": "error", "crash": "error", "fine": None}
    expected |= dict.fromkeys(["nan", "none", "text", "dict"], "invalid") | {"fine too": None}
    scores = dict(zip(expected, score_all(name, expected), strict=True))
    assert {text: score.failure for text, score in scores.items()} == expected
    assert [score.value for score in scores.values() if score.value is not None] == [0.5, 0.5]
    assert "ValueError: bad sample" in scores["raise"].detail and "exit status 7" in scores["crash"].detail


def test_async_calls_overlap_and_time_out():
    assert [score.value for score in score_all("waits_for_company", "abcdefghij")] == [1] * 10
    assert [score.failure for score in score_all("misbehaves_async", ["wait", "fine"])] == ["timeout", None]


def test_a_timeout_ends_what_the_function_started(tmp_path):
    assert score_all("misbehaves", ["spawn"], truth=str(tmp_path / "pid"))[0].failure == "timeout"
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("truth", ["025", "3.50", 27.0, {"tests": [1, "2"]}])
def test_arguments_arrive_unchanged(truth):
    [score] = score_all("echo", ["a"], truth, extra={"index": 4}, bonus=2)
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    extra_info = {"index": 4, "finish_reason": "stop", "messages": messages, "starts_in_thought": False}
    assert score.answer == repr(("source", truth, extra_info))
    assert (score.value, score.metrics) == (3, {"ok": 1})


def test_the_built_in_grader_is_bounded_in_time():
    scores = score_all("compute_score", ["\\boxed{\\frac{2}{4}}", "\\boxed{9^{9^{9^{9}}}}"], "\\frac12", path=None)
    assert scores[0].value in (1, None) and not scores[1].value
    assert scores[0].failure != "error" and scores[1].failure != "error"


@pytest.mark.parametrize(
    ("path", "name", "message"),
    [
        (REWARDS, "wrong_signature", "is called with the keywords data_source"),
        (REWARDS, "absent", "has no function 'absent'; it has: checksum"),
        ("absent.py", "compute_score", "no such file"),
    ],
)
def test_a_bad_function_is_refused_at_start(path, name, message):
    with pytest.raises(UsageError, match=message):
        score_all(name, [], path=path)


def test_workers_follow_the_affinity_mask_and_the_ranks_on_the_node(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(12)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert cores_per_rank() == len(Scorer(RewardConfig(), RewardFunctionConfig(), KEY)._workers) == 3


def reduce_together(halves):
    """As two ranks would, each on a thread."""
    sent = {}
    barrier = threading.Barrier(2, timeout=60)

    def gather(rank, value):
        sent[rank] = pickle.dumps(value)
        barrier.wait()
        values = [pickle.loads(sent[other]) for other in range(2)]
        barrier.wait()
        return values

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda rank: halves[rank].reduce(SimpleNamespace(gather=partial(gather, rank))), range(2)))


def test_figures_against_counting_by_hand():
    rows = [["a", "b", "b", None], ["a", "a", "b", "c"], ["a", "b", None, None]]  # "a" is right
    halves = Tally(), Tally()
    for number, answers in enumerate(rows):
        halves[number % 2].add("x", [Score(float(answer == "a"), answer) for answer in answers])
    halves[1].add("y", [Score(1.0, "a"), Score(failure="timeout")])
    reduce_together(halves)
    figures = {"x": {}, "y": {}}
    for source, name, summary in halves[0].figures():
        figures[source][name] = summary.value, summary.standard_error

    def with_error(values):
        return pytest.approx((statistics.mean(values), statistics.stdev(values) / 3**0.5))

    for k in (1, 2, 4):
        chances = [statistics.mean("a" in picks for picks in itertools.combinations(row, k)) for row in rows]
        assert figures["x"][f"pass@{k}"] == with_error(chances)
    assert figures["x"]["score"] == with_error([0.25, 0.5, 0.25])
    assert figures["x"]["maj@4"] == with_error([0, 1, 0.5])
    assert figures["x"]["no_answer"] == with_error([0.25, 0, 0.5])
    assert (figures["y"]["score"], figures["y"]["failed"]) == ((1, None), (0.5, None))
