"""The script of two sandboxes: one holds a model's program, and the other the tests that call it.

Only plain values pass between them, as JSON. Any other object stays with the program, and the tests get a Remote.
So the program sees its arguments and nothing else of the tests, and has no part in comparing results.
"""

import builtins
import importlib
import json
import marshal
import math
import operator
import os
import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

NEVER_CALLED = 3  # an exit status
# What LeetCode's solutions use without importing it. Where two have a name, the first holds.
_PRELUDE = ("collections", "itertools", "functools", "heapq", "bisect", "math", "typing")
_MODULES = (*_PRELUDE, "operator", "random", "re", "string", "sys")
# What tests check with, often without importing it. A program that supplied one would decide its own verdict.
_HELPERS = dict.fromkeys(("isclose", "isnan", "isinf", "fabs", "inf", "nan", "pi", "sqrt", "floor", "ceil"), "math")
_HELPERS |= dict.fromkeys(("Counter", "OrderedDict", "defaultdict", "deque"), "collections")
_NEVER_TESTED = dict.fromkeys(("np", "numpy"), "numpy") | dict.fromkeys(("List", "Dict", "Tuple", "Optional"), "typing")
_HELPERS |= _NEVER_TESTED
_COLLECTIONS = "builtins.tuple builtins.set builtins.frozenset builtins.bytes builtins.bytearray collections.deque"
_MAPPINGS = "builtins.dict collections.OrderedDict"
_REDUCED = """builtins.range builtins.slice collections.Counter decimal.Decimal fractions.Fraction
datetime.date datetime.datetime datetime.time datetime.timedelta datetime.timezone"""
_COPIED = {*f"{_COLLECTIONS} {_MAPPINGS} {_REDUCED}".split(), "builtins.complex", "numpy.ndarray"}
_BINARY = ("eq", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "matmul")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(builtins, name) for name in ("getattr", "setattr", "len", "iter", "next", "bool", "str", "repr")},
    **{name: getattr(operator, name) for name in ("call", "getitem", "setitem", "delitem", *_BINARY)},
    "instancecheck": lambda kind, value: isinstance(value, kind),
}


class Remote:
    """An object of the other side. It is equal to no value of this side, whatever its own `__eq__` would say."""

    def __init__(self, peer: "Peer", number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    def __hash__(self) -> int:
        return 0  # its own is unknown, and equal objects must agree


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Remote, /, *arguments: Any, **keywords: Any) -> Any:
        if name in _BINARY and not isinstance(arguments[0], Remote):
            return NotImplemented  # that operand may be the expected value
        if name == "getattr" and arguments[0].startswith("__") and arguments[0] not in ("__name__", "__doc__"):
            raise AttributeError(arguments[0])  # numpy would let `__array_wrap__` decide a comparison
        return vars(self)["_peer"].ask(name, self, *arguments, **keywords)

    return method


for _name in _OPERATIONS:
    setattr(Remote, f"__{_name}__", _forward(_name))


class Peer:
    """One end of the channel. `operations` are what the other end may ask of this one."""

    def __init__(self, channel: int, operations: dict[str, Callable[..., Any]], is_program: bool) -> None:
        self._reader = os.fdopen(channel, "rb")
        self._writer = os.fdopen(os.dup(channel), "wb")
        self._operations = operations
        self._is_program = is_program
        self._own: dict[int, Any] = {}
        self._remotes: dict[int, Remote] = {}
        self._errors: dict[str, type] = {}
        self.asked: set[str] = set()

    def ask(self, operation: str, /, *arguments: Any, **keywords: Any) -> Any:
        self.asked.add(operation)
        self._send("ask", operation, list(arguments), keywords)
        kind, result, detail = self.serve()
        if kind == "raise":
            # Raised inside a map(), StopIteration would end the tests early and quietly.
            is_fit = issubclass(result, Exception) and (operation == "next" or not issubclass(result, StopIteration))
            raise result.__new__(result, detail) if is_fit else RuntimeError(detail)
        for argument, changed in zip([*arguments, *keywords.values()], detail, strict=True):
            _copy_back(argument, changed)
        return result

    def serve(self) -> list[Any]:
        """Answers the other end until it sends an answer of its own."""
        while (message := self._decode(json.loads(self._reader.readline())))[0] == "ask":
            _, operation, arguments, keywords = message
            try:
                result = self._operations[operation](*arguments, **keywords)
            except Exception as error:
                self._send("raise", type(error), str(error))
            else:
                given = [*arguments, *keywords.values()]
                self._send("return", result, [each if isinstance(each, list | dict | set) else None for each in given])
        return message

    def _send(self, *message: Any) -> None:
        self._writer.write(json.dumps(self._encode(list(message))).encode() + b"\n")
        self._writer.flush()

    def _encode(self, value: Any) -> Any:
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list):
            return [self._encode(item) for item in value]
        if isinstance(value, Remote):
            return {"yours": vars(value)["_number"]}
        if isinstance(value, type) and issubclass(value, Exception):
            return {"error": value.__name__, "base": self._encode(value.__base__)}
        names = [f"{kind.__module__}.{kind.__name__}" for kind in type(value).__mro__]
        if "numpy.generic" in names:
            return self._encode(value.item())
        if name := next((name for name in names if name in _COPIED), None):
            return {"copy": name, "arguments": self._encode(_arguments(name, value))}
        if not self._is_program and not callable(value) and hasattr(value, "__dict__"):  # such as a tree's node
            return {"attributes": self._encode(vars(value))}
        self._own[id(value)] = value
        return {"mine": id(value)}

    def _decode(self, data: Any) -> Any:
        match data:
            case list():
                return [self._decode(item) for item in data]
            case {"yours": number}:
                return self._own[number]
            case {"mine": number}:
                return self._remotes.setdefault(number, Remote(self, number))
            case {"error": name, "base": base}:
                if isinstance(known := getattr(builtins, name, None), type) and issubclass(known, Exception):
                    return known
                return self._errors.setdefault(name, type(name, (self._decode(base),), {}))
            case {"copy": name, "arguments": arguments} if name in _COPIED:
                module, _, kind = name.replace("ndarray", "array").partition(".")
                return getattr(importlib.import_module(module), kind)(*self._decode(arguments))
            case {"attributes": attributes} if self._is_program:
                return _Copy(**self._decode(attributes))
        return data


