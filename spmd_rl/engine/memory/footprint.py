"""What a model takes of a GPU's memory in bfloat16, estimated from its structure alone."""

from dataclasses import dataclass
from typing import Any

from spmd_rl.config.shape import Shape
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
    layer_backward: int  # at most, while one layer's gradients are made
    kv_cache: int
    kv_heads: int

    @classmethod
    def of(cls, model: Any) -> "Footprint":
        shape, parameters = Shape.of(model.config.get_text_config()), list(model.parameters())
        layers = [sum(parameter.numel() for parameter in layer.parameters()) for layer in find_layers(model)]
        total = sum(parameter.numel() for parameter in parameters)
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        mlp = 3 * shape.mlp_width + 2 * shape.experts * shape.hidden
        return cls(
            parameters=total,
            trained=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
            gathered=total - sum(layers) + 2 * max(layers, default=0),
            layers=len(layers),
            layer_input=2 * shape.hidden,
            layer_activations=2 * (4 * shape.hidden + 2 * queries + 2 * keys + mlp),
            layer_backward=2 * (6 * shape.mlp_width + 12 * shape.hidden),
            kv_cache=4 * keys * len(layers),
            kv_heads=max(1, shape.kv_heads),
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

    def kept(self, recomputes: bool) -> int:
        """Per token, from the forward pass for the backward."""
        return (self.layer_input if recomputes else self.layer_activations) * self.layers * bool(self.trained)

    def gradients(self, shards: int) -> float:
        return 4 * self.trained / shards

    def cast_weights(self, keeps_gathered: bool) -> int:
        return 2 * (self.parameters if keeps_gathered else self.gathered)

    def activations(self, tokens: int, recomputes: bool) -> int:
        return tokens * (self.kept(recomputes) + self.layer_activations) + _HEAD_BYTES
