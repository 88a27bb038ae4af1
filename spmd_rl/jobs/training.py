"""What `train` and `sft` share: checks before any weights load, the run folder, the trainer and its checkpoints."""

from abc import ABC, abstractmethod
from dataclasses import asdict
from functools import cache, partial

from spmd_rl.algorithms.estimator import AdvantageEstimator
from spmd_rl.balance.distribute import Balancer
from spmd_rl.balance.workload import Workload
from spmd_rl.config.load import dump_config
from spmd_rl.config.schema import Config
from spmd_rl.console import say
from spmd_rl.data.load import open_tasks, open_training_tasks, total_steps
from spmd_rl.data.rows import TaskReader, Tokeniser
from spmd_rl.data.tasks import TableSource
from spmd_rl.engine.compiling import reporting_compilation
from spmd_rl.engine.memory.budget import measure_activations, token_budget
from spmd_rl.engine.rules import check_installed
from spmd_rl.jobs.images import settle_images
from spmd_rl.jobs.parts import build_updater, open_models
from spmd_rl.models.instantiate import checkpoint_shapes
from spmd_rl.models.vision import FAMILIES
from spmd_rl.parallel.devices import check_fp8_hardware
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.parallel.topology import Topology
from spmd_rl.run.claim import claim_folder
from spmd_rl.run.folder import NEW_FOLDER, RunFolder, check_folders
from spmd_rl.run.health import Health
from spmd_rl.run.identity import run_identity
from spmd_rl.run.loggers import Loggers, installed_loggers
from spmd_rl.run.manifest import on_first_with_verify
from spmd_rl.run.recorder import Recorder, Validation
from spmd_rl.run.resume import Start, find_start, prepare_folder
from spmd_rl.run.saver import CheckpointSaver
from spmd_rl.run.state import Position, RunState


