"""Any input to our parsers gives a result or a clear error. The grader's fuzz is in test_grader.py.

The long inputs take a moment if work grows with their size, and outlast pytest's timeout if it grows with its square.
"""

import contextlib
import json
import random
from pathlib import Path

import pytest

from spmd_rl.config.keys import DEFAULTS
from spmd_rl.config.load import load_config
from spmd_rl.errors import UsageError
from spmd_rl.rollout.agent.parsers import Parser
from spmd_rl.run.checkpoint import Checkpoint
from spmd_rl.run.journal import Journal
from spmd_rl.run.manifest import MANIFEST, DamagedCheckpoint, write_manifest
from spmd_rl.run.metrics import MetricsLog
from tests.support.fuzz import SCALE, mutated

JSON = [*'{}[]",:\\ \n\0', "null", "true", "-1", "1e999", "NaN", "9" * 5000, "[" * 2000, "\\ud800", "é", "{}", "[]"]
BYTES = [*(fragment.encode() for fragment in JSON), b"\xff", b"\r", b"\n0 0 \n", b"\n-1 4294967295 \n", b"\n99 99 \n"]
TAGS = ["<tool_call>", "</tool_call>", "<function=", "<function=f>", "</function>", "<parameter=", "<parameter=n>"]
TAGS += ["</parameter>", "</think>", "<|python_tag|>", '{"name":', '{"name": "f", "parameters": {}};', '<tool_call>"']
TAGS += ["<arg_key>", "<arg_key>n</arg_key>", "<arg_value>"]
SCHEMAS = [{"function": {"name": "f", "parameters": {"properties": {"n": {"type": "integer"}}}}}]
CALLS = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"n": 3}}\n</tool_call>',
    "glm": "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
    "llama3_json": '{"name": "f", "parameters": {"n": 3}}',
    "qwen3_coder": "<tool_call>\n<function=f>\n<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>",
}
VALUES = ["1", "0", "-1", "0.5", "1e-6", "true", "null", "a", "[1, 2]", "[a]", "{a: 1}", "'a'", "${trainer.seed}", ""]
YAML = [*JSON, *"'&*!|>%@`#?~=+.$\t", "${", "${oc.env:", "???", ".inf", "nan", "<<: ", "!!set ", "&a [*a]", "\udcff"]
YAML += ["9" * 400, "[[]]", "[null]", "{1: 2}", "{null: 1}", "[{}]", "!!binary ", "!!timestamp ", "!!int ", "1_"]
REQUIRED = ["model.path=unused", "data.train_files=unused"]


@pytest.mark.parametrize("name", CALLS)
def test_any_turn_gives_calls(name):
    rng = random.Random(0)
    parse = Parser(name, SCHEMAS)
    assert parse(CALLS[name]) == [("f", {"n": 3}, "")]
    for _ in range(1000 * SCALE):
        text = mutated(rng, CALLS[name] * rng.randint(1, 2), JSON + TAGS)
        for call in parse(text):
            assert isinstance(call.name, str) and isinstance(call.arguments, dict), text


