"""The text of a user's modules: which of them some code imports, and how a process is held to that text."""

import ast
import contextlib
import hashlib
import linecache
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.resources.readers import FileReader
from importlib.util import decode_source, find_spec, resolve_name, spec_from_file_location
from pathlib import Path
from typing import Any, NamedTuple, cast

# A user's file is imported as a submodule of this one, whose name spells its path.
# So a child that `multiprocessing` spawns can import it by that name too.
__path__: list[str] = []
_FILE_PREFIX = f"{__name__}.file_"
_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).parent.resolve())
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}


class Source(NamedTuple):
    file: str
    text: bytes


Sources = dict[str, Source]  # by the module's name
_frozen: Sources = {}


def name_of_file(file: Path) -> str:
    return _FILE_PREFIX + bytes(file).hex()


def freeze(sources: Sources) -> None:
    """From now on this process imports these modules from this text, whatever becomes of their files."""
    _frozen.update(sources)
    for file, text in sources.values():
        with contextlib.suppress(SyntaxError, ValueError):  # its import will report that
            linecache.cache[file] = len(text), None, decode_source(text).splitlines(keepends=True), file


def is_frozen(name: str) -> bool:
    return name in _frozen


def read_sources(names: Iterable[str], folders: Sequence[str] = ()) -> Sources:
    """The user's modules among `names`, and all that they import, also inside functions. It runs none of them.

    Modules are looked for on `sys.path`, and then in `folders`. Installed packages are left out.
    """
    sources: Sources = {}
    seen = set()
    waiting = list(names)
    while waiting:
        if not (name := waiting.pop()) or name in seen:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        file = _file_of(name, folders)
        if file and file.is_file() and (name.startswith(_FILE_PREFIX) or _is_users(file)):
            sources[name] = Source(str(file), file.read_bytes())
            waiting += _imported_names(name, sources[name])
    return sources


def fingerprint_sources(sources: Sources) -> str:
    """A hash of the texts alone, so that moved files are no difference."""
    digests = sorted({hashlib.sha256(source.text).digest() for source in sources.values()})
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def _file_of(name: str, folders: Sequence[str]) -> Path | None:
    if name.startswith(_FILE_PREFIX):
        return _spelled_file(name)
    names = getattr(sys.modules.get(name), "__dict__", {})
    if name in sys.modules and names.get("__name__") in (name, None):  # or it has put another module in its place
        file = names.get("__file__")
        return Path(file) if isinstance(file, str) and file.endswith(".py") else None
    top, *inner = name.split(".")
    spec = getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
    if not spec or spec.name != top:
        spec = PathFinder.find_spec(top, [*sys.path, *folders])
    for part in inner:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def _spelled_file(name: str) -> Path:
    return Path(bytes.fromhex(name.removeprefix(_FILE_PREFIX)).decode(errors="surrogateescape"))


def _is_users(file: Path) -> bool:
    return _PACKAGE_FOLDERS.isdisjoint(file.parts) and not any(map(file.resolve().is_relative_to, _NOT_THE_USERS))


def _imported_names(name: str, source: Source) -> Iterator[str]:
    """What its import statements name. `from a import b` gives `a.b`, which may be a module."""
    package = name if Path(source.file).name == "__init__.py" else name.rpartition(".")[0]
    try:
        tree = ast.parse(source.text, source.file)
    except (SyntaxError, ValueError):  # its import will report that
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in node.names)


class _Loader(SourceLoader):
    """Compiles a module's text, and never reads cached bytecode, which could be of another text."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.path = source.file

    def get_resource_reader(self, fullname: str) -> FileReader:
        return FileReader(cast(Any, self))

    def get_filename(self, fullname: str) -> str:
        return self._source.file

    def get_data(self, path: str) -> bytes:
        return self._source.text if path == self._source.file else Path(path).read_bytes()


class _Finder:
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        source = _frozen.get(fullname)
        if source is None and fullname.startswith(_FILE_PREFIX):
            file = _spelled_file(fullname)
            source = Source(str(file), file.read_bytes())
        return spec_from_file_location(fullname, source.file, loader=_Loader(source)) if source else None


sys.meta_path.insert(0, _Finder())
