"""What `train` and `sft` both check and decide before any weights load."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any

from spmd_rl.algorithms.choice import Algorithm
from spmd_rl.balance import ceildiv
from spmd_rl.config.schema import Config
from spmd_rl.data.order import index_of_draw
from spmd_rl.data.prompts import PromptSet
from spmd_rl.data.table import Table
from spmd_rl.engine.models import Sources
from spmd_rl.errors import UsageError
from spmd_rl.jobs.inputs import check_budget, total_limit
from spmd_rl.models.instantiate import skeleton, trained_tensors, with_value_head
from spmd_rl.models.lora import add_adapters
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.topology import Topology
from spmd_rl.run.folder import RunFolder
from spmd_rl.run.identity import Identity, identity_of
from spmd_rl.run.loggers import installed_loggers
from spmd_rl.run.resume import NEW_FOLDER, Start, find_start
from spmd_rl.storage import require_writable
from spmd_rl.types import Prompt


class RunPlan(ABC):
    command: str

    def __init__(self, config: Config, ranks: Ranks, layout: ParallelDims, dry_run: bool = False) -> None:
        """A dry run need not have the ranks that its layout is meant for."""
        self.config, self.ranks, self.folder = config, ranks, RunFolder.of(config.trainer)
        data = config.data
        train_table = Table(data.train_files, "data.train_files", data)
        val_table = Table(data.val_files, "data.val_files", data) if data.val_files else None
        self.source = ModelSource(config.model)
        self.longest = total_limit(config, self.source, data.max_response_length)
        self.sources, self.algorithm = Sources.of(config, self.source, self.longest), Algorithm(config)
        if config.model.lora_rank:
            self._shapes()  # checks the adapters' settings
        layout.check_models(*(source.text_config for source in self.sources.each()))
        self.topology = Topology(ranks, ParallelDims(ranks.size) if dry_run else layout)
        check_budget(config, self.longest)
        self._check_folders()
        self.loggers = installed_loggers(config.trainer.logger)
        self._prepare()
        self.prompts = self._load(train_table)
        self.val_prompts = self._load(val_table) if val_table else None
        draws = config.trainer.total_epochs * len(self.prompts)
        self.total_steps = config.trainer.total_training_steps or ceildiv(draws, data.train_batch_size)
        for source in self.sources.each():
            source.fetch_weights()

    @abstractmethod
    def _prepare(self) -> None:
        """Makes the command's own checks, and what `_load` needs."""

    @abstractmethod
    def _load(self, table: Table) -> PromptSet: ...

    @abstractmethod
    def _describe_work(self) -> list[str]: ...

    @cached_property
    def identity(self) -> Identity:
        """All ranks must first ask for it together."""
        return self.ranks.on_first(self._identity)

    def find_start(self) -> Start:
        trainer, identity = self.config.trainer, self.identity
        start = self.ranks.on_first(lambda: find_start(self.folder, trainer, identity, self.total_steps))
        if start.checkpoint and start.checkpoint.state["identity"] != identity:
            start.checkpoint.check_fits(self._shapes())
        return start

    def prompt_of(self, draw: int) -> Prompt:
        return self.prompts[index_of_draw(draw, len(self.prompts), self.config.trainer.seed, self.config.data.shuffle)]

    def trace_file(self, step: int) -> Path | None:
        return self.folder.trace(step, self.ranks.rank) if step in self.config.trainer.profile_steps else None

    def describe(self, start: Start) -> str:
        beginning = f"goes on after step {start.step}" if start.checkpoint else "new"
        adapters = f", with LoRA of rank {rank}" if (rank := self.config.model.lora_rank) else ""
        lines = [
            f"model: {self.source.name} ({self.source.config.model_type}){adapters}",
            *(f"{role}: {source.name}" for role in ("critic", "teacher") if (source := getattr(self.sources, role))),
            f"ranks: {self.ranks.size} on {self.ranks.device.type}{self.topology.dims.describe()}",
            *self._describe_work(),
            f"run folder: {self.folder.path} ({'finished' if start.is_finished else beginning})",
        ]
        return "\n".join(lines)

    def _shapes(self) -> dict[str, dict[str, Any]]:
        """The weights of this run's checkpoints, without memory, by how their names begin."""
        trusts, critic = self.source.trust_remote_code, self.sources.critic
        shapes = {"model.": trained_tensors(add_adapters(skeleton(self.source.config, trusts), self.config.model))}
        if critic:
            shapes["critic.model."] = trained_tensors(with_value_head(skeleton(critic.config, trusts)))
        return shapes

    def _check_folders(self) -> None:
        require_writable(self.folder.path, "trainer.default_local_dir")
        for name in ("rollout_data_dir", "validation_data_dir"):
            if path := getattr(self.config.trainer, name):
                require_writable(Path(path).expanduser(), f"trainer.{name}")
        for source in self.sources.each():
            if any(source.folder.resolve().is_relative_to(path.resolve()) for path in self.folder.contents()):
                raise UsageError(f"{source.key} lies where this run writes, in {self.folder.path}. {NEW_FOLDER}")

    def _identity(self) -> Identity:
        optims = self.config.actor.optim, self.config.critic.optim
        follows_total = any(optim.lr_scheduler_type != "constant" or optim.lr_warmup_steps_ratio for optim in optims)
        models = dict.fromkeys(("model.path", "critic.model.path", "distillation.teacher_path"))
        models |= {source.key: source.fingerprint() for source in self.sources.each()}
        contents = {
            "command": self.command,
            **{f"content of {key}": content for key, content in models.items()},
            "content of data.train_files": self.prompts.table.fingerprint(),
            "steps of the learning-rate schedule": self.total_steps if follows_total else None,
        }
        return identity_of(self.config, ("",), contents)
