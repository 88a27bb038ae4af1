"""A step's scored groups as a DataProto with advantages."""

import numpy as np
import torch

from spmd_rl.algorithms.advantages import by_group, overlong_penalty
from spmd_rl.algorithms.choice import Algorithm
from spmd_rl.batch import DataProto
from spmd_rl.config.schema import Config, OverlongConfig
from spmd_rl.rollout.collector import Rollout
from spmd_rl.types import Sample


def to_batch(rollout: Rollout, config: Config, longest: int) -> DataProto:
    """A row per sample, unpadded. One whose reward failed is left out, not trained on as a wrong answer."""
    groups_per_update = config.actor.ppo_mini_batch_size or config.data.train_batch_size
    groups = [group for group in rollout.groups if not (group.greedy and group.greedy.score.failure)]
    greedy = {group.draw: group.greedy for group in groups if group.greedy}
    place = {draw: number for number, draw in enumerate(rollout.draws)}
    prompts = {group.draw: np.array(group.prompt.token_ids, dtype=np.int32) for group in groups}
    rows = [
        (group.draw, index, sample)
        for group in groups
        for index, sample in enumerate(group.samples)
        if sample.score.value is not None
    ]
    samples = [sample for _, _, sample in rows]
    counts = {
        "mini_batch": [place[draw] // groups_per_update for draw, _, _ in rows],
        "group": [draw for draw, _, _ in rows],
        "sample": [index for _, index, _ in rows],
        "prompt_length": [len(prompts[draw]) for draw, _, _ in rows],
        "response_length": [len(sample.token_ids) for sample in samples],
        "trained_tokens": [sum(sample.mask) for sample in samples],
    }
    tensors = {name: torch.tensor(values, dtype=torch.long) for name, values in counts.items()}
    room = (longest - tensors["prompt_length"]).clamp(max=config.data.max_response_length)
    tensors["reward"] = _rewards(samples, room, config.reward.overlong_buffer)
    if greedy:
        tensors["reward"] -= _rewards([greedy[draw] for draw, _, _ in rows], room, config.reward.overlong_buffer)
    tokens = {
        "prompt_ids": [prompts[draw] for draw, _, _ in rows],  # one array per group, so it is sent once
        "response_ids": [np.array(sample.token_ids, dtype=np.int32) for sample in samples],
        "response_mask": [np.array(sample.mask, dtype=bool) for sample in samples],
        "rollout_log_probs": [np.array(sample.log_probs, dtype=np.float32) for sample in samples],
        "is_stale": [np.array(sample.weight_versions) < rollout.version for sample in samples],
    }
    return DataProto.from_dict(tensors, tokens)


def add_advantages(batch: DataProto, algorithm: Algorithm) -> DataProto:
    """Those per sample, while groups are whole on their rank. The update makes any per token."""
    rewards, lengths, groups = (batch.batch[name] for name in ("reward", "trained_tokens", "group"))
    advantages = by_group(algorithm.of_group, rewards, lengths, groups) if algorithm.of_group else rewards
    batch.batch["advantage"] = advantages
    # An episode may end before it samples.
    batch.batch["needs_pass"] = (lengths > 0) & ((advantages != 0) | (not algorithm.can_skip))
    return batch


def _rewards(samples: list[Sample], room: torch.Tensor, buffer: OverlongConfig) -> torch.Tensor:
    scores = torch.tensor([sample.score.value for sample in samples], dtype=torch.float32)
    lengths = torch.tensor([len(sample.token_ids) for sample in samples])
    return scores + overlong_penalty(lengths, room, buffer.len, buffer.penalty_factor) if buffer.len else scores
