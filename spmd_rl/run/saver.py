"""Writes checkpoints in the background. Training waits only for the copy to host memory."""

import contextlib
import errno
import json
import shutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

from spmd_rl.errors import RunError
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.rendezvous import new_host_group
from spmd_rl.run.checkpoint import CARRIED_FOLDER, MANIFEST, METADATA_FOLDER, list_checkpoints, manifest_for
from spmd_rl.runtime.host_memory import zeros_on_host
from spmd_rl.runtime.status import status
from spmd_rl.storage import publish, remove_folder, write_json

_LOW_SPACE_BYTES = 64 << 20


class CheckpointSaver:
    def __init__(self, parent: Path, keep: int | None, ranks: Ranks, save_metadata: Callable[[Path], None]) -> None:
        self._parent, self._keep, self._ranks, self._save_metadata = parent, keep, ranks, save_metadata
        self._group = new_host_group()
        self._host_copy: dict[str, Any] | None = None  # kept, and pinned: later saves are one quick transfer
        self._writer: threading.Thread | None = None
        self._staged: tuple[dict[str, Any], dict[str, Any]] | None = None

    def stage(self, tensors: dict[str, Any], state: dict[str, Any], carried: list[Any]) -> None:
        """Copies the tensors aside, once the checkpoint before is on disk. `carried` has this rank's open groups."""
        self.wait()
        if self._host_copy is None:
            self._host_copy = tree_map(zeros_on_host, tensors)
        with torch.no_grad():
            tree_map(lambda host, live: _local(host).copy_(_local(live)), self._host_copy, tensors)
        self._staged = self._host_copy, state
        if carried:
            write_json(self._draft(state["step"]) / CARRIED_FOLDER / f"{carried[0]['draw']}.json", carried, indent=None)
        if self._ranks.rank == 0:
            self._save_metadata(self._draft(state["step"]) / METADATA_FOLDER)

    def write_staged(self) -> None:
        """Returns at once. A failure ends the job from the writer's thread."""
        if self._staged:
            self._writer = threading.Thread(target=self._write, args=self._staged, name="checkpoint", daemon=True)
            self._writer.start()
            self._staged = None

    def wait(self) -> None:
        written = -1
        while self._writer and self._writer.is_alive():
            self._writer.join(1)
            if written != (written := self._bytes_written()):
                status.progress()

    def _draft(self, step: int) -> Path:
        return self._parent / f".step_{step}.tmp"

    def _write(self, tensors: dict[str, Any], state: dict[str, Any]) -> None:
        draft = self._draft(state["step"])
        try:
            # The tensors are on the host already; copying ahead would make this thread use the GPU.
            writer = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)
            dcp.save(tensors, storage_writer=writer, process_group=self._group)
            if self._ranks.rank == 0:
                self._commit(draft, state)
        except (dcp.CheckpointException, OSError) as error:
            raise self._give_up(draft, error) from error
        dist.barrier(self._group)

    def _commit(self, draft: Path, state: dict[str, Any]) -> None:
        (draft / MANIFEST).write_text(json.dumps(manifest_for(draft, state), indent=1))
        publish(draft, self._parent / f"step_{state['step']}")
        for old in list_checkpoints(self._parent)[: -self._keep] if self._keep else ():
            remove_folder(old)

    def _give_up(self, draft: Path, error: BaseException) -> RunError:
        rank, cause = self._ranks.rank, error
        is_full = shutil.disk_usage(self._parent).free < _LOW_SPACE_BYTES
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
