"""How a job's ranks divide the work, in numbers; and which divisions are impossible."""

from collections.abc import Iterator
from dataclasses import dataclass

from spmd_rl.config.schema import ActorConfig, RolloutConfig
from spmd_rl.errors import UsageError
from spmd_rl.models.spec import ModelSpec

TP_KEY = "rollout.tensor_model_parallel_size"
EP_KEY = "actor.expert_parallel_size"
SP_KEY = "actor.ulysses_sequence_parallel_size"


@dataclass(frozen=True)
class ParallelDims:
    """The first ranks train and the last ones sample; by default all do both. Every group is of adjacent ranks."""

    ranks: int
    only_sampling: int = 0
    tp_size: int = 1
    fsdp_size: int = -1
    sp_size: int = 1
    ep_size: int = 1

    @classmethod
    def of(cls, rollout: RolloutConfig, actor: ActorConfig, ranks: int) -> "ParallelDims":
        sizes = rollout.tensor_model_parallel_size, actor.fsdp_config.fsdp_size, actor.ulysses_sequence_parallel_size
        return cls(ranks, rollout.ranks, *sizes, actor.expert_parallel_size)

    @property
    def trainers(self) -> int:
        return self.ranks - self.only_sampling

    @property
    def rollout_ranks(self) -> range:
        return range(self.trainers if self.only_sampling else 0, self.ranks)

    @property
    def engines(self) -> int:
        return len(self.rollout_ranks) // self.tp_size

    @property
    def shards(self) -> int:
        """The number of ranks that together hold one copy of the weights."""
        return self.fsdp_size if 0 < self.fsdp_size < self.trainers else self.trainers

    @property
    def dp_size(self) -> int:
        """The number of sp_groups, each of which gets micro-batches of its own."""
        return self.trainers // self.sp_size

    def feeders(self, rank: int) -> range:
        """The trainers that send a rollout rank its weights, a part each."""
        place = self.rollout_ranks.index(rank)
        first = self.trainers * place // len(self.rollout_ranks)
        return range(first, max(first + 1, self.trainers * (place + 1) // len(self.rollout_ranks)))

    def describe(self) -> str:
        parts = {
            f"{self.trainers} train and {self.only_sampling} sample": self.only_sampling,
            f"{self.tp_size} share an engine": self.tp_size > 1,
            f"{self.shards} share a copy of the weights": self.shards < self.trainers,
            f"{self.sp_size} share a sequence": self.sp_size > 1,
            f"{self.ep_size} split a layer's experts": self.ep_size > 1,
        }
        return "".join(f"; {text}" for text, applies in parts.items() if applies)

    def check_ranks(self) -> None:
        _refuse(self.rank_problems())

    def check_models(self, *specs: ModelSpec) -> None:
        """Takes the models that the trainers run, the policy first."""
        _refuse(self.model_problems(*specs))

    def rank_problems(self) -> Iterator[str]:
        if self.trainers < 1:
            yield f"rollout.ranks={self.only_sampling} leaves none of the {self.ranks} rank(s) to train"
            return
        for key, size, count, role in (
            (TP_KEY, self.tp_size, len(self.rollout_ranks), "sample"),
            ("actor.fsdp_config.fsdp_size", self.shards, self.trainers, "train"),
            (SP_KEY, self.sp_size, self.trainers, "train"),
            (EP_KEY, self.ep_size, self.shards, "share a copy of the weights"),
        ):
            if count % size:
                yield f"{key}={size} must divide the number of ranks that {role}, which is {count}"

    def model_problems(self, policy: ModelSpec, *others: ModelSpec) -> Iterator[str]:
        splits = [(TP_KEY, self.tp_size, policy), *((SP_KEY, self.sp_size, spec) for spec in (policy, *others))]
        for key, size, spec in splits:
            if spec.heads % size:
                yield f"{key}={size} must divide the {spec.heads} attention heads of the {spec.config.model_type} model"
        if policy.kv_heads % self.tp_size and self.tp_size % policy.kv_heads:
            yield f"{TP_KEY}={self.tp_size} must divide the model's {policy.kv_heads} KV heads, or be a multiple"
        for spec in (policy, *others):
            if spec.experts % self.ep_size:
                yield f"{EP_KEY}={self.ep_size} must divide the {spec.experts} experts of a layer"
        if policy.delta and policy.delta.key_heads % self.tp_size:
            yield f"{TP_KEY}={self.tp_size} must divide the {policy.delta.key_heads} key heads of the delta layers"
        for spec in (policy, *others) if self.sp_size > 1 else ():
            if obstacle := spec.sequence_split_obstacle:
                yield f"{SP_KEY}: the sequences of the {spec.config.model_type} model cannot be split, since {obstacle}"


def _refuse(problems: Iterator[str]) -> None:
    if message := "\n".join(problems):
        raise UsageError(message)
