"""The built-in `python` tool."""

import asyncio

import pytest

from spmd_rl import sandbox
from spmd_rl.errors import UsageError
from tests.support.caller import Caller
from tests.support.chat_models import make_chat_model
from tests.support.jobs import ROOT, read_jsonl


def test_each_way_that_a_program_ends(tmp_path):
    (tmp_path / "private").write_text("secret")
    call = Caller(builtin_tools=["python"], tool_timeout=2)
    programs = ["print(6 * 7)", "x = 1", "print('a', end=''); 1 / 0", "while True: pass", 5]
    programs += [f"print(open('{tmp_path}/private').read())"]
    replies = asyncio.run(call("python", *({"code": code} for code in programs), {"source": "1"}))
    printed, silent, raised, looped, number, spied, misnamed = replies
    assert (printed, silent) == ("42", "The program printed nothing.")
    assert raised.startswith("Error: the program ended with status 1\na\nTraceback")
    assert raised.endswith("ZeroDivisionError: division by zero")
    assert (looped, number) == ("Error: python did not answer in time", "Error: code must be a string")
    assert spied.startswith("Error: ") and "secret" not in spied and "'source'" in misnamed
    assert (call.counts["tools/calls"], call.counts["tools/errors"], call.counts["tools/timeouts"]) == (7, 4, 1)


def test_waiting_for_a_turn_is_no_timeout(monkeypatch):
    monkeypatch.setattr(sandbox, "_AT_ONCE", 1)
    call = Caller(builtin_tools=["python"], tool_timeout=2)
    programs = [{"code": f"import time; time.sleep(0.4); print({number})"} for number in range(8)]
    assert asyncio.run(call("python", *programs)) == list("01234567")


def test_a_users_tool_of_the_same_name_is_refused(tmp_path):
    (tmp_path / "own.py").write_text('def python(code: str) -> str:\n    "Runs."\n')
    with pytest.raises(UsageError, match="two tools are named 'python'"):
        Caller(builtin_tools=["python"], function_tool_path=str(tmp_path / "own.py"))


def test_the_example_trains(digits, here, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    call = '{"name": "python", "arguments": {"code": f"print(len({text!r}))"}}'
    (tmp_path / "parser.py").write_text(f"def parse(text, schemas):\n    return [{call}]\n")
    own = [f"model.path={make_chat_model(tmp_path / 'start', 'qwen2_5')}", f"trainer.default_local_dir={tmp_path}"]
    own += [f"data.train_files={digits}", "data.val_files=[]", "data.train_batch_size=2", "rollout.n=2"]
    own += ["trainer.total_training_steps=1", "data.max_prompt_length=2000", f"rollout.stop_token_ids={[*range(40)]}"]
    own += [f"rollout.multi_turn={{format: '{tmp_path}/parser.py:parse', max_assistant_turns: 2}}"]
    here("train", "examples/gsm8k.yaml", "examples/python_tool.yaml", *own)
    [metrics] = read_jsonl(tmp_path / "metrics.jsonl")
    assert (metrics["tools/calls"], metrics["tools/errors"]) == (1, 0)
    for sample in read_jsonl(tmp_path / "samples/1.jsonl"):
        *_, said, reply, _ = sample["messages"]
        assert '"name": "python"' in sample["input"] and reply["content"] == str(len(said["content"]))
