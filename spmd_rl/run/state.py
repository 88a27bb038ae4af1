"""What a run keeps: saves it to checkpoints, restores it from one, and exports the policy."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from spmd_rl.console import warn
from spmd_rl.data.in_memory import pickled_state
from spmd_rl.engine.updater import Updater
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.topology import Topology
from spmd_rl.rollout.collector import Collector
from spmd_rl.run.checkpoint import METADATA_FOLDER, Checkpoint
from spmd_rl.run.export import export_model, save_metadata
from spmd_rl.run.identity import TRAINING_TASKS, Identity
from spmd_rl.run.open_groups import read_open_groups, write_open_groups
from spmd_rl.run.saver import CheckpointSaver
from spmd_rl.types import Group, TaskSource

_SOURCE_STATE = "task_source.pkl"


class Draws:
    """The position of a job that samples nothing."""

    draws = 0

    def open_groups(self) -> list[Group]:
        return []

    def restore(self, groups: list[Group]) -> None:
        """Ignores the open groups that a checkpoint of `train` may hold."""


Position = Collector | Draws  # how far the draws have got


@dataclass
class RunState:
    trained: Updater | None  # a rank that only samples has none
    position: Position
    tasks: TaskSource
    source: ModelSource
    identity: Identity
    topology: Topology
    saver: CheckpointSaver

    def reserve_host_memory(self) -> None:
        """Takes what checkpoints need. On a node with too little, the first would lose every step before it."""
        with self.topology.world.status.phase("reserve_host_memory"):
            self.saver.reserve(self.trained.tensor_state() if self.trained else {})

    def stage(self, step: int) -> None:
        """Copies the state aside. `saver.write_staged` then writes it in the background."""
        ranks = self.topology.world
        counters = self.trained.counters() if self.trained else {}
        state = {"step": step, "draws": self.position.draws, **counters, "identity": self.identity}
        with ranks.status.phase("save_checkpoint"):
            draft = self.saver.stage(self.trained.tensor_state() if self.trained else {}, state)
            self.saver.own_files = write_open_groups(draft, self.position.open_groups())
            if self.trained and ranks.rank == 0:
                policy = self.trained.policy
                save_metadata(draft / METADATA_FOLDER, self.source, policy.model, policy.dtype)
                if source_state := self.tasks.state_dict():
                    (draft / _SOURCE_STATE).write_bytes(pickled_state(source_state))

    def restore(self, checkpoint: Checkpoint) -> None:
        topology = self.topology
        tensors = self.trained.tensor_state() if self.trained else {}
        if "critic" not in checkpoint.state and tensors.pop("critic", None):
            warn("the checkpoint has no critic, so a new one starts")
        with topology.world.status.phase("load_checkpoint"):
            checkpoint.load_into(tensors, topology.world.control)
        if self.trained:
            self.trained.restore_counters(checkpoint.state)
        if (file := checkpoint.folder / _SOURCE_STATE).exists():
            self.tasks.load_state_dict(pickle.loads(file.read_bytes()))
        self.position.draws = checkpoint.state["draws"]
        if topology.takes_prompts:
            share = slice(topology.engine_number, None, topology.dims.engines)
            redraws = checkpoint.state["identity"][TRAINING_TASKS] != self.identity[TRAINING_TASKS]
            self.position.restore(read_open_groups(checkpoint.folder, share, self.tasks.get, redraws))

    def export(self, folder: Path, **note: Any) -> None:
        if not self.trained:
            return
        policy = self.trained.policy
        ranks = policy.trainers.everyone
        with ranks.status.phase("export"):
            adapters = policy.adapters()
            export_model(folder, policy.named_weights(), adapters, self.source, policy.model, policy.dtype, note, ranks)
