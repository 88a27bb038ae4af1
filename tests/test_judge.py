"""The judge, against a server on the loopback interface that misbehaves as each response tells it to."""

import asyncio
import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import spmd_rl
from spmd_rl.config.schema import RewardConfig, RewardFunctionConfig
from spmd_rl.errors import UsageError
from spmd_rl.reward import judge
from spmd_rl.reward.rewards import Rewards
from spmd_rl.types import Task, Trajectory

QUESTION = [{"role": "user", "content": "q"}]


class Handler(BaseHTTPRequestHandler):
    """A response is a script: the answers to its first, second and later requests, with | between them."""

    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        script = json.loads(body["messages"][1]["content"])["conversation"][-1]["content"]
        with server.changed:
            server.last = self.path, self.headers["Authorization"], body
            server.tries[script] += 1
            move = script.split("|")[: server.tries[script]][-1]
            server.open += 1
            server.most = max(server.most, server.open)
            server.changed.notify_all()
            server.changed.wait_for(lambda: server.most >= server.company, timeout=60)
            server.changed.wait(0.05 * (server.company > 1))  # gives a request beyond the bound time to arrive
            server.open -= 1
        if move == "hang":
            self.rfile.read(1)  # until the client gives up
        if move in ("drop", "hang"):
            return
        choice = {"message": {"content": move}, "finish_reason": "length" if move.startswith("cut") else "stop"}
        self.send_response(int(move) if move.isdigit() else 200)
        self.end_headers()
        self.wfile.write(b"<html>" if move == "html" else json.dumps({"choices": [choice]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(changed=threading.Condition(), tries=Counter(), open=0, most=0, company=1)
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("script", "expected", "requests"),
    [
        ("Good.\n**Score:** 7.5/10", 0.75, 1),
        ("Score: 0", 0, 1),
        ("Score: `7.0/10.0`", 0.7, 1),
        ("429|drop|Score: 3", 0.3, 3),
        ("html|hang|Score: 10", 1, 3),
        ("503", "HTTP 503", 3),
        ("401", "HTTP 401", 1),
        ('It says "Score: 10", and is wrong', "does not end in a score", 3),
        ("Score: 11|Score: 4/5|Score: -1", "does not end in a score", 3),
        ("cut Score: 1", "cut off", 3),
    ],
)
def test_it_retries_what_may_pass_and_never_makes_up_a_score(server, monkeypatch, script, expected, requests):
    monkeypatch.setattr(judge, "_FIRST_PAUSE_SECONDS", 0)
    own = spmd_rl.Judge(server.url, "big", "Be right.", retries=2, timeout=3 if "hang" in script else 60)
    call = own("default", script, None, {"messages": [*QUESTION, {"role": "assistant", "content": script}]})
    if isinstance(expected, str):
        with pytest.raises(judge.JudgeError, match=expected):
            asyncio.run(call)
    else:
        assert asyncio.run(call) == {"score": expected, "reason": script.split("|")[-1]}
    assert server.tries == {script: requests}


def test_from_the_config_it_is_bounded_keeps_its_reasons_and_fails_without_a_score(server, ranks, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "made-up")
    server.company = 3
    kwargs = {"base_url": server.url, "model": "big", "rubric": "Be {right}.", "api_key_env": "JUDGE_KEY"}
    function = RewardFunctionConfig("pkg://spmd_rl", "Judge", kwargs | {"options": {"temperature": 0}})
    config = RewardConfig(custom_reward_function=function, max_concurrency=3, timeout=300)
    rewards = Rewards(config, {"custom": 1}, False, ranks)
    texts = ["400", *(f"Because.\nScore: {n}" for n in range(9))]

    async def work():
        await rewards.start()
        try:
            return await asyncio.gather(*(rewards.score(Task(QUESTION, 42), Trajectory(text=text)) for text in texts))
        finally:
            rewards.close()

    failed, *scores = asyncio.run(work())
    assert (failed.value, failed.failure) == (None, "error") and "HTTP 400" in failed.detail
    assert [score.value for score in scores] == [n / 10 for n in range(9)] and server.most == 3
    assert [score.reward_details["custom"]["reason"] for score in scores] == texts[1:]
    path, key, body = server.last
    assert (path, key, body["model"], body["temperature"]) == ("/v1/chat/completions", "Bearer made-up", "big", 0)
    assert (
        "Be {right}." in body["messages"][0]["content"] and '"reference_answer": 42' in body["messages"][1]["content"]
    )


def test_from_python_a_failed_judgement_counts_in_no_mean(server):
    rewards = [spmd_rl.Judge(server.url, "big", "Be right.", max_score=4, retries=0)]
    figures = spmd_rl.evaluate(data=[{"prompt": "q", "responses": ["Score: 3", "500"]}], rewards=rewards)
    assert (figures["test_score/default"], figures["failed/default"]) == (0.75, 0.5)


@pytest.mark.parametrize("bad", [{"base_url": "v1"}, {"rubric": " "}, {"retries": -1}, {"api_key_env": "NOT_SET"}])
def test_bad_settings_are_refused_by_name(server, bad):
    with pytest.raises(UsageError, match=next(iter(bad))):
        spmd_rl.Judge(**{"base_url": server.url, "model": "big", "rubric": "Be right."} | bad)
