"""Objects that the Python API is given in place of files, and how a resume tells whether they have changed."""

import inspect
import io
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache
from typing import Any

import cloudpickle

from spmd_rl.errors import UsageError
from spmd_rl.object_hash import object_hash

# A job may itself change an episode's or a source's state. From that state to the fingerprint before the job.
_BEFORE_A_JOB: dict[tuple[str, int], str] = {}
_CachedFunction = type(cache(len))


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """`lru_cache` pickles its function by name, and a worker has no `__main__` to find that in."""
        if isinstance(value, _CachedFunction) and value.__module__ == "__main__":
            return _cached, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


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
        _Pickler(buffer := io.BytesIO()).dump(self.value)
        return buffer.getvalue()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the value's code, and of the values that the code refers to."""
        state = _state(self.value)
        return _BEFORE_A_JOB.get(state, state[0])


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
                _BEFORE_A_JOB[state := _state(held.value)] = held.fingerprint
                if state[1]:  # or another source could take its id
                    weakref.finalize(held.value, _BEFORE_A_JOB.pop, state, None)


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


def _state(value: Any) -> tuple[str, int]:
    """An object may be made again over the same globals. But a new source in an old one's last state is another."""
    has_state = not callable(value) and hasattr(value, "state_dict") and value.state_dict()
    return object_hash(value), id(value) if has_state else 0


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Callable[..., Any]:
    return lru_cache(**parameters)(function)


def _unpickled(name: str, pickled: bytes) -> InMemory:
    return InMemory(name, pickle.loads(pickled))
