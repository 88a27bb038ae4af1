"""A step's scored groups as a DataProto with advantages."""

import numpy as np
import torch

from spmd_rl.algorithms.advantages import grpo_advantages
from spmd_rl.batch import DataProto
from spmd_rl.config.schema import Config
from spmd_rl.jobs.collector import Rollout


def to_batch(rollout: Rollout, config: Config) -> DataProto:
    """A row per sample, unpadded. One whose reward failed is left out, not trained on as a wrong answer."""
    groups_per_update = config.actor.ppo_mini_batch_size or config.data.train_batch_size
    groups, place = rollout.groups, {draw: number for number, draw in enumerate(rollout.draws)}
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
    tensors["score"] = torch.tensor([sample.score.value for sample in samples], dtype=torch.float32)
    tokens = {
        "prompt_ids": [prompts[draw] for draw, _, _ in rows],  # one array per group, so it is sent once
        "response_ids": [np.array(sample.token_ids, dtype=np.int32) for sample in samples],
        "response_mask": [np.array(sample.mask, dtype=bool) for sample in samples],
        "rollout_log_probs": [np.array(sample.log_probs, dtype=np.float32) for sample in samples],
        "is_stale": [np.array(sample.weight_versions) < rollout.version for sample in samples],
    }
    return DataProto.from_dict(tensors, tokens)


def add_advantages(batch: DataProto, config: Config) -> DataProto:
    """Groups must still be whole on their rank."""
    actor, divide_by_std = config.actor, config.algorithm.norm_adv_by_std_in_grpo
    batch.batch["advantage"] = grpo_advantages(batch.batch["score"], batch.batch["group"], divide_by_std)
    # Without an advantage a sample has no gradient, unless the loss has other terms.
    batch.batch["needs_pass"] = (batch.batch["advantage"] != 0) | bool(actor.entropy_coeff or actor.use_kl_loss)
    batch.batch["needs_pass"] &= batch.batch["trained_tokens"] > 0  # an episode may end before it samples
    return batch
