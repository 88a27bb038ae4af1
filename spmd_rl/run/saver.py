"""Writes checkpoints in the background. A GPU copies its tensors to host memory beside the next rollout."""

import contextlib
import errno
import shutil
import threading
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

from spmd_rl.errors import RunError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.run.checkpoint import list_checkpoints
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.manifest import Checksums, checksum, write_manifest
from spmd_rl.runtime.host_memory import zeros_on_host
from spmd_rl.storage import publish, remove_folder

_LOW_SPACE_BYTES = 64 << 20


class CheckpointSaver:
    def __init__(self, folder: RunFolder, keep: int | None, ranks: Ranks) -> None:
        self._folder = folder
        self._parent = folder.checkpoints
        self._keep = keep
        self._ranks = ranks
        self._group = ranks.new_host_group()
        self._chunks_read = ranks.counter()  # for checksums, by all ranks
        self._host_copy: dict[str, Any] | None = None  # kept, and pinned: later saves are one quick transfer
        self._copied = torch.cuda.Event(blocking=True) if ranks.device.type == "cuda" else None
        self._writer: threading.Thread | None = None
        self._is_copy_free = threading.Event()
        self._has_failed = False
        self._staged: tuple[dict[str, Any], dict[str, Any]] | None = None
        self.own_files: list[Path] = []  # what this rank has added to the staged checkpoint, beside its tensors

    def reserve(self, tensors: dict[str, Any]) -> dict[str, Any]:
        """The host's copy of the tensors, which is made once."""
        if self._host_copy is None:
            self._host_copy = tree_map(zeros_on_host, tensors)
        return self._host_copy

    def stage(self, tensors: dict[str, Any], state: dict[str, Any]) -> Path:
        """Copies the tensors aside, once the last ones are on disk. Returns the folder for its other files."""
        self.wait(until=self._is_copy_free)
        host_copy = self.reserve(tensors)
        with torch.no_grad():  # the next update changes them on the same stream, and so after these copies
            tree_map(lambda host, live: _local(host).copy_(_local(live), non_blocking=True), host_copy, tensors)
        if self._copied:
            self._copied.record()
        self._staged = host_copy, state
        return self._draft(state["step"])

    def write_staged(self) -> None:
        """Starts to write, and returns at once. A failure ends the job from the writer's thread."""
        if self._staged:
            self._is_copy_free.clear()
            work = *self._staged, self.own_files, self._writer
            self._writer = threading.Thread(target=self._write, args=work, name="checkpoint", daemon=True)
            self._writer.start()
            self._staged = None

    def wait(self, until: threading.Event | None = None) -> None:
        """Returns when all checkpoints are whole, or earlier on that event."""
        done = -1
        while self._writer and self._writer.is_alive() and not (until and until.is_set()):
            (until.wait if until else self._writer.join)(1)
            if done != (done := self._bytes_written() + self._chunks_read.add(0)):
                self._ranks.status.progress()

    def close(self) -> None:
        """Lets a checkpoint that is being written finish, even if the job has failed."""
        if self._writer:
            self._writer.join()

    def _draft(self, step: int) -> Path:
        return self._parent / f".step_{step}.tmp"

    def _write(
        self, tensors: dict[str, Any], state: dict[str, Any], own_files: list[Path], before: threading.Thread | None
    ) -> None:
        """`before` may still be taking its checksums, which training does not wait for."""
        if before:
            before.join()
        if self._has_failed:
            return
        draft = self._draft(state["step"])
        try:
            if self._copied:
                self._copied.synchronize()
            # The tensors are on the host now; copying ahead would make this thread use the GPU.
            writer = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)
            dcp.save(tensors, storage_writer=writer, process_group=self._group)
            self._is_copy_free.set()
            checksums = self._gather_checksums(draft, own_files)
            if self._ranks.rank == 0:
                self._commit(draft, state, checksums)
            dist.barrier(self._group)
        except (dcp.CheckpointException, OSError) as error:
            self._fail(self._folder.loss() or self._give_up(draft, error))
        except Exception as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._has_failed = True
        self._ranks.status.fail(error)

    def _gather_checksums(self, draft: Path, own_files: list[Path]) -> Checksums:
        """Each rank reads the files that it wrote, which its node still has in memory. Rank 0 gets all checksums."""
        files = [*draft.glob(f"__{self._ranks.rank}_*.distcp"), *own_files]
        own = {str(path.relative_to(draft)): checksum(path, self._note_chunk) for path in files}
        parts: list[Any] = [{}] * self._ranks.size
        dist.gather_object(own, parts if self._ranks.rank == 0 else None, group=self._group)
        return {name: value for part in parts for name, value in part.items()}

    def _note_chunk(self) -> None:
        self._chunks_read.add(1)

    def _commit(self, draft: Path, state: dict[str, Any], checksums: Checksums) -> None:
        self._folder.require_present()  # or the checkpoint may lack the files that were written first
        write_manifest(draft, state, checksums, self._note_chunk)
        publish(draft, self._parent / f"step_{state['step']}")
        for old in list_checkpoints(self._parent)[: -self._keep] if self._keep else ():
            remove_folder(old)

    def _give_up(self, draft: Path, error: BaseException) -> RunError:
        rank = self._ranks.rank
        cause = error
        is_full = shutil.disk_usage(self._folder.path).free < _LOW_SPACE_BYTES
        if isinstance(error, dcp.CheckpointException):  # raised on all ranks
            rank, (cause, _) = min(error.failures.items())
            dist.barrier(self._group)  # all have looked at the disk before any frees it
        # torch may report a full disk as an unexpected position in its zip file.
        is_full = is_full or getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        shutil.rmtree(draft, ignore_errors=True)
        reason = "the disk is full" if is_full else f"{type(cause).__name__}: {cause}"
        kept = list_checkpoints(self._parent)
        fallback = f"{kept[-1]} is whole, and the same command goes on from it" if kept else "There is none before it"
        return RunError(f"rank {rank} could not write a checkpoint in {self._parent}: {reason}. {fallback}")

    def _bytes_written(self) -> int:
        with contextlib.suppress(OSError):  # the draft may be renamed under us
            return sum(path.stat().st_size for path in self._parent.glob(".step_*.tmp/*"))
        return 0


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
