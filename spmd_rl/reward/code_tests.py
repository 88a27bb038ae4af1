"""Reads a row's tests, from the layouts that data sets of code use."""

import ast
import json
import marshal
import re
import textwrap
import warnings
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from spmd_rl.compat.verl.rewards import is_maths
from spmd_rl.types import Task

_SCRIPTS = ("test_list", "assert_case", "test", "tests")
_SETUP = ("test_imports", "test_setup_code")
_CONTEXT = (*_SETUP, "fn_name", "entry_point", "prompt", "metadata")  # columns that count beside a ground truth
_CHECKS = re.compile(r"assert|\braise")


class UnreadableTests(Exception):
    pass


@dataclass
class Tests:
    """One of `pairs`, `calls` and `script` is set."""

    pairs: list[tuple[str, str]] = field(default_factory=list)  # standard input, and the output
    calls: list[tuple[list[Any], list[Any]]] = field(default_factory=list)  # arguments, and the results that are right
    script: str = ""
    function: str = ""
    preamble: str = ""  # code from the prompt, which both the program and the script build on


def problem_with_tests(task: Task) -> str | None:
    """Why the code grader could not judge the task, so that its row is refused at the start."""
    if is_maths(task.data_source) and task.ground_truth is not None:
        return None
    try:
        read_tests(task)
    except UnreadableTests as error:
        return f"{error}. See docs/sandbox.md for the layouts; data.transform can drop rows"
    return None