class _Copy(SimpleNamespace):
    __eq__ = object.__eq__
    __hash__ = object.__hash__  # type: ignore[assignment]


def _arguments(name: str, value: Any) -> list[Any]:
    """The arguments from which the class of that name builds an equal value."""
    if name == "numpy.ndarray":
        return [value.tolist(), value.dtype.str]
    if name == "builtins.complex":
        return [value.real, value.imag]
    if name in _REDUCED.split():
        return list(value.__reduce__()[1])
    return [[list(item) for item in value.items()] if name in _MAPPINGS.split() else list(value)]


def _copy_back(argument: Any, changed: Any) -> None:
    """Shows the caller what a function did to its argument in place."""
    if isinstance(argument, list):
        argument[:] = changed
    elif isinstance(argument, dict | set):
        argument.clear()
        argument.update(changed)


def serve_program(job: dict[str, Any]) -> None:
    program = sys.modules["solution"] = ModuleType("solution")

    def load() -> None:
        # Among the builtins these cannot pass for the program's own function: math has a gcd.
        for name in _MODULES:
            if name in _PRELUDE or name in job["code"]:
                module = vars(builtins).setdefault(name, importlib.import_module(name))
                for each in getattr(module, "__all__", dir(module)) if name in _PRELUDE else ():
                    vars(builtins).setdefault(each, getattr(module, each))
        is_body = job["code"].lstrip("\n")[:1].isspace()  # of the function that the preamble ends with
        for code in [f"{job['preamble']}\n{job['code']}"] if is_body else [job["preamble"], job["code"]]:
            exec(compile(code, "solution.py", "exec"), vars(program))

    def find(name: str) -> Any:
        if hasattr(getattr(program, "Solution", None), name):
            return getattr(program.Solution(), name)
        return getattr(program, name)

    Peer(job["channel"], _OPERATIONS | {"load": load, "find": find}, is_program=True).serve()


class _Names(dict[str, Any]):
    """The tests' builtins. Any other name that they do not define is a module, a helper, or else the program's."""

    def __init__(self, program: Peer, script: str, helpers: set[str]) -> None:
        super().__init__(vars(builtins))
        self._helpers = helpers
        self._program = program
        self._script = script

    def __missing__(self, name: str) -> Any:
        if name in sys.stdlib_module_names and f"{name}." in self._script:
            return importlib.import_module(name)
        if name in self._helpers:
            module = importlib.import_module(_HELPERS[name])
            return getattr(module, name, module)
        return self._program.ask("find", name)


def run_tests(job: dict[str, Any]) -> None:
    """Returns if the program passes."""
    program = Peer(job["channel"], {"call": operator.call}, is_program=False)
    begun = set()

    def begin(test: int) -> None:
        """Gives the program its whole time again, but once for each test: it may decide how long a loop goes on."""
        if test not in begun:
            begun.add(test)
            os.write(job["clock"], os.getpid().to_bytes(4))

    begin(-1)
    program.ask("load")
    for number, (arguments, accepted) in enumerate(job["calls"]):
        begin(number)
        result = program.ask("find", job["function"])(*arguments)
        assert any(_is_same(result, wanted) for wanted in accepted)
    if job["script"]:
        _run_script(job, program, begin)
    has_checked_a_name = "find" in program.asked and len(begun) > 1  # an import alone tests nothing
    if not (program.asked - {"load", "find"} or has_checked_a_name):
        sys.exit(NEVER_CALLED)