class TrainingJob(ABC):
    """Making one checks all that needs no weights. It hands each part what that needs, and is itself given to none."""

    command: str
    estimator: AdvantageEstimator | None = None
    engine_name: str = ""  # `sft` has none
    val_note: str = ""  # what else makes a validation's merit differ from an earlier one's on the same rows
    position: Position

    def __init__(self, config: Config, ranks: Ranks, dims: ParallelDims, dry_run: bool = False) -> None:
        self.config = config
        self.ranks = ranks
        self.reward_code: dict[str, str] = {}
        self.folder = RunFolder.of(config.trainer)
        check_installed({"actor": config.actor.optim, "critic": config.critic.optim})
        if config.actor.fp8 and not dry_run:
            check_fp8_hardware(ranks.device, "actor.fp8")
        self.sources = open_models(config)
        self._can_see = self.sources.policy.config.model_type in FAMILIES
        if config.model.lora_rank and not self._can_see:
            checkpoint_shapes(self.sources, config.model)  # checks the adapters' settings
        dims.check_models(*(source.spec for source in self.sources.each()))
        self.topology = Topology(ranks, ParallelDims(ranks.size) if dry_run else dims)  # `check` may run anywhere
        check_folders(config.trainer, {source.key: source.folder for source in self.sources.each()})
        self.loggers = installed_loggers(config.trainer.logger)

    @abstractmethod
    def describe_work(self) -> list[str]: ...

    def start(self, step: int) -> None:
        """Loads the trainer, and starts the job's own parts."""
        self.load_trainer()

    def sync_weights(self, version: int) -> None:  # noqa: B027
        """Gives any engine the trainer's weights."""

    @abstractmethod
    def step(self, step: int) -> dict[str, float]: ...

    @abstractmethod
    def validate(self, step: int) -> tuple[dict[str, float], float | None]: ...

    def open_tasks(self, reader: TaskReader, val_reader: TaskReader, tokeniser: Tokeniser) -> None:
        data = self.config.data
        self.tasks = open_training_tasks(reader, tokeniser, self.ranks, self.config.trainer.seed)
        self.val_tasks = None
        if data.val_files:
            self.val_tasks = open_tasks(data.val_files, "data.val_files", val_reader, tokeniser, self.ranks, seed=0)
            if isinstance(self.tasks, TableSource):
                self.val_tasks.warn_of_overlap(self.tasks)
        settle_images(self.config, self.sources.each(), self.engine_name, self.ranks)
        if self.config.model.lora_rank and self._can_see:  # only now is it known whether the model has its tower
            checkpoint_shapes(self.sources, self.config.model)
        self.total_steps = total_steps(self.config.trainer, self.tasks.size, data.train_batch_size)

    def find_start(self) -> Start:
        with self.ranks.status.waiting():
            for source in self.sources.each():
                source.fetch_weights()
        run = self.config, self.command, self.sources, self.tasks.fingerprint, self.total_steps
        self.identity = self.ranks.on_first(lambda: run_identity(*run, self.reward_code))
        trainer = self.config.trainer
        start = on_first_with_verify(
            self.ranks, partial(find_start, self.folder, trainer, self.identity, self.total_steps)
        )
        if start.checkpoint and start.checkpoint.state["identity"] != self.identity:
            start.checkpoint.check_optimizers(self.identity, bool(self.sources.policy.sees))
            start.checkpoint.check_fits(checkpoint_shapes(self.sources, self.config.model))
        return start

    def describe(self, start: Start) -> str:
        ranks = f"ranks: {self.ranks.size} on {self.ranks.device.type}{self.topology.dims.describe()}"
        folder = f"run folder: {self.folder.path} ({start.describe()})"
        return "\n".join([*self.sources.describe(self.config.model.lora_rank), ranks, *self.describe_work(), folder])

    def run(self) -> RunFolder:
        with claim_folder(self.folder.path, self.ranks, NEW_FOLDER):
            if (start := self.find_start()).is_finished:
                say(f"this run has finished already; its model is in {self.folder.model}")
                return self.folder
            say(self.describe(start))
            with self.ranks.status.waiting():  # samples that are set aside may move to another file system
                self.ranks.on_first(lambda: prepare_folder(self.folder, start, self.identity, dump_config(self.config)))
            with self.folder.explaining_loss():
                self.start(start.step)
                self._recorder(start).fit(reporting_compilation()(self.step), start.checkpoint)
        return self.folder

    def load_trainer(self) -> None:
        config = self.config
        self.updater = None  # a rank that only samples has none
        if trainers := self.topology.trainers:
            with self.ranks.status.phase("load_model"):
                self.updater = build_updater(config, self.sources, trainers, self.estimator, self.total_steps)
        models = self.updater.models if self.updater else []
        activations = measure_activations(config.actor, models, self.sources.max_length, self.ranks)
        packs = self.ranks.on_first(lambda: not any(model.packing_obstacle for model in models))
        budget = cache(partial(token_budget, config.actor, activations, self.sources.max_length, self.ranks))
        workload = Workload.of_model(self.sources.policy.spec)
        self.balancer = Balancer(self.ranks, self.topology.dims, workload, budget, config.actor.share_prefix, packs)

    def _recorder(self, start: Start) -> Recorder:
        trainer = self.config.trainer
        saver = CheckpointSaver(self.folder, trainer.max_actor_ckpt_to_keep, self.ranks)
        policy = self.sources.policy
        state = RunState(self.updater, self.position, self.tasks, policy, self.identity, self.topology, saver)
        if start.checkpoint:
            state.restore(start.checkpoint)
        if trainer.save_freq != -1:
            state.reserve_host_memory()
        self.sync_weights(start.step)
        validation = Validation(self.validate, self.val_tasks.fingerprint + self.val_note) if self.val_tasks else None
        names = self.loggers if self.ranks.rank == 0 else []
        loggers = Loggers(names, asdict(self.config), self.folder, start.step + bool(start.checkpoint))
        health = Health(self.config, self.folder) if self.command == "train" and self.ranks.rank == 0 else None
        return Recorder(trainer, self.total_steps, state, validation, loggers, health)
