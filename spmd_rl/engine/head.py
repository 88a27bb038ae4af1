"""From hidden states to values, or to log-probs and entropy: in chunks, so that a micro-batch's logits never exist."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from spmd_rl.models.spec import ModelSpec

# Logits in a chunk. Unless compiled, several float32 copies of it exist at once.
_CHUNK_SIZES = {"compiled": 1 << 29, "cuda": 1 << 26, "cpu": 1 << 24}
Head = Callable[..., tuple[Tensor, ...]]  # from hidden states, the output layer and the targets


def value_head(hidden: Tensor, output_layer: Any, targets: Tensor) -> tuple[Tensor]:
    """The critic's values, in float32, since an advantage is a small difference of values."""
    return (hidden.float() @ output_layer.weight[0].float() + output_layer.bias.float(),)


class LogProbHead:
    """Log-probs and entropy. Forward and backward each compute a chunk's logits, and make one fused pass over them."""

    def __init__(self, spec: ModelSpec, temperature: float) -> None:
        self._scale = spec.logit_scale
        self._softcap = spec.logit_softcap
        self._temperature = temperature
        self._is_compiled = False
        self.summarise: Callable[..., tuple[Tensor, Tensor, Tensor]] = self._summarise
        self.differentiate: Callable[..., Tensor] = self._differentiate

    def compile(self) -> None:
        self._is_compiled = True
        self.summarise = _compiled(self._summarise)
        self.differentiate = _compiled(self._differentiate)

    def __call__(
        self, hidden: Tensor, output_layer: Any, targets: Tensor, kept: Tensor | None = None, squares: bool = False
    ) -> tuple[Tensor, ...]:
        """Then, if asked: the log-prob among the `kept` likeliest tokens, and the sum of all squared probabilities."""
        layer = output_layer.weight, getattr(output_layer, "bias", None)
        outputs = _Chunked.apply(hidden, *layer, targets, self)
        chunks = self.chunks(hidden, layer[0], is_fused=False)
        if kept is not None:
            among_kept = partial(checkpoint, self._among_kept, use_reentrant=False, preserve_rng_state=False)
            outputs += (torch.cat([among_kept(hidden[rows], *layer, targets[rows], kept[rows]) for rows in chunks]),)
        if squares:
            logits = (self.logits(linear(hidden[rows], *layer)) / self._temperature for rows in chunks)
            outputs += (torch.cat([each.softmax(-1).square().sum(-1) for each in logits]),)
        return outputs

    def chunks(self, hidden: Tensor, weight: Tensor, is_fused: bool = True) -> list[slice]:
        size = _CHUNK_SIZES["compiled" if self._is_compiled and is_fused else hidden.device.type]
        count = max(1, -(-len(hidden) * len(weight) // size))
        return [slice(*bounds) for bounds in pairwise(len(hidden) * part // count for part in range(count + 1))]

    def logits(self, raw: Tensor) -> Tensor:
        """The output layer's result with the model's scale and soft cap."""
        logits = raw.float() * self._scale
        return self._softcap * torch.tanh(logits / self._softcap) if self._softcap else logits

    def _among_kept(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, kept: Tensor) -> Tensor:
        """The target is ranked first, so that it stays among them wherever rounding or an update has moved it."""
        raw = linear(hidden, weight, bias)
        most = min(int(kept.max()), len(weight))
        likeliest = raw.detach().scatter(1, targets[:, None], torch.inf).topk(most).indices
        is_cut = torch.arange(most, device=raw.device) >= kept[:, None]
        logits = self.logits(raw.gather(1, likeliest)) / self._temperature
        return logits.masked_fill(is_cut, -torch.inf).log_softmax(-1)[:, 0]

    def _summarise(self, raw: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the target's log-prob, the entropy, and the log of the normaliser."""
        logits = self.logits(raw) / self._temperature
        peak = logits.amax(-1, keepdim=True)
        odds = (logits - peak).exp()
        total = odds.sum(-1)
        normaliser = peak[:, 0] + total.log()
        chosen = self.logits(raw.gather(1, targets[:, None])[:, 0]) / self._temperature
        return chosen - normaliser, total.log() - (odds * (logits - peak)).sum(-1) / total, normaliser

    def _differentiate(
        self, raw: Tensor, targets: Tensor, entropy: Tensor, normaliser: Tensor, by_log_prob: Tensor, by_entropy: Tensor
    ) -> Tensor:
        logits = self.logits(raw)
        log_probs = logits / self._temperature - normaliser[:, None]
        is_target = torch.arange(raw.shape[1], device=raw.device) == targets[:, None]
        pull = by_log_prob[:, None] + by_entropy[:, None] * (log_probs + entropy[:, None])
        gradient = (by_log_prob[:, None] * is_target - log_probs.exp() * pull) * (self._scale / self._temperature)
        if self._softcap:
            gradient = gradient * (1 - (logits / self._softcap).square())
        return gradient.to(raw.dtype)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: LogProbHead
    ) -> tuple[Tensor, Tensor]:
        chunks = head.chunks(hidden, weight)
        parts = [head.summarise(linear(hidden[rows], weight, bias), targets[rows]) for rows in chunks]
        log_probs, entropy, normaliser = map(torch.cat, zip(*parts, strict=True))
        context.save_for_backward(hidden, weight, bias, targets, entropy, normaliser)
        context.head = head
        return log_probs, entropy

    @staticmethod
    def backward(context: Any, by_log_prob: Tensor, by_entropy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, *per_token = context.saved_tensors
        by_hidden = torch.empty_like(hidden)
        by_weight = torch.zeros_like(weight) if context.needs_input_grad[1] else None
        by_bias = None if bias is None else torch.zeros_like(bias)
        for rows in context.head.chunks(hidden, weight):
            values = (each[rows] for each in (*per_token, by_log_prob, by_entropy))
            by_raw = context.head.differentiate(linear(hidden[rows], weight, bias), *values)
            torch.mm(by_raw, weight, out=by_hidden[rows])
            if by_weight is not None:
                by_weight.addmm_(by_raw.T, hidden[rows])
            if by_bias is not None:
                by_bias += by_raw.sum(0)
        return by_hidden, by_weight, by_bias, None, None


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(function, dynamic=True)

    def call(raw: Tensor, *per_token: Tensor) -> Any:
        torch._dynamo.mark_static(raw, 1)  # a known vocabulary size gives vectorised loads
        # Copies, since a view's offset and base would be compiled in.
        return compiled(raw, *(values.detach().clone(memory_format=torch.contiguous_format) for values in per_token))

    return call
