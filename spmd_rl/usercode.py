"""Loads a user's Python file or module, or a function from it."""

import importlib.util
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from spmd_rl.errors import UsageError
from spmd_rl.in_memory import InMemory, was_in_memory
from spmd_rl.user_modules import Sources, is_frozen, name_of_file, read_sources

_PACKAGE = "pkg://"
_INSTEAD_OF_VERL = (
    ". Change the import line to `from spmd_rl import BaseTool, BaseInteraction, ToolResponse`; "
    "OpenAIFunctionToolSchema, function_tool and rollout_trace_op are there too. "
    "verl's own tools and scorers are not here: copy the one you need into your project"
)


def load_function(path: str, name: str, key: str, keywords: Sequence[str] = ()) -> Callable[..., Any]:
    """The function, checked to accept `keywords`. `key` is the config section that names it, for messages."""
    if isinstance(path, InMemory):
        return path.value
    module = load_module(path, f"{key}.path")
    function = getattr(module, name, None)
    if not callable(function):
        found = [n for n, v in vars(module).items() if getattr(v, "__module__", None) == module.__name__]
        raise UsageError(f"{key}.name: {path} has no function {name!r}; it has: {', '.join(found) or 'none'}")
    if keywords:
        check_keywords(function, name, key, keywords)
    return function


def check_keywords(function: Callable[..., Any], name: str, key: str, keywords: Sequence[str]) -> None:
    try:
        inspect.signature(function).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise UsageError(f"{key}: {name} is called with the keywords {', '.join(keywords)}, but: {error}") from error


def describe_function(path: str | None, name: str) -> str:
    return str(path) if isinstance(path, InMemory) else f"{name} in {path}"


def load_module(path: str, key: str) -> ModuleType:
    """Imports a file, or the module that `pkg://name` names."""
    name = _module_name(path)
    if name is None and not (_as_file(path).is_file() or is_frozen(name_of_file(_as_file(path)))):
        if was_in_memory(path):
            raise UsageError(f"{key}: {path} was given to a run in Python, and is not stored. Pass it again")
        raise UsageError(f"{key}: no such file: {path}")
    try:
        return _import_file(_as_file(path)) if name is None else import_by_name(f"{name}:")
    except (Exception, SystemExit) as error:
        raise UsageError(f"{key}: importing {path} failed: {describe_failure(error)}") from error


def source_file(path: str, key: str) -> Path:
    """The file that holds the code. It is not imported, since a reward's code must run only in its workers."""
    if (name := _module_name(path)) is None:
        return _as_file(path)
    _search_current_folder()
    top, *inner = name.split(".")
    spec = importlib.util.find_spec(top) if top else None
    for part in inner:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if not (spec and spec.origin and spec.has_location):
        raise UsageError(f"{key}: found no Python file for {path}")
    return Path(spec.origin)


def sources_of(path: str) -> Sources:
    """The text of a file or module, and of the user's modules that it imports."""
    if name := _module_name(path):
        return read_sources([name], [str(Path.cwd())])
    return read_sources([name_of_file(_as_file(path))], [str(_as_file(path).parent)])


def import_by_name(name: str) -> Any:
    _search_current_folder()
    return pkgutil.resolve_name(name)


def describe_failure(error: BaseException) -> str:
    is_verl = isinstance(error, ImportError) and (error.name or "").partition(".")[0] == "verl"
    hint = ". Is it on PYTHONPATH?" if isinstance(error, ModuleNotFoundError) else ""
    return f"{type(error).__name__}: {error}{_INSTEAD_OF_VERL if is_verl else hint}"


def _search_current_folder() -> None:
    if (here := str(Path.cwd())) not in sys.path:  # `python -m` puts it there, and the `spmd_rl` command does not
        sys.path.append(here)


def _as_file(path: str) -> Path:
    return Path(path.removeprefix("file://")).expanduser().resolve()


def _module_name(path: str) -> str | None:
    return path.removeprefix(_PACKAGE).replace("/", ".") if path.startswith(_PACKAGE) else None


def _import_file(file: Path) -> ModuleType:
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # so that it can import its neighbours
    sys.modules.pop(name_of_file(file), None)  # an earlier job of this process may have had another text
    return importlib.import_module(name_of_file(file))
