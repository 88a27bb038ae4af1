"""What a model takes of a GPU's memory in bfloat16, estimated from its structure alone."""

from dataclasses import dataclass
from typing import Any

from spmd_rl.engine.sharded_model import find_layers

_HEAD_BYTES = 2 << 30  # a chunk of logits, and its gradient


@dataclass(frozen=True)
class Footprint:
    """Counts of parameters, and bytes per token."""

    parameters: int
    trained: int
    gathered: int  # whole on a rank at once: the embeddings, the head and two layers
    layers: int
    layer_input: int
    layer_activations: int
    kv_cache: int
    kv_heads: int

    @classmethod
    def of(cls, model: Any) -> "Footprint":
        config, parameters = model.config.get_text_config(), list(model.parameters())
        layers = [sum(parameter.numel() for parameter in layer.parameters()) for layer in find_layers(model)]
        total, hidden = sum(parameter.numel() for parameter in parameters), config.hidden_size
        heads = getattr(config, "num_attention_heads", None) or 1
        head_size = getattr(config, "head_dim", None) or hidden // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        queries, keys = heads * head_size, kv_heads * head_size
        return cls(
            parameters=total,
            trained=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
            gathered=total - sum(layers) + 2 * max(layers, default=0),
            layers=len(layers),
            layer_input=2 * hidden,
            layer_activations=2 * (4 * hidden + 2 * queries + 2 * keys + _mlp_values(config)),
            kv_cache=4 * keys * len(layers),
            kv_heads=kv_heads,
        )

    @property
    def weights(self) -> int:
        """Those that train are in float32."""
        return 2 * (self.parameters + self.trained)

    @property
    def moments(self) -> int:
        return 8 * self.trained

    @property
    def reduction(self) -> int:
        """The gathered weights' gradients, and float32 copies to reduce."""
        return 10 * min(self.gathered, self.trained)

    def in_update(self, shards: int, keeps_gathered: bool) -> float:
        """Gradients, and gathered weights."""
        return 4 * self.trained / shards + 2 * (self.parameters if keeps_gathered else self.gathered)

    def activations(self, tokens: int, recomputes: bool) -> int:
        kept = (self.layer_input if recomputes else self.layer_activations) * self.layers * bool(self.trained)
        return tokens * (kept + self.layer_activations) + _HEAD_BYTES


def _mlp_values(config: Any) -> int:
    """That a token leaves for the backward pass."""
    width = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    if experts := getattr(config, "num_experts_per_tok", None):
        return experts * (3 * (getattr(config, "moe_intermediate_size", None) or width) + 2 * config.hidden_size)
    return 3 * width
