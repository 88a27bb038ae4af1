import pytest
from hypothesis import given
from hypothesis import strategies as st

from examples.agents.calculator import calculator
from spmd_rl.rollout.agent.parsers import PROBE_ARGUMENTS, Parser, choose_format

PROPERTIES = {"code": {"type": "string"}, "count": {"type": "integer"}, "all": {"type": "boolean"}}
SCHEMAS = [{"function": {"name": "f", "parameters": {"properties": PROPERTIES}}}]
F, G = ("f", {"code": "1"}, ""), ("g", {}, "")


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (
            "hermes",
            'So:\n<tool_call>\n{"name": "f", "arguments": {"code": "1"}}\n</tool_call><tool_call>{"name": "g"}',
            [F, G],
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"code\\": \\"1\\"}"}</tool_call>', [F]),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"code": "<tool_call>"}}',
            [("f", {"code": "<tool_call>"}, "")],
        ),
        (
            "hermes",
            '<think>a</think><think><tool_call>{</think><tool_call>{"name": "f", "arguments": {"code": "</think>"}}',
            [("f", {"code": "</think>"}, "")],
        ),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"code": "</think>"}}', [("f", {"code": "</think>"}, "")]),
        ("hermes", '<think>a</think>Hm.<think><tool_call>{"name": "g"}</tool_call></think>No need.', []),
        ("hermes", '<tool_call>{"name": "g"}</tool_call>Hm.<think><tool_call>{"name": "f"}</tool_call></think>', [G]),
        ("mistral", "<think>[TOOL_CALLS]f[ARGS]{}</think>[TOOL_CALLS]g[ARGS]{}", [G]),
        ("mistral", '[TOOL_CALLS]f[ARGS]{"code": "[/THINK]"}', [("f", {"code": "[/THINK]"}, "")]),
        ("llama3_json", '<think>a</think>{"name": "f", "parameters": {"code": "1"}}', [F]),
        ("hermes", '<think><tool_call>{"name": "g"}</tool_call></think>No need.', []),
        (
            "llama3_json",
            '<|python_tag|>{"name": "f", "parameters": {"code": "1"}}; {"name": "g", "parameters": {}}',
            [F, G],
        ),
        ("llama3_json", '{"name": "Ada", "age": 36}', []),
        ("qwen3_coder", "<tool_call>\n<function=f>\n<parameter=code>\n1\n</parameter>\n</function>\n</tool_call>", [F]),
        (
            "qwen3_coder",
            "<function=f><parameter=count>\n3\n<parameter=all>True</parameter><parameter=code>\n a\n b\n</function>",
            [("f", {"count": 3, "all": True, "code": " a\n b"}, "")],
        ),
    ],
)
def test_calls(kind, text, expected):
    assert Parser(kind, SCHEMAS)(text) == expected


@pytest.mark.parametrize(
    ("kind", "text", "problem"),
    [
        ("hermes", '<tool_call>{"name": "f", "argu', "not valid JSON"),
        ("hermes", "<tool_call>" + "[" * 100_000, "not valid JSON"),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}', "must be a JSON object"),
        ("hermes", "<tool_call>[]", 'with a "name"'),
        ("llama3_json", '{"name": "f", "parameters": {', "not valid JSON"),
        ("qwen3_coder", "<function=f><parameter=code>1", "lacks its </function>"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_calls(kind, text, problem):
    [call] = Parser(kind, SCHEMAS)(text)
    assert problem in call.problem


PIECES = [
    "<tool_call>",
    "<function=f>",
    "</function>",
    "<parameter=count>",
    '{"name":',
    '"f"',
    ',"arguments":',
    *"{}[];1 ",
]


@given(st.sampled_from(["hermes", "llama3_json", "qwen3_coder"]), st.lists(st.sampled_from(PIECES)).map("".join))
def test_any_text_gives_calls_or_problems(kind, text):
    assert all(
        isinstance(name, str) and isinstance(arguments, dict) for name, arguments, _ in Parser(kind, SCHEMAS)(text)
    )


def test_the_calculator_example():
    assert [calculator(text) for text in ("(0.1 + 0.2) * 10", " -7 / 2")] == ["3", "-3.5"]
    for text in ("__import__('os').getpid()", "9 ** 9 ** 9", "'a' * 3"):
        with pytest.raises(ValueError, match="only numbers"):
            calculator(text)


def test_a_call_in_a_thought_that_the_prompt_opened_is_a_draft():
    call = '<tool_call>{"name": "f", "arguments": {"code": "1"}}</tool_call>'
    assert Parser("hermes", [])(f"{call.replace('f', 'g')}</think>{call}", starts_in_thought=True) == [F]


def test_a_template_that_prints_the_arguments_as_they_are_given_has_a_format():
    written = f'<tool_call>{{"name": "f", "arguments": {PROBE_ARGUMENTS}}}</tool_call>'
    assert choose_format("hermes", written) == "hermes"
