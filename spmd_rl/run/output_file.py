"""The output of `generate` or `eval`: whose it is, what is done of it, and making it appear at once."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import fsspec

from spmd_rl.errors import UsageError
from spmd_rl.run.identity import Identity, differences
from spmd_rl.run.journal import Journal
from spmd_rl.storage import cache_dir, is_url, local_path, publish, read_json, write_json

FORMAT_VERSION = 1
OTHER_OUTPUT = "Choose another data.output_path"
_WAYS_ON = f"{OTHER_OUTPUT}, or set data.overwrite=true to replace it"


def work_folder(output: str) -> Path:
    """Hidden beside a local output. Object stores cannot append, so for a URL it is in the cache."""
    if is_url(output):
        return cache_dir() / "outputs" / hashlib.sha256(output.encode()).hexdigest()[:16]
    return local_path(output).with_name(f".{local_path(output).name}.spmd_rl")


class OutputFile:
    def __init__(self, output: str, inputs: Sequence[tuple[Any, str]]) -> None:
        """`inputs` holds (file system, path) of the files that are being read."""
        self.name, self.folder = output, work_folder(output)
        self.journal = Journal(self.folder / "journal")
        try:
            self._system, self._path = fsspec.core.url_to_fs(output)
            is_folder = self._system.isdir(self._path)
        except (OSError, ValueError, ImportError) as error:
            raise UsageError(f"data.output_path: cannot use {output}: {error}") from error
        if is_folder:
            raise UsageError(f"data.output_path: {output} is a folder")
        if any(system is self._system and self._is_same_file(path) for system, path in inputs):
            raise UsageError(f"data.output_path: {output} is also an input. {OTHER_OUTPUT}")

    def open(self, identity: Identity, overwrite: bool) -> dict[str, Any] | None:
        """Returns the summary stored with the output if this very job has finished before."""
        record = read_json(self.folder / "job.json") or {}
        changes = differences(record["identity"], identity) if record else []
        exists = self._system.exists(self._path)
        if exists and not changes and record.get("size") == self._system.size(self._path):
            self.journal.clear()
            return record["summary"]
        if not overwrite and (exists or (changes and not self.journal.is_empty())):
            found = "exists already" if exists else "was begun by another job"
            raise UsageError("\n".join([f"data.output_path: {self.name} {found}.", *changes, _WAYS_ON]))
        if changes or not record:
            self.journal.clear()
        self._record = {"format_version": FORMAT_VERSION, "identity": identity}
        write_json(self.folder / "job.json", self._record)
        return None

    def finish(self, write: Callable[[IO[bytes]], None], summary: dict[str, Any]) -> None:
        draft = self.folder / "output.tmp"
        with draft.open("wb") as file:
            write(file)
        # Noted first, so that after a kill at any point the output is known to be this job's.
        write_json(self.folder / "job.json", self._record | {"size": draft.stat().st_size, "summary": summary})
        if is_url(self.name):
            self._upload(draft)
        else:
            publish(draft, local_path(self.name))
        self.journal.clear()

    def _upload(self, draft: Path) -> None:
        parent, _, name = self._path.rpartition("/")
        self._system.makedirs(parent, exist_ok=True)
        self._system.put_file(str(draft), f"{parent}/.{name}.tmp")
        self._system.mv(f"{parent}/.{name}.tmp", self._path)
        draft.unlink()

    def _is_same_file(self, path: str) -> bool:
        if is_url(self.name) or not Path(self._path).exists():
            return path == self._path
        return Path(path).samefile(self._path)