def read_tests(task: Task) -> Tests:
    """The tests in the ground truth, or else in the row's columns. Raises UnreadableTests."""
    columns = {re.sub(r"[\s-]+", "_", str(name).strip().lower()): value for name, value in task.row.items()}
    if not _is_blank(task.ground_truth):
        columns = {name: columns.get(name) for name in _CONTEXT} | _fields(task.ground_truth)
    elif not _is_blank(columns.get("input_output")):
        columns |= _fields(columns["input_output"])
    elif name := next((name for name in _SCRIPTS if not _is_blank(columns.get(name))), None):
        columns |= _fields(columns.pop(name))
    fields = {name: value for name, value in columns.items() if not _is_blank(value)}
    function = str(fields.get("fn_name") or fields.get("entry_point") or "").strip()
    if script := next(filter(str.strip, (_lines(fields.get(name, "")) for name in _SCRIPTS)), None):
        return _script_tests(script, function, fields)
    inputs = _parsed(fields.get("inputs", fields.get("input")))
    outputs = _parsed(fields.get("outputs", fields.get("output")))
    if not (inputs and isinstance(inputs, list) and isinstance(outputs, list)):
        raise UnreadableTests(f"no tests: found neither asserts nor lists of inputs and outputs among {list(fields)}")
    if len(inputs) != len(outputs):
        raise UnreadableTests(f"the tests have {len(inputs)} inputs, but {len(outputs)} outputs")
    if function := function or _function_of_calls(fields):
        return _call_tests(inputs, outputs, function)
    return Tests(pairs=[(_stream(given), _stream(wanted)) for given, wanted in zip(inputs, outputs, strict=True)])


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _parsed(value: Any) -> Any:
    """A list or dict that is held as text, in JSON or as Python prints it. Anything else stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    return _literal(value)


def _literal(text: str) -> Any:
    try:
        try:
            # int() refuses a text of over 4,300 digits, which APPS has.
            return json.loads(text, strict=False, parse_int=lambda digits: int(Decimal(digits)))
        except ValueError:
            return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UnreadableTests(f"the tests hold text that should be JSON, but is not: {text[:80]!r}") from None


def _fields(truth: Any) -> dict[str, Any]:
    truth = _parsed(truth)
    if isinstance(truth, dict):
        return {name: value for name, value in truth.items() if value is not None}  # Parquet adds other rows' keys
    if truth and isinstance(truth, list) and all(isinstance(each, dict) for each in truth):
        if not all({"input", "output"} <= each.keys() for each in truth):
            raise UnreadableTests("each test in a list needs `input` and `output`")
        if any(each.get("fn_name") != truth[0].get("fn_name") for each in truth):
            raise UnreadableTests("all tests in a list must have the same `fn_name`")
        shared = {name: truth[0][name] for name in ("fn_name", "metadata", "testtype", "type") if truth[0].get(name)}
        return shared | {"inputs": [each["input"] for each in truth], "outputs": [each["output"] for each in truth]}
    return {"test": truth}


def _function_of_calls(fields: dict[str, Any]) -> str:
    """For tests that say that they are calls, the name in their `metadata`, where LiveCodeBench has it."""
    if fields.get("testtype") != "functional" and fields.get("type") != "function_call":
        return ""
    metadata = _parsed(fields.get("metadata"))
    if not (isinstance(metadata, dict) and metadata.get("func_name")):
        raise UnreadableTests("the tests are calls, but neither `fn_name` nor `metadata.func_name` names the function")
    return str(metadata["func_name"])


def _lines(code: Any) -> str:
    """Code that is given as one text, or as a list of statements."""
    code = _parsed(code)
    parts = code if isinstance(code, list) else [code]
    if not all(isinstance(part, str) for part in parts):
        raise UnreadableTests(f"expected tests, but found {code!r:.80}")
    return "\n".join(textwrap.dedent(part.replace("\r\n", "\n")) for part in parts)


def _stream(value: Any) -> str:
    """Standard input or output, which is given as one text or as a list of lines."""
    lines = value if isinstance(value, list) else [value]
    if not all(isinstance(line, str | int | float) for line in lines):
        raise UnreadableTests(f"an input or output is {value!r:.80}, not text. Calls of a function need `fn_name`")
    return "\n".join(map(str, lines)).replace("\r\n", "\n")


def _call_tests(inputs: list[Any], outputs: list[Any], function: str) -> Tests:
    if not function.isidentifier():
        raise UnreadableTests(f"fn_name is {function!r}, not the name of a function")
    if all(isinstance(given, str) for given in inputs):  # an argument a line, each in JSON
        inputs = [[_literal(line) for line in given.split("\n") if line.strip()] for given in inputs]
        outputs = [_literal(wanted) if isinstance(wanted, str) else wanted for wanted in outputs]
    if not all(isinstance(arguments, list | tuple) for arguments in inputs):
        raise UnreadableTests(f"each input of {function} must be a list of arguments, or JSON text with one a line")
    # APPS and TACO wrap each result of most problems in a list, and nothing says which problems those are.
    may_be_wrapped = all(isinstance(wanted, list) and len(wanted) == 1 for wanted in outputs)
    accepted = [[wanted, *wanted] if may_be_wrapped else [wanted] for wanted in outputs]
    calls = list(zip(inputs, accepted, strict=True))
    try:
        marshal.dumps(calls)
    except ValueError:
        raise UnreadableTests(f"the inputs and outputs of {function} must be plain values, as in JSON") from None
    return Tests(calls=calls, function=function)


def _script_tests(script: str, function: str, fields: dict[str, Any]) -> Tests:
    if not _CHECKS.search(script):
        raise UnreadableTests(f"expected tests, but found no assert in {script!r:.80}")
    script = "\n".join([*(_lines(fields[name]) for name in _SETUP if name in fields), script])
    tree = _syntax(script)
    _refuse_what_would_not_run(tree)
    defines_check = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in tree.body)
    if defines_check and not any(isinstance(node, ast.Name) and node.id == "check" for node in ast.walk(tree)):
        if not function:
            raise UnreadableTests("the tests define check(), but no `entry_point` names the function to check")
        script += f"\ncheck({function})"
        _syntax(script)
    return Tests(script=script, function=function, preamble=_preamble(fields.get("prompt")) if function else "")


def _refuse_what_would_not_run(tree: ast.Module) -> None:
    """Any program would pass such tests, or none would."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in tree.body:
        if isinstance(node, ast.Import | ast.ImportFrom) and re.search(r"\bmock\b", ast.unparse(node)):
            raise UnreadableTests("the tests use mocks, which cannot reach the program's process")
        name = getattr(node, "name", "")
        if name.lower().startswith("test") and name not in used and _needs_pytest(node):
            raise UnreadableTests(f"{name} needs pytest to run: write plain test functions, or a unittest.TestCase")


def _needs_pytest(node: ast.stmt) -> bool:
    if isinstance(node, ast.ClassDef):
        is_plain = all(ast.unparse(base) == "object" for base in node.bases)
        return is_plain and any(getattr(each, "name", "").startswith("test") for each in node.body)
    return not isinstance(node, ast.FunctionDef) or len(node.args.args) > len(node.args.defaults)


def _preamble(prompt: Any) -> str:
    """The prompt, if it is code that defines something, as HumanEval's is."""
    try:
        body = _syntax(prompt).body if isinstance(prompt, str) else []
    except UnreadableTests:
        return ""
    return prompt if any(isinstance(node, ast.FunctionDef | ast.ClassDef) for node in body) else ""


def _syntax(code: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
            return ast.parse(code, "tests")
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UnreadableTests(f"the tests are not valid Python: {error}") from None
