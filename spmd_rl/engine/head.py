"""Log-probs and entropy from hidden states, in chunks, so that a micro-batch's logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

_LOGITS_PER_CHUNK = {"cuda": 1 << 29, "cpu": 1 << 24}


class LogProbHead:
    def __init__(self, config: Any, temperature: float) -> None:
        """Takes the model's logit scale and soft cap from its config; the probe at start checks the result."""
        multiplier = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
        self._scale = multiplier / (getattr(config, "logits_scaling", None) or 1)
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self.temperature = temperature
        self._run_chunk: Callable[..., Any] = self._chunk

    def compile(self) -> None:
        self._run_chunk = torch.compile(self._chunk, dynamic=True)

    def logits(self, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        logits = torch.nn.functional.linear(hidden, weight, bias).float() * self._scale
        return self._softcap * torch.tanh(logits / self._softcap) if self._softcap else logits

    def __call__(
        self, hidden: torch.Tensor, output_layer: Any, targets: torch.Tensor, entropy_grad: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        weight, bias = output_layer.weight, getattr(output_layer, "bias", None)
        chunks = max(1, -(-len(hidden) * len(weight) // _LOGITS_PER_CHUNK[hidden.device.type]))
        results = [
            checkpoint(self._run_chunk, states, weight, bias, wanted, entropy_grad, use_reentrant=False)
            for states, wanted in zip(hidden.tensor_split(chunks), targets.tensor_split(chunks), strict=True)
        ]
        return torch.cat([result[0] for result in results]), torch.cat([result[1] for result in results])

    def _chunk(
        self,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        entropy_grad: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        log_probs = (self.logits(hidden, weight, bias) / self.temperature).log_softmax(-1)
        spread = log_probs if entropy_grad else log_probs.detach()
        # cross-entropy's backward fuses when compiled; gather's would write a dense chunk of zeros first.
        chosen = -torch.nn.functional.nll_loss(log_probs, targets, reduction="none")
        return chosen, -(spread.exp() * spread).sum(-1)
