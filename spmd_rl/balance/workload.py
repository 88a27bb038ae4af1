"""What a sequence costs to train on, from the model's own shape."""

from dataclasses import dataclass
from typing import Any

from spmd_rl.config.shape import Shape


@dataclass(frozen=True)
class Workload:
    """Cost in units of one token's matrix products. `per_pair` is attention's cost for one query and key."""

    per_pair: float = 0.0

    @classmethod
    def of_model(cls, config: Any) -> "Workload":
        shape = Shape.of(config)
        projections = 2 * shape.head_size * (shape.heads + shape.kv_heads)
        weights = shape.hidden * (projections + 3 * shape.mlp_width + config.vocab_size / config.num_hidden_layers)
        return cls(2 * shape.heads * shape.head_size / weights)

    def cost(self, tokens: Any, context: Any = 0) -> Any:
        """Of `tokens` that follow `context` others. Takes numbers or arrays."""
        return tokens * (1 + self.per_pair * (context + tokens / 2))
