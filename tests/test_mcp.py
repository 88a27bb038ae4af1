"""MCP servers as tools. The servers are real, and each leaves a daemon behind for us to end."""

import asyncio
import inspect
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest
from mcp import ClientSession

from spmd_rl.errors import UsageError
from spmd_rl.rollout.agent.mcp_config import read_servers
from tests.support.caller import Caller
from tests.support.engines import SGLANG_ON_CPU
from tests.support.jobs import ROOT, Job, read_jsonl, run, small_run
from tests.support.leftovers import nothing_left
from tests.support.models import make_model
from tests.test_multi_turn_jobs import TURNS

SERVER = str(ROOT / "tests/support/mcp_server.py")
SECRET = "hunter2-secret"


def local(folder, **more):
    return {"command": sys.executable, "args": [SERVER], "env": {"FOLDER": str(folder), "TOKEN": SECRET}} | more


def write_servers(folder, **servers):
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return str(folder / "mcp.json")


def events(folder, *kinds):
    """The ids of the processes that noted such an event."""
    lines = (folder / "events").read_text().splitlines() if (folder / "events").exists() else []
    return [int(pid) for kind, pid in map(str.split, lines) if kind in kinds]


def assert_all_ended(folder, seconds=0):
    pids = events(folder, "start", "daemon")
    alive = psutil.wait_procs([psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)], seconds)[1]
    assert pids and [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def caller(path, **settings):
    return Caller(mcp_config_path=path, **settings)


def test_an_editors_file(tmp_path):
    entry = local(tmp_path, cwd="${workspaceFolder}", disabledTools=["act"])
    (path := tmp_path / "mcp.json").write_text(json.dumps({"servers": {"one": entry}}))
    assert read_servers(str(path))["one"].cwd == str(Path.cwd()) and list(caller(str(path)).tools) == ["add"]
    for odd in ({"envFile": ".env"}, {"env": {"KEY": "${input:api-key}"}}):
        with pytest.raises(UsageError, match="are an editor's"):
            read_servers(write_servers(tmp_path, one=entry | odd))


def test_a_server_that_logs_to_its_standard_output_gets_one_warning(tmp_path, capfd):
    script = 'echo starting; echo ready; exec "$0" "$1"'
    entry = local(tmp_path, command="sh", args=["-c", script, sys.executable, SERVER])
    assert asyncio.run(caller(write_servers(tmp_path, one=entry))("add", {"a": 1, "b": 2})) == ["3"]
    printed = capfd.readouterr().err
    assert printed.count("lines that are not MCP") == 1 and "Traceback" not in printed


def test_no_listing_of_tools_queues_behind_the_calls(tmp_path, monkeypatch):
    call, listings, send = caller(write_servers(tmp_path, one=local(tmp_path))), [], ClientSession.send_request

    def noting(session, request, *others, **options):
        listings.append(type(request).__name__)
        return send(session, request, *others, **options)

    monkeypatch.setattr(ClientSession, "send_request", noting)
    assert asyncio.run(call("add", *({"a": n, "b": 0} for n in range(3)))) == ["0", "1", "2"]
    assert listings[listings.index("CallToolRequest") :] == ["CallToolRequest"] * 3


def test_replies_errors_deaths_and_hangs(tmp_path, monkeypatch):
    monkeypatch.setenv("NOT_PASSED", "1")
    monkeypatch.setenv("WORD", "a b")
    entry = local(tmp_path, args=[SERVER, "${WORD}", "${UNSET:-c}", 4], cwd=str(tmp_path), autoApprove=[])
    path = write_servers(tmp_path, one=entry, off={"command": "no-such-program", "disabled": True})
    call = caller(path, tool_timeout=5)
    assert_all_ended(tmp_path)  # listing leaves none running
    add = call.tools["add"].schema["function"]
    assert list(call.tools) == ["add", "act"] and add["description"] == "Adds."
    assert {name: each["type"] for name, each in add["parameters"]["properties"].items()} == dict.fromkeys(
        "ab", "integer"
    )

    async def play():
        assert await call("add", {"a": 1, "b": 2}, {"a": 3, "b": 4}) == ["3", "7"]
        shown, drawn, refused, bad = await call("act", {"how": "show"}, {"how": "draw"}, {"how": "refuse"}, {})
        assert shown == f"{tmp_path} {SECRET} None ['a b', 'c', '4']"
        assert drawn == "a plot\n[image/png left out]\nnotes"
        assert refused.startswith("Error: ") and refused.endswith("not today") and "how" in bad
        assert call.counts["tools/errors"] == 2 and len(events(tmp_path, "start")) == 2
        lost = "Error: act failed: ConnectionError: the server one closed the connection"
        assert await call("act", {"how": "wait"}, {"how": "die"}) == [lost, lost]
        assert call.counts["tools/errors"] == 4 and "my last words" in call.warnings[-1]
        assert await call("act", {"how": "freeze"}) == ["Error: act did not answer in time"]
        assert await call("add", {"a": 5, "b": 6}) == ["11"]
        assert call.counts["tools/timeouts"] == 1 and len(events(tmp_path, "start")) == 4
        frozen = [psutil.Process(pid) for pid in events(tmp_path, "frozen") if psutil.pid_exists(pid)]
        assert (await asyncio.to_thread(psutil.wait_procs, frozen, 30))[1] == []

    asyncio.run(play())
    assert_all_ended(tmp_path)
    assert len(events(tmp_path, "end")) == 2


@contextmanager
def web_server(folder, listener):
    environment = os.environ | {"FOLDER": str(folder), "PORT_FD": str(listener.fileno())}
    with subprocess.Popen([sys.executable, SERVER], env=environment, pass_fds=[listener.fileno()]) as process:
        try:
            yield
        finally:
            process.kill()


def test_a_server_over_http_with_names_that_are_taken(tmp_path):
    (tmp_path / "own.py").write_text('def add(terms: str) -> str:\n    "Adds."\n    return "own"\n')
    with ExitStack() as first:
        listener = first.enter_context(socket.create_server(("127.0.0.1", 0)))
        address = listener.getsockname()
        first.enter_context(web_server(tmp_path, listener))
        entry = {"type": "http", "url": f"http://127.0.0.1:{address[1]}/mcp", "headers": {"X-Token": SECRET}}
        path = write_servers(tmp_path, **{"my web": entry})
        call = caller(path, function_tool_path=str(tmp_path / "own.py"))
        assert list(call.tools) == ["add", "my_web_add", "act"]
        both = caller(write_servers(tmp_path, a=entry, b=entry))
        assert list(both.tools) == ["a_add", "a_act", "b_add", "b_act"]

        async def play():
            assert await call("act", {"how": "header"}) == [SECRET]
            first.close()
            for event in ("closed the connection", "did not start"):
                assert await call("act", {}) == [f"Error: act failed: ConnectionError: the server my web {event}"]
            with socket.create_server(address) as again, web_server(tmp_path, again):
                assert await call("my_web_add", {"a": 1, "b": 2}) == ["3"]

        asyncio.run(play())
    with pytest.raises(UsageError, match=r"the server 'a' did not start: .*connect"):
        caller(path)


def test_a_server_that_cannot_start_shows_why_and_ends_the_others(tmp_path):
    waits = f'until grep -qs daemon {tmp_path}/events; do sleep 0.1; done; echo "no licence" >&2'
    broken = {"command": "sh", "args": ["-c", waits]}
    with nothing_left():
        with pytest.raises(UsageError, match=r"(?s)the server 'broken' did not start.*no licence"):
            caller(write_servers(tmp_path, broken=broken, good=local(tmp_path)))
        with pytest.raises(UsageError, match=r"cannot run 'no-such-program' in '\.': No such file"):
            caller(write_servers(tmp_path, missing={"command": "no-such-program"}))
    assert_all_ended(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "cannot read .*No such file"),
        ('{"mcpServers": {\n"a": {"command": "x"},\n}}', "line 3: .*no comma after the last item"),
        ('{"a": {"command": "x"}}', 'must look like {"mcpServers"'),
        ('{"mcpServers": {"a": {"command": "x", "disabled": true}}}', "no server that is enabled"),
        ('{"mcpServers": {"a": {"command": "x", "disabled": "false"}}}', "disabled must be true or false"),
        ('{"mcpServers": {"a": {"cmd": "x"}}}', "'a' needs either `command` or `url`"),
        ('{"mcpServers": {"a": {"command": "x", "args": "-y hunter2"}}}', "'a': args: Input should be a valid list$"),
        ('{"mcpServers": {"a": {"type": "sse", "url": "x"}}}', "'a': type: Input should be 'stdio', 'http'"),
        ('{"mcpServers": {"a": {"url": "x", "headers": {"k": "${env:NOT_SET}"}}}}', "variable NOT_SET, which is not"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    if text:
        (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        caller(str(tmp_path / "mcp.json"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "mcp.json").write_text('{"mcpServers":\n{"a": {"command": "café"}}}', encoding, newline="\r\n")
    assert read_servers(str(tmp_path / "mcp.json"))["a"].command == "café"


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "spmd_rl.rollout.agent.mcp_servers", raising=False)
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(UsageError, match=r"needs the package mcp.*pip install '\.\[mcp\]'"):
        caller(write_servers(tmp_path, one=local(tmp_path)))


def adds_its_length(text, schemas):
    return [{"name": "add", "arguments": {"a": len(text), "b": 100}}]


def freezes(text, schemas):
    return [{"name": "act", "arguments": {"how": "freeze"}}]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("chatty"), template=TURNS)


def with_tools(folder, parser):
    """Settings under which each episode makes the one call that `parser` finds in anything."""
    (folder / "parser.py").write_text(inspect.getsource(parser))
    own = ["enable=true", f"mcp_config_path={write_servers(folder, one=local(folder))}", "max_assistant_turns=2"]
    own += [f"format={folder}/parser.py:{parser.__name__}"]
    lengths = ["data.max_prompt_length=32", "data.max_response_length=100"]
    return [*(f"rollout.multi_turn.{each}" for each in own), f"rollout.stop_token_ids={list(range(5, 20))}", *lengths]


def assert_sums(conversations):
    assert conversations and all(int(each[2]["content"]) == len(each[1]["content"]) + 100 for each in conversations)


@pytest.mark.parametrize(
    "engine", [pytest.param([], id="hf"), pytest.param(SGLANG_ON_CPU, id="sglang", marks=pytest.mark.sglang)]
)
def test_training_calls_the_server_and_a_resume_notices_a_new_file(chatty, digits, here, tmp_path, engine):
    folder = tmp_path / "run"
    command = ["train", *small_run(chatty, digits, folder), *with_tools(tmp_path, adds_its_length), *engine]
    run(*command, "trainer.total_training_steps=2", f"trainer.rollout_data_dir={folder}/all", ranks=1)
    assert_all_ended(tmp_path, seconds=10)
    assert events(tmp_path, "end") == events(tmp_path, "start")
    assert_sums([sample["messages"] for sample in read_jsonl(folder / "all/2.jsonl")])
    for metrics in read_jsonl(folder / "metrics.jsonl"):
        assert (metrics["tools/calls"], metrics["tools/errors"]) == (1, 0) and metrics["actor/grad_norm"] > 0
    assert not any(SECRET.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())
    write_servers(tmp_path, renamed=local(tmp_path))
    with pytest.raises(UsageError, match=r"content of rollout\.multi_turn\.mcp_config_path: was"):
        here(*command, "trainer.total_training_steps=3")


def test_generate_and_ctrl_c_leave_nothing_in_the_callers_process(chatty, digits, here, tmp_path):
    command = ["generate", f"model.path={chatty}", f"data.path={digits}"]
    here(*command, *with_tools(tmp_path, adds_its_length), f"data.output_path={tmp_path}/out.jsonl")
    assert_sums([each for row in read_jsonl(tmp_path / "out.jsonl") for each in row["transcripts"]])
    assert events(tmp_path, "end") == events(tmp_path, "start")

    def interrupt():
        deadline = time.monotonic() + 120
        while not events(tmp_path, "frozen") and time.monotonic() < deadline:
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    with nothing_left(), pytest.raises(KeyboardInterrupt), ExitStack() as stack:
        thread = threading.Thread(target=interrupt)
        thread.start()
        stack.callback(thread.join)
        here(*command, *with_tools(tmp_path, freezes), f"data.output_path={tmp_path}/cut.jsonl")
    assert events(tmp_path, "frozen")
    assert_all_ended(tmp_path)


@pytest.mark.faults
def test_a_killed_rank_takes_a_frozen_server_with_it(chatty, digits, tmp_path):
    job = Job("train", *small_run(chatty, digits, tmp_path / "run"), *with_tools(tmp_path, freezes))
    job.wait_until(lambda: events(tmp_path, "frozen"))
    os.kill(job.process.pid, signal.SIGKILL)
    job.wait(code=None)
    assert_all_ended(tmp_path, seconds=30)
    job.assert_nothing_survives()