def _is_same(result: Any, wanted: Any) -> bool:
    """Equality with a value that has been through JSON, which has no tuples, and only text for keys."""
    if type(result).__name__ == "ndarray":
        result = result.tolist()
    if isinstance(wanted, list | tuple):
        return isinstance(result, list | tuple) and len(result) == len(wanted) and all(map(_is_same, result, wanted))
    if isinstance(wanted, dict) and isinstance(result, dict):
        found = {str(key): value for key, value in result.items()}
        return found.keys() == set(map(str, wanted)) and all(_is_same(found[str(key)], wanted[key]) for key in wanted)
    if isinstance(wanted, float) and isinstance(result, int | float):
        return math.isclose(result, wanted, rel_tol=1e-6, abs_tol=1e-6)
    return bool(result == wanted)


def _run_script(job: dict[str, Any], program: Peer, begin: Callable[[int], None]) -> None:
    import ast  # slow, and only scripts need it

    tree = ast.parse(job["script"])
    used = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)]
    tests = sys.modules["__main__"] = ModuleType("__main__")
    names = vars(tests)
    others = _Names(program, job["script"], _helpers(job, tree))
    names.update(__builtins__=others, __begin__=begin, __file__="tests.py")
    for number, node in enumerate([node for node in ast.walk(tree) if isinstance(node, ast.Assert)]):
        timing = ast.Call(ast.Name("__begin__", ast.Load()), [ast.Constant(number)], [])
        node.test = ast.BoolOp(ast.Or(), [timing, node.test])
    if "pytest.main" in job["script"]:  # it would find no file. The functions are run below
        vars(importlib.import_module("pytest"))["main"] = lambda *arguments, **keywords: 0
    solution = sys.modules["solution"] = ModuleType("solution")
    vars(solution).update(__all__=[], __path__=[], __getattr__=lambda name: program.ask("find", name))
    exec(job["preamble"], names)
    names.pop(job["function"], None)
    others.pop(job["function"], None)
    if used and all(name in others for name in used):  # MBPP asks for a function named `sum`
        del others[used[0]]
    check_cases = _watch_cases() if "unittest" in job["script"] else lambda tests: None
    try:
        exec(compile(ast.fix_missing_locations(tree), "tests.py", "exec"), names)
    except SystemExit as end:  # as from unittest.main()
        assert not end.code
    # Also those that the script's own loop has run, which may have caught their failures.
    for name in [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]:
        if name.startswith("test") and name not in used and name in names:
            names[name]()
    check_cases(tests)


def _helpers(job: dict[str, Any], tree: Any) -> set[str]:
    """The usual helpers, but for those that the tests are about: a task may ask for `sqrt`."""
    import ast

    nodes = list(ast.walk(tree))
    read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {getattr(node, field, "") for node in nodes for field in ("name", "asname", "arg")}
    starred = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.names[0].name == "*"}
    bound |= {name for module in sys.stdlib_module_names & starred for name in dir(importlib.import_module(module))}
    modules = {name for name in sys.stdlib_module_names if f"{name}." in job["script"]}
    known = {*vars(builtins), *modules, *_HELPERS, "__file__"}
    imports_it = any(form in job["script"].replace("import *", "") for form in ("solution import", "import solution"))
    if not (read - bound - known or imports_it or job["function"]):
        return set(_NEVER_TESTED)
    # A helper that no assert applies to a variable or to the program must be what is tested.
    checks = (ast.walk(node) for node in nodes if isinstance(node, ast.Assert))
    named = [{node.id for node in check if isinstance(node, ast.Name)} for check in checks]
    applied = {name for names in named if names - (known - bound) for name in names}
    tested = {name for names in named for name in names} - applied - _NEVER_TESTED.keys()
    return _HELPERS.keys() - tested - {job["function"]}


def _watch_cases() -> Callable[[ModuleType], None]:
    """Returns a check for after the script, which may not have run its cases, or not have read their verdict."""
    unittest: Any = importlib.import_module("unittest")
    results = set()
    initialise = unittest.TestResult.__init__

    def register(result: Any, *arguments: Any, **keywords: Any) -> None:
        results.add(result)
        initialise(result, *arguments, **keywords)

    def check(tests: ModuleType) -> None:
        if not results:
            unittest.defaultTestLoader.loadTestsFromModule(tests).run(unittest.TestResult())
        assert all(result.wasSuccessful() for result in results)

    unittest.TestResult.__init__ = register
    return check


if __name__ == "__main__":
    sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(100_000)
    _job = marshal.loads(sys.stdin.buffer.read())
    (serve_program if "code" in _job else run_tests)(_job)
