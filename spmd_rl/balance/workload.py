"""What a sequence costs to train on, from the model's own shape."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Workload:
    """Cost in units of one token's matrix products. `per_pair` is attention's cost for one query and key."""

    per_pair: float = 0.0

    @classmethod
    def of_model(cls, config: Any) -> "Workload":
        hidden = config.hidden_size
        heads = getattr(config, "num_attention_heads", None)
        if not heads:
            return cls()
        head_size = getattr(config, "head_dim", None) or hidden // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        projections = 2 * hidden * head_size * (heads + kv_heads)
        output_head = hidden * config.vocab_size / config.num_hidden_layers
        return cls(2 * heads * head_size / (projections + _mlp_weights(config) + output_head))

    def cost(self, tokens: Any, context: Any = 0) -> Any:
        """Of `tokens` that follow `context` others. Takes numbers or arrays."""
        return tokens * (1 + self.per_pair * (context + tokens / 2))


def _mlp_weights(config: Any) -> int:
    width = getattr(config, "intermediate_size", None)
    if not width:
        return 8 * config.hidden_size**2  # GPT-2's two matrices
    if experts := getattr(config, "num_experts_per_tok", None):
        width = experts * (getattr(config, "moe_intermediate_size", None) or width)
    return 3 * config.hidden_size * width
