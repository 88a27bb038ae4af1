"""What a sequence costs to train on, from the model's own shape."""

from dataclasses import dataclass
from typing import Any

from spmd_rl.models.spec import ModelSpec


@dataclass(frozen=True)
class Workload:
    """Cost in units of one token's matrix products. `per_pair` is attention's cost for one query and key."""

    per_pair: float = 0.0

    @classmethod
    def of_model(cls, spec: ModelSpec) -> "Workload":
        projections = 2 * spec.head_size * (spec.heads + spec.kv_heads)
        head = spec.config.vocab_size / spec.config.num_hidden_layers
        pair = 2 * spec.heads * spec.head_size * spec.attention_share
        return cls(pair / (spec.hidden_size * (projections + 3 * spec.mlp_width + head)))

    def cost(self, tokens: Any, context: Any = 0) -> Any:
        """The cost of `tokens` that follow `context` others. Takes numbers or arrays."""
        return tokens * (1 + self.per_pair * (context + tokens / 2))
