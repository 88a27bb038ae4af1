"""Loads and checks what all jobs start from: length limits, sampling settings and prompts."""

from dataclasses import replace

from spmd_rl.config.derived import reward_weights
from spmd_rl.config.schema import Config
from spmd_rl.console import warn
from spmd_rl.data.encoding import RowReader, Tokeniser
from spmd_rl.data.prompts import PromptSet
from spmd_rl.data.table import Table
from spmd_rl.errors import UsageError
from spmd_rl.jobs.script import Script
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.ranks import Ranks
from spmd_rl.reward.rewards import describe_rewards
from spmd_rl.reward.sources import needs_own_reward
from spmd_rl.rollout.backends.hf.token_choice import derive_seed
from spmd_rl.rollout.backends.protocol import SamplingParams
from spmd_rl.rollout.episode import SamplingSettings


def sampling_recipe(config: Config, source: ModelSource, log_probs: bool) -> SamplingSettings:
    rollout = config.rollout
    if outside := [token for token in rollout.stop_token_ids if token >= source.text_config.vocab_size]:
        raise UsageError(f"rollout.stop_token_ids: the model's vocabulary has no {outside}")
    sampling = SamplingParams(
        temperature=rollout.temperature,
        top_p=rollout.top_p,
        top_k=rollout.top_k,
        presence_penalty=rollout.presence_penalty,
        frequency_penalty=rollout.frequency_penalty,
        repetition_penalty=rollout.repetition_penalty,
        stop_token_ids=frozenset() if rollout.ignore_eos else source.eos_token_ids.union(rollout.stop_token_ids),
        stop=tuple(rollout.stop),
        log_probs=log_probs,
    )
    response = config.data.max_response_length
    return SamplingSettings(rollout.n, sampling, response, total_limit(config, source, response), config.trainer.seed)


def validation_recipe(config: Config, source: ModelSource, training: SamplingSettings) -> SamplingSettings:
    own = config.rollout.val_kwargs
    sampling = replace(training.sampling, temperature=own.temperature, top_p=own.top_p, top_k=own.top_k)
    response = own.max_response_length or training.max_response_length
    seed = derive_seed(training.seed, "validation")
    return SamplingSettings(
        own.n, replace(sampling, log_probs=False), response, total_limit(config, source, response), seed
    )


def load_prompts(table: Table, config: Config, script: Script | None, ranks: Ranks, is_graded: bool) -> PromptSet:
    """Without a script the rows hold responses, and need no prompt."""
    is_distilled = config.algorithm.adv_estimator == "distillation" and table.key == "data.train_files"
    can_do_without = is_distilled or config.rollout.custom_episode.path
    needs_truth = is_graded and "grader" in reward_weights(config) and not can_do_without
    reader = RowReader(config.data, script is not None, needs_truth, script.interactions if script else (), is_graded)
    tokeniser = None
    if script:
        limit = min(config.data.max_prompt_length, total_limit(config, script.chat.source, 1) - 1)
        tokeniser = Tokeniser(script.chat, config.data, limit)
    prompts = PromptSet(table, reader, tokeniser, ranks)
    if needs_truth and (others := list(filter(needs_own_reward, prompts.sources))):
        raise UsageError(
            f"{table.key}: the built-in grader checks maths, and cannot judge the data_source {', '.join(others)}. "
            "Set reward.custom_reward_function.path"
        )
    if needs_truth and (empty := prompts.empty_truths):
        if len(empty) == len(prompts):
            raise UsageError(f"{table.key}: every ground truth is empty. Set data.answer_key")
        listed = "; ".join(map(table.locate, empty[:10])) + "; ..." * (len(empty) > 10)
        warn(f"{len(empty)} rows have an empty ground truth, and can never score: {listed}")
    if needs_truth and (commas := prompts.comma_truths):
        warn(
            f"{len(commas)} ground truths look like numbers with a decimal comma, first in {table.locate(commas[0])}. "
            "The grader reads 3,5 as a list: write 3.5"
        )
    return prompts


def describe_prompts(prompts: PromptSet, config: Config, is_graded: bool) -> list[str]:
    longest = f", the longest prompt {prompts.longest} tokens" * bool(prompts.longest)
    notes = f" ({prompts.describe_notes()})" * bool(prompts.notes)
    lines = [f"{prompts.table.key}: {len(prompts)} rows{longest}{notes}"]
    if is_graded:
        first = "the episode, or else " * bool(config.rollout.custom_episode.path)
        for name, count in prompts.sources.most_common(30):
            lines.append(f"  {name}: {count} rows, scored by {first}{describe_rewards(config, name)}")
    return lines


def groups_under_way(config: Config) -> int:
    """Two batches, if the bound allows it. Sampling during the update uses up one step of the bound."""
    spare_steps = config.rollout.max_staleness - bool(config.rollout.ranks)
    return config.data.train_batch_size * (2 if spare_steps > 0 else 1)


def check_budget(config: Config, longest: int) -> None:
    asked, team = config.actor.ppo_max_token_len_per_gpu, config.actor.ulysses_sequence_parallel_size
    if asked and asked * team < longest:
        raise UsageError(
            f"actor.ppo_max_token_len_per_gpu ({asked}) is below the longest allowed sequence ({longest})"
            f"{f' over {team} ranks' * (team > 1)}. "
            "Raise it, or lower data.max_prompt_length or data.max_response_length"
        )


def total_limit(config: Config, source: ModelSource, response_length: int) -> int:
    asked, context = config.rollout.max_model_len, source.context_length
    if asked and context and asked > context:
        raise UsageError(f"rollout.max_model_len is {asked}, but the model has only {context} positions")
    return min(filter(None, (config.data.max_prompt_length + response_length, asked, context)))
