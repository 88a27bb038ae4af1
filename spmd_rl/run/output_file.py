"""The output of `generate` or `eval`: whose it is, what is done of it, and making it appear at once."""

import hashlib
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import fsspec
import pyarrow as pa

from spmd_rl.errors import UsageError
from spmd_rl.run.folder import read_record
from spmd_rl.run.identity import Identity, differences
from spmd_rl.run.journal import Journal
from spmd_rl.run.output_rows import write_rows
from spmd_rl.runtime.status import Progress
from spmd_rl.storage import cache_dir, is_url, local_path, publish, write_json

FORMAT_VERSION = 1
OTHER_OUTPUT = "Choose another data.output_path"
_WAYS_ON = f"{OTHER_OUTPUT}, or set data.overwrite=true to replace it"


def work_folder(output: str) -> Path:
    """The journal's folder, beside a local output. Object stores cannot append, so for a URL it is in the cache."""
    if is_url(output):
        return cache_dir() / "outputs" / hashlib.sha256(output.encode()).hexdigest()[:16]
    return local_path(output).with_name(f".{local_path(output).name}.spmd_rl")


def temporary_output(identity: Identity) -> str:
    """A place in the cache for the output of a job that only returns it."""
    return str(cache_dir() / "outputs" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.parquet")


class OutputFile:
    def __init__(self, output: str, progress: Progress, is_temporary: bool = False) -> None:
        self.name = output
        self.is_temporary = is_temporary
        self.folder = work_folder(output)
        self.journal = Journal(self.folder / "journal", progress)
        self._draft = self.folder / "output.tmp"
        try:
            self._system, self._path = fsspec.core.url_to_fs(output)
            is_folder = self._system.isdir(self._path)
        except (OSError, ValueError, ImportError) as error:
            raise UsageError(f"data.output_path: cannot use {output}: {error}") from error
        if is_folder:
            raise UsageError(f"data.output_path: {output} is a folder")

    def is_own(self, system: Any, path: str) -> bool:
        """Whether that file is this output, as an earlier attempt left it."""
        return self._is_same_file(system, path) and (self.folder / "job.json").exists()

    def check_apart_from(self, inputs: Sequence[tuple[Any, str]]) -> None:
        if any(self._is_same_file(system, path) for system, path in inputs):
            raise UsageError(f"data.output_path: {self.name} is also an input. {OTHER_OUTPUT}")

    def open(self, identity: Identity, overwrite: bool) -> dict[str, Any] | None:
        """Takes the output for this job. Returns the stored summary if the same job has finished before."""
        record = read_record(self.folder / "job.json", f"Remove {self.folder} to start again", identity=dict)
        changes = differences(record["identity"], identity) if record else []
        if "size" in record and not changes and self._draft.exists():
            self._deliver()  # a kill came just before this
        exists = self._system.exists(self._path)
        if exists and not changes and "summary" in record and record.get("size") == self._system.size(self._path):
            self.journal.clear()
            if not overwrite:
                return record["summary"]
        if not overwrite and (exists or (changes and not self.journal.is_empty())):
            found = "exists already" if exists else "was begun by another job"
            raise UsageError("\n".join([f"data.output_path: {self.name} {found}.", *changes, _WAYS_ON]))
        if changes or not record:
            self.journal.clear()
        self._record = {"format_version": FORMAT_VERSION, "identity": identity}
        write_json(self.folder / "job.json", self._record)
        return None

    def finish(self, rows: Iterable[dict[str, Any]], schema: pa.Schema | None, summary: dict[str, Any]) -> None:
        with self._draft.open("wb") as file:
            write_rows(file, rows, schema)
        # Noted first, so that after a kill at any point the output is known to be this job's.
        write_json(self.folder / "job.json", self._record | {"size": self._draft.stat().st_size, "summary": summary})
        self._deliver()
        self.journal.clear()

    def remove(self) -> None:
        self._system.rm(self._path)
        shutil.rmtree(self.folder)

    def _deliver(self) -> None:
        if not is_url(self.name):
            publish(self._draft, local_path(self.name))
            return
        parent, _, name = self._path.rpartition("/")
        self._system.makedirs(parent, exist_ok=True)
        self._system.put_file(str(self._draft), f"{parent}/.{name}.tmp")
        self._system.mv(f"{parent}/.{name}.tmp", self._path)
        self._draft.unlink()

    def _is_same_file(self, system: Any, path: str) -> bool:
        if system is not self._system:
            return False
        if is_url(self.name) or not Path(self._path).exists():
            return path == self._path
        return Path(path).samefile(self._path)
