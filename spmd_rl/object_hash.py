"""A hash of what a Python object means: its code and values, and not where it stands. The same in any process."""

import dis
import hashlib
import inspect
import re
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sized
from functools import cached_property, partial, partialmethod, singledispatchmethod
from string import Template
from types import BuiltinMethodType, CodeType, FunctionType, SimpleNamespace
from typing import Any

_LIBRARY_FOLDERS = (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")
_SPECIAL = {"__init__", "__post_init__", "__call__", "__eq__", "__lt__", "__str__", "__missing__", "__len__"}
_SPECIAL |= {"__getitem__", "__contains__", "__iter__", "__annotations__", "__pydantic_fields__"}
_WEIGHTS_READ = 1024  # of each tensor of a network, which may be a large model
_EXPORTS = ("to_pylist", "to_dict", "tolist")  # of arrays and tables, whose repr leaves out most of the rows


def object_hash(value: Any) -> str:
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
    if isinstance(value, dict | list | tuple) and type(value) not in (dict, list, tuple) and _is_users(type(value)):
        yield type(value)
    if isinstance(value, Mapping):
        yield from (*value.items(), getattr(value, "default_factory", None))
    elif isinstance(value, list | tuple | set | frozenset):
        yield from value if isinstance(value, list | tuple) else sorted(value, key=repr)
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_consts, value.co_names, value.co_varnames)
    elif _is_users_function(value):
        yield from (value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), *_referred_to(value))
    elif isinstance(value, FunctionType) and "dispatch" in vars(value) and _is_users_function(inspect.unwrap(value)):
        yield vars(value).get("registry")  # of `singledispatch`. A library's own grows with each import
    elif isinstance(value, singledispatchmethod):
        yield value.dispatcher
    elif isinstance(value, partial | partialmethod):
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
    elif isinstance(value, BuiltinMethodType) and isinstance(value.__self__, re.Pattern | str | dict):
        yield from (value.__name__, value.__self__)
    elif isinstance(value, type) and _is_users(value):
        yield from (
            value.__bases__,
            {name: each for name, each in vars(value).items() if name in _SPECIAL or not name.startswith("__")},
        )
    elif _is_users(type(value)) or isinstance(vars(type(value)).get("__name__"), str):  # as TRL's rewards name theirs
        yield from (type(value), object.__getstate__(value))  # its slots too
    else:
        yield from _parts_of_library_object(value)


def _parts_of_library_object(value: Any) -> Iterator[Any]:
    """The contents of an array, a table or a network. Any other counts by its name or repr, and by what it wraps."""
    kinds = {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(value).__mro__}
    if "torch.Tensor" in kinds:
        yield (value.float() if value.is_floating_point() else value).numpy(force=True)
    elif "torch.Module" in kinds:
        weights = (each for each in value.parameters() if type(each).__name__ == "Parameter" and not each.is_meta)
        yield from (repr(value), *(each.flatten()[:_WEIGHTS_READ] for each in weights))
    elif "numpy.vectorize" in kinds:
        yield from (value.pyfunc, value.otypes)
    elif "pydantic.FieldInfo" in kinds:
        yield from (value.default, value.metadata)
    elif "numpy.ndarray" in kinds and not value.dtype.hasobject:
        yield from (value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).digest())
    elif kinds & {"pandas.DataFrame", "pandas.Series"}:  # whose `to_dict` keeps one row for each label
        yield from (*map(list, value.axes), value.to_numpy().tolist())
    elif isinstance(value, Sized) and (exports := [name for name in _EXPORTS if hasattr(type(value), name)]):
        yield getattr(value, exports[0])()
    elif kinds & {"datasets.Column", "collections.deque"}:
        yield list(value)
    else:
        text = getattr(value, "__name__", None) or repr(value)
        yield None if " at 0x" in str(text) else str(text)
        yield getattr(value, "__wrapped__", getattr(value, "fget", None))


def _referred_to(function: FunctionType) -> Iterator[Any]:
    """The values of its closure, and of the globals that it or its inner functions read."""
    codes = [function.__code__]
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        names = (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
        yield from (function.__globals__.get(name) for name in names)
    yield from (cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell))


def _is_users_function(value: Any) -> bool:
    return isinstance(value, FunctionType) and not value.__code__.co_filename.startswith(_LIBRARY_FOLDERS)


def _is_users(kind: type) -> bool:
    if kind.__module__ == "__main__":  # in a notebook it has no file, and under a profiler it has the profiler's
        return True
    try:
        return not inspect.getfile(kind).startswith(_LIBRARY_FOLDERS) and not kind.__module__.startswith("spmd_rl.")
    except (TypeError, OSError):  # it is built in
        return False
