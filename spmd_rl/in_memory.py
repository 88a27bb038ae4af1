"""Objects that the Python API is given in place of files, and how a resume tells whether they have changed."""

import dis
import hashlib
import inspect
import pickle
import re
import sysconfig
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from string import Template
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import cloudpickle

from spmd_rl.errors import UsageError

_LIBRARY_FOLDERS = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")
_METHODS = ("__init__", "__post_init__", "__call__", "__len__", "__getitem__", "__contains__", "__iter__")
_EXPORTS = ("to_pylist", "to_dict", "tolist")  # of arrays and tables, whose repr leaves out most of the rows
# A job may itself change an episode's or a source's state. From the fingerprint after a job to the one before it.
_BEFORE_A_JOB: dict[str, str] = {}


class InMemory(str):
    """Stands in the config where a path would. Its text names `value` for messages."""

    value: Any

    def __new__(cls, name: str, value: Any) -> "InMemory":
        self = super().__new__(cls, f"<{name}>")
        self.value = value
        return self

    def __deepcopy__(self, memo: Any) -> "InMemory":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self[1:-1], self.pickled)

    @cached_property
    def pickled(self) -> bytes:
        """The value with its code, for a worker process. One that is restarted gets the same."""
        return cloudpickle.dumps(self.value)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the value's code, and of the values that the code refers to."""
        found = _hash(self.value)
        return _BEFORE_A_JOB.get(found, found)


def was_in_memory(path: str) -> bool:
    """Whether a path is what a run's stored config keeps of an InMemory."""
    return path.startswith("<") and path.endswith(">")


@contextmanager
def noting_changes(given: Mapping[str, Any]) -> Iterator[None]:
    """Makes what the block does to the objects that it took fingerprints of count as no change."""
    try:
        yield
    finally:
        for value in given.values():
            held = value[0] if isinstance(value, list) else getattr(value, "path", value)
            if isinstance(held, InMemory) and "fingerprint" in vars(held):
                _BEFORE_A_JOB[_hash(held.value)] = held.fingerprint


def keywords_taken(function: Callable[..., Any], offered: Sequence[str]) -> list[str]:
    """Those of the offered keywords that a function names. Raises UsageError if it needs any other argument."""
    signature = inspect.signature(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    taken = [name for name in offered if takes_all or name in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(taken))
    except TypeError as error:
        raise UsageError(f"it can take the keywords {', '.join(offered)}, but: {error}") from None
    return taken


def _unpickled(name: str, pickled: bytes) -> InMemory:
    return InMemory(name, pickle.loads(pickled))


def _hash(value: Any) -> str:
    digest = hashlib.sha256()
    waiting = [value]
    seen: dict[int, tuple[int, Any]] = {}  # holds each object, so that no other takes its id
    while waiting:
        value = waiting.pop()
        if isinstance(value, str | bytes | int | float | None):
            digest.update(ascii(value).encode() + b",")
        elif id(value) in seen and not isinstance(value, tuple | frozenset):  # Python shares equal ones at will
            waiting.append(f"again {seen[id(value)][0]}")
        else:
            seen.setdefault(id(value), (len(seen), value))
            parts = list(_parts(value))
            waiting += [*parts, len(parts), type(value).__name__]
    return digest.hexdigest()[:16]


def _parts(value: Any) -> Iterator[Any]:
    """What an object's meaning depends on. File names and line numbers are left out: a notebook's cells change them."""
    if isinstance(value, Mapping):
        yield from (*value.items(), getattr(value, "default_factory", None))
    elif isinstance(value, list | tuple | set | frozenset):
        yield from value if isinstance(value, list | tuple) else sorted(value, key=repr)
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
    elif isinstance(value, FunctionType) and not value.__code__.co_filename.startswith(_LIBRARY_FOLDERS):
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), *_referred_to(value))
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, re.Pattern):  # its repr is cut short
        yield from (value.pattern, value.flags)
    elif isinstance(value, SimpleNamespace | Namespace | Template):
        yield vars(value)
    elif isinstance(value, cached_property):
        yield value.func
    elif type(value).__module__ == "jinja2.environment" and hasattr(value, "blocks"):  # its repr is an address
        yield from (value.root_render_func, value.blocks)
    elif inspect.ismethod(value):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, type) and _is_users(value):
        yield from (value.__bases__, {n: v for n, v in vars(value).items() if n in _METHODS or not n.startswith("__")})
    elif _is_users(type(value)) or isinstance(vars(type(value)).get("__name__"), str):  # as TRL's rewards name theirs
        yield from (type(value), object.__getstate__(value))  # its slots too
    elif exports := [name for name in _EXPORTS if hasattr(type(value), name)]:
        yield getattr(value, exports[0])()
    else:  # a library's object counts by its name or its repr, and by the function that it wraps
        text = getattr(value, "__name__", None) or repr(value)
        yield from (
            None if " at 0x" in str(text) else str(text),
            getattr(value, "__wrapped__", getattr(value, "fget", None)),
        )


def _referred_to(function: FunctionType) -> Iterator[Any]:
    """The values of its closure, and of the globals that it or its inner functions read."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        names = (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
        yield from (function.__globals__.get(name) for name in names)
    yield from (cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell))


def _is_users(kind: type) -> bool:
    if kind.__module__ == "__main__":  # in a notebook it has no file, and under a profiler it has the profiler's
        return True
    try:
        return not inspect.getfile(kind).startswith(_LIBRARY_FOLDERS) and not kind.__module__.startswith("spmd_rl.")
    except (TypeError, OSError):  # it is built in
        return False
