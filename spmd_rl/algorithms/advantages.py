"""From rewards to advantages."""

import torch


def grpo_advantages(rewards: torch.Tensor, groups: torch.Tensor, divide_by_std: bool = True) -> torch.Tensor:
    """Each reward against its group's mean and unbiased std. A group of one has mean 0 and std 1."""
    _, member_of, sizes = groups.unique(return_inverse=True, return_counts=True)
    size = sizes[member_of]

    def group_sum(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(sizes)).index_add(0, member_of, values)[member_of]

    # Doubles, so that equal rewards give exactly 0 and not rounding noise divided by 1e-6.
    rewards = rewards.float().double()
    centred = rewards - torch.where(size > 1, group_sum(rewards) / size, 0.0)
    if not divide_by_std:
        return centred.float()
    std = torch.where(size > 1, (group_sum(centred**2) / (size - 1).clamp(min=1)).sqrt(), 1.0)
    return (centred / (std + 1e-6)).float()
