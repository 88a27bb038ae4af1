"""How a set of tasks is sampled. Training and validation have their own settings each."""

from dataclasses import dataclass, replace

from spmd_rl.config.derived import wanted_length
from spmd_rl.config.schema import MOST_KEPT_TOKENS, DataConfig, RolloutConfig
from spmd_rl.errors import UsageError
from spmd_rl.models.source import ModelSource
from spmd_rl.rollout.backends.protocol import SamplingParams, derive_seed


@dataclass(frozen=True)
class SamplingSettings:
    n: int
    params: SamplingParams
    max_response_length: int
    max_total_length: int
    seed: int
    greedy_index: int | None = None  # the one trajectory of a group that is greedy

    def room(self, prompt_length: int) -> int:
        """The most tokens that may follow such a prompt."""
        return min(self.max_response_length, self.max_total_length - prompt_length)

    def with_greedy_baseline(self) -> "SamplingSettings":
        return replace(self, n=self.n + 1, greedy_index=self.n)


def sampling_settings(
    rollout: RolloutConfig, data: DataConfig, source: ModelSource, seed: int, log_probs: bool
) -> SamplingSettings:
    if outside := [token for token in rollout.stop_token_ids if token >= source.text_config.vocab_size]:
        raise UsageError(f"rollout.stop_token_ids: the model's vocabulary has no {outside}")
    params = SamplingParams(
        temperature=rollout.temperature,
        top_p=rollout.top_p,
        top_k=MOST_KEPT_TOKENS if rollout.renormalize and rollout.top_k <= 0 else rollout.top_k,
        presence_penalty=rollout.presence_penalty,
        frequency_penalty=rollout.frequency_penalty,
        repetition_penalty=rollout.repetition_penalty,
        stop_token_ids=frozenset() if rollout.ignore_eos else source.eos_token_ids.union(rollout.stop_token_ids),
        stop=tuple(rollout.stop),
        log_probs=log_probs,
        renormalize=rollout.renormalize and log_probs,
        routes=rollout.enable_rollout_routing_replay and log_probs,
    )
    total = source.max_length(wanted_length(rollout, data), rollout.max_model_len)
    return SamplingSettings(rollout.n, params, data.max_response_length, total, seed)


def validation_settings(rollout: RolloutConfig, data: DataConfig, source: ModelSource, seed: int) -> SamplingSettings:
    own = rollout.val_kwargs
    rollout = replace(rollout, n=own.n, temperature=own.temperature, top_p=own.top_p, top_k=own.top_k)
    rollout = replace(rollout, renormalize=False)
    data = replace(data, max_response_length=own.max_response_length or data.max_response_length)
    return sampling_settings(rollout, data, source, derive_seed(seed, "validation"), log_probs=False)