@pytest.mark.parametrize("name", CALLS)
def test_a_long_turn_that_repeats_itself_gives_calls(name):
    parse = Parser(name, SCHEMAS)
    for fragment in (*TAGS, " ", "\n", "[", '"'):
        for opening in ("", CALLS[name].partition("3")[0]):
            calls = parse(opening + fragment * (500_000 // len(fragment)))
            assert len(calls) <= 1025 and (len(calls) < 1025 or "more than 1024" in calls[-1].problem)


def test_any_override_gives_a_config_or_a_usage_error():
    rng = random.Random(0)
    keys = sorted(DEFAULTS)
    accepted = 0
    for _ in range(40 * SCALE):
        key = rng.choice(keys)
        value = rng.choice(VALUES)
        argument = rng.choice((f"{key}={value}", f"{key}={mutated(rng, value, YAML)}", mutated(rng, f"{key}=1", YAML)))
        try:
            accepted += bool(load_config([*REQUIRED, argument]))
        except UsageError as error:
            assert str(error), argument
    assert accepted


@pytest.mark.parametrize(
    ("fragment", "count"), [("\\", 500_000), ("1", 50_000), *((each, 500) for each in ("[", "{a:", "a.", "${"))]
)
def test_a_long_override_gives_a_config_or_a_usage_error(fragment, count):
    text = fragment * count
    with contextlib.suppress(UsageError):
        assert load_config([*REQUIRED, f"trainer.experiment_name={text}"]).trainer.experiment_name == text
    for argument in (f"trainer.profile_steps={text}x", f"{text}=1"):
        with pytest.raises(UsageError):
            load_config([*REQUIRED, argument])


@pytest.mark.parametrize(
    "argument",
    [
        *("actor.optim.lr=" + "9" * 400, "model.override_config.a=" + "[" * 120 + "]" * 120, "x" * 300 + "=.yaml"),
        *("trainer.seed=[!!timestamp a]", "trainer.seed=[!!int ]", "a\0.yaml", "--config-path=~no_such_user"),
    ],
    ids=lambda argument: ascii(argument[:24]),
)
def test_odd_overrides_give_a_usage_error(argument):
    with pytest.raises(UsageError):
        load_config([*REQUIRED, argument])


def test_a_damaged_journal_gives_each_row_as_written_or_not_at_all(tmp_path):
    rng = random.Random(0)
    records = [{"text": f"row {row}\n"} for row in range(6)]
    journal = Journal(tmp_path, lambda: None)
    for row, record in enumerate(records):
        journal.append(row, record)
    journal.close()
    [file] = tmp_path.iterdir()
    whole = file.read_bytes()
    for _ in range(500 * SCALE):
        file.write_bytes(damaged := mutated(rng, whole, BYTES))
        for line, record, found in zip(whole.splitlines(), records, journal.in_order(6), strict=True):
            assert found == record or (found is None and line not in damaged.split(b"\n")), damaged


def test_a_damaged_metrics_file_can_be_read_and_written_again(tmp_path):
    rng = random.Random(0)
    log = MetricsLog(file := tmp_path / "metrics.jsonl")
    whole = b'{"step": 1, "loss": 0.5}\n{"step": 2, "loss": 7}\n'
    for _ in range(300 * SCALE):
        file.write_bytes(mutated(rng, whole, [*BYTES, b'"a"', b"9" * 400]))
        log.forget_after(1)
        assert all(row["step"] <= 1 for row in log.read())


def test_a_damaged_manifest_gives_its_own_state_or_is_named(tmp_path):
    rng = random.Random(0)
    state = {"step": 4, "draws": 16, "identity": {"actor.optim.lr": 0.001}}
    (tmp_path / "shard").write_bytes(b"weights")
    write_manifest(tmp_path, state, {}, lambda: None)
    whole = (tmp_path / MANIFEST).read_bytes()
    for _ in range(500 * SCALE):
        (tmp_path / MANIFEST).write_bytes(mutated(rng, whole, [*BYTES, b"1", b"3"]))
        try:
            assert Checkpoint.open(tmp_path).state == state
        except (DamagedCheckpoint, UsageError) as error:
            assert MANIFEST in str(error)


def test_a_damaged_manifest_of_format_1_opens_or_is_refused(tmp_path):
    rng = random.Random(0)
    released = json.loads((Path(__file__).parent / "released/files/lora/checkpoints/step_2" / MANIFEST).read_bytes())
    (tmp_path / "shard").write_bytes(b"weights")
    whole = json.dumps(released | {"state": released["state"] | {"identity": {}}, "files": {"shard": 7}}).encode()
    for _ in range(500 * SCALE):
        (tmp_path / MANIFEST).write_bytes(mutated(rng, whole, BYTES))
        with contextlib.suppress(DamagedCheckpoint, UsageError):
            assert isinstance(Checkpoint.open(tmp_path).step, int)
