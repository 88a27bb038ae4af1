"""The one formula for a model's GPU memory in bfloat16. The token budget and the estimate of `check` both use it."""

from dataclasses import dataclass
from typing import Any

from spmd_rl.engine.rules import moment_bytes
from spmd_rl.models.experts import split_parameters
from spmd_rl.models.spec import DeltaShape, ModelSpec

_HEAD_BYTES = 2 << 30  # a chunk of logits, and its gradient
_USABLE_SHARE = 0.85  # the allocator's blocks never fit exactly
SPARE_BYTES = 3 << 30  # of the card stay free
_MOST_TOKENS = 65536  # more is no faster
TOKEN_STEP = 1024  # whole steps keep a restarted run's budget the same


@dataclass(frozen=True)
class Footprint:
    """A model on one trainer, from its structure alone: counts of parameters, and bytes per token."""

    parameters: int
    trained: int
    own_share: float  # of the parameters, with expert parallelism: those that this rank ever gathers
    gathered: int  # whole on a rank at once: the embeddings, the head and two layers
    largest: int  # of the parts that FSDP reduces one at a time: a layer, or the embeddings with the head
    moment_bytes: int
    layers: int
    layer_input: int
    layer_activations: int
    layer_backward: int  # at most, while one layer's gradients are made
    kv_cache: int
    recurrent_state: int  # per sequence
    shards: int = 1
    keeps_gathered: bool = False

    @classmethod
    def of(cls, model: Any, optimizer: str = "adamw") -> "Footprint":
        spec = ModelSpec.of(model.config)
        layers = [sum(parameter.numel() for parameter in layer.parameters()) for layer in spec.layers(model)]
        total = sum(parameter.numel() for parameter in model.parameters())
        parts = split_parameters(model)  # a rank gathers only its own experts, but has a shard of the size of all
        whole = {each: each.numel() * parts.get(name, 1) for name, each in model.named_parameters()}
        keys = spec.kv_heads * spec.head_size
        mlp = 3 * spec.mlp_width + 2 * spec.active_experts * spec.hidden_size
        delta = spec.delta or DeltaShape(0, 0, 0, 0, 0, 0)
        delta_width = delta.value_heads * (2 * delta.key_size + delta.value_size)  # of its queries, keys and values
        attention = 2 * spec.heads * spec.head_size + 2 * keys
        return cls(
            parameters=sum(whole.values()),
            trained=sum(count for parameter, count in whole.items() if parameter.requires_grad),
            own_share=total / sum(whole.values()),
            gathered=total - sum(layers) + 2 * max(layers, default=0),
            largest=max([total - sum(layers), *layers]),
            moment_bytes=moment_bytes(model, optimizer),
            layers=len(layers),
            layer_input=2 * spec.hidden_size,
            layer_activations=2 * (4 * spec.hidden_size + max(attention, 4 * delta_width) + mlp),
            layer_backward=2 * (6 * spec.mlp_width + 12 * spec.hidden_size + 8 * delta_width),
            kv_cache=4 * keys * (len(layers) - delta.layers),
            recurrent_state=4 * delta.layers * delta.value_heads * delta.key_size * delta.value_size,
        )

    @property
    def weights(self) -> float:
        """The bytes of this rank's shard. Weights that train are in float32."""
        return 2 * (self.parameters + self.trained) / self.shards

    @property
    def moments(self) -> float:
        return self.moment_bytes / self.shards

    def kept(self, recomputes: bool) -> int:
        """The bytes per token that the forward pass keeps for the backward."""
        return (self.layer_input if recomputes else self.layer_activations) * self.layers if self.trained else 0

    def peak(self, tokens: int, kept: float, accumulates: bool = True) -> float:
        """The most bytes that an update adds to the weights and moments, with micro-batches of so many tokens."""
        activations = tokens * (kept + self.layer_activations) + _HEAD_BYTES
        # One part's gradients and a float32 copy to reduce; and its result, if that is added to another.
        reduction = (10 if accumulates else 6) * min(self.largest, self.trained)
        if accumulates:
            return self._cast + self._gradients + max(activations, reduction)
        return max(self._cast + activations, self._gradients + reduction)  # gradients replace activations

    def token_budget(self, free: float, kept: float) -> int:
        """The largest micro-batch for so many free bytes, if the head, reductions and a layer's backward coincide."""
        fixed = self._cast + self._gradients + _HEAD_BYTES + 10 * min(self.gathered, self.trained) + SPARE_BYTES
        tokens = (free * _USABLE_SHARE - fixed) / (kept + self.layer_backward)
        return min(_MOST_TOKENS, int(tokens) // TOKEN_STEP * TOKEN_STEP)

    @property
    def _cast(self) -> float:
        return 2 * (self.parameters * self.own_share if self.keeps_gathered else self.gathered)

    @property
    def _gradients(self) -> float:
        """While weights stay gathered, their gradients add up unsharded."""
        return 4 * self.trained * (self.own_share if self.keeps_gathered else 1 / self.shards)
