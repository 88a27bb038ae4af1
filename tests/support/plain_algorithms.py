"""Every algorithm once more, in plain loops over whole sequences on transformers. Mini-batches are two groups."""

import torch

from spmd_rl.models.lora import add_adapters
from tests.support.gradients import MAX_RESPONSE, aggregate, plain_terms
from tests.support.models import plain_model


@torch.no_grad()
def move(weights):
    """Stands in for an optimizer step, which would amplify rounding."""
    for weight in weights:
        weight.mul_(1.02).add_(0.004)


class Episode:
    """A trajectory as one run of trained tokens, whatever sequences they are in."""

    def __init__(self, group, trajectory):
        self.group, self.trajectory = group, trajectory
        first, *later = trajectory.sequences
        self.counts = [sum(each.loss_mask) for each in trajectory.sequences if any(each.loss_mask)]
        self.length = len(first.token_ids) - len(group.prompt_ids) + sum(sum(each.loss_mask) for each in later)

    def terms(self, model):
        return plain_terms(model, self.trajectory)

    def values(self, critic):
        hidden = [
            critic.model(torch.tensor([each.token_ids]))[0][0, :-1][torch.tensor(each.loss_mask[1:]) == 1]
            for each in self.trajectory.sequences
        ]
        return critic.lm_head(torch.cat(hidden))[:, 0]

    def per_sequence(self, reduce, values):
        return torch.cat([reduce(part).expand(len(part)) for part in values.split(self.counts)])


def plain_gradients(config, groups):
    models = {"actor": add_adapters(plain_model(config.model.path), config.model)}
    if config.algorithm.adv_estimator == "gae":
        critic = models["critic"] = plain_model(config.critic.model.path or config.model.path)
        critic.lm_head = torch.nn.Linear(critic.config.hidden_size, 1)
        critic.lm_head.weight.data.zero_(), critic.lm_head.bias.data.zero_()
    trained = {name: {n: p for n, p in model.named_parameters() if p.requires_grad} for name, model in models.items()}
    for parameters in trained.values():
        move(parameters.values())
    episodes = [Episode(group, each) for group in groups for each in group.trajectories]
    _add_advantages(config, episodes, models)
    found = {name: [] for name in models}
    for draws in ((0, 1), (2, 3)):
        for name, model in models.items():
            loss = _actor_loss if name == "actor" else _critic_loss
            loss(config, model, [each for each in episodes if each.group.draw in draws]).backward()
            found[name].append({n: p.grad for n, p in trained[name].items()})
            model.zero_grad()
            move(trained[name].values())
    return found


@torch.no_grad()
def _add_advantages(config, episodes, models):
    settings, start, buffer = config.algorithm, plain_model(config.model.path), config.reward.overlong_buffer.len
    for each in episodes:
        each.old, each.reference = each.terms(models["actor"])[0], each.terms(start)[0]
        kl = _kl(each.old, each.reference, settings.kl_penalty) * settings.use_kl_in_reward
        each.rewards = -settings.kl_ctrl.kl_coef * kl
        each.rewards[-1] += each.trajectory.score.value
        if buffer:
            each.rewards[-1] -= max(0, each.length - (MAX_RESPONSE - buffer)) / buffer
    for each in episodes:
        peers = [other for other in episodes if other.group is each.group]
        each.advantages = torch.ones_like(each.old) * _advantage(config, each, peers, models)
    if settings.adv_estimator.startswith(("gae", "reinforce")):
        everything = torch.cat([each.advantages for each in episodes])
        for each in episodes:
            each.advantages = (each.advantages - everything.mean()) / (everything.var() + 1e-8).sqrt()


def _advantage(config, each, peers, models):
    settings, own = config.algorithm, each.rewards.sum()
    totals, lengths = torch.tensor([[float(p.rewards.sum()), len(p.old)] for p in peers]).T
    match settings.adv_estimator:
        case "distillation":
            return each.terms(plain_model(config.distillation.teacher_path))[0] - each.old
        case "gae":
            each.old_values = each.values(models["critic"])
            deltas = each.rewards + settings.gamma * torch.tensor([*each.old_values[1:], 0]) - each.old_values
            advantages = _to_go(deltas, settings.gamma * settings.lam)
            each.returns = advantages + each.old_values
            return advantages
        case "reinforce_plus_plus":
            return _to_go(each.rewards, settings.gamma)
        case "remax":
            return _to_go(each.rewards, 1) - each.group.greedy.score.value
        case _ if len(peers) == 1:
            return own
        case "rloo":
            return own - (totals.sum() - own) / (len(peers) - 1)
        case "opo":
            return own - totals @ lengths / lengths.sum()
        case "grpo" if settings.norm_adv_by_std_in_grpo:
            return (own - totals.mean()) / (totals.std() + 1e-6)
    return own - totals.mean()


def _to_go(rewards, discount):
    return torch.tensor([sum(r * discount**k for k, r in enumerate(rewards[t:].tolist())) for t in range(len(rewards))])


def _kl(log_probs, reference, kind):
    difference = log_probs - reference
    return difference if kind == "kl" else ((-difference).exp() + difference - 1).clamp(max=10)


def _actor_loss(config, model, episodes):
    actor, level = config.actor, config.algorithm.rollout_correction.rollout_is
    policy, others = [], []
    for each in episodes:
        new, entropy = each.terms(model)
        log_ratio = each.old + 4  # every sampled log-prob is -4
        weight = {
            None: 1,
            "token": log_ratio.exp().clamp(max=2),
            "sequence": each.per_sequence(torch.sum, log_ratio).exp().clamp(max=2),
        }
        policy.append(_policy_loss(actor, new, each) * weight[level])
        kl = _kl(new, each.reference, actor.kl_loss_type) * actor.use_kl_loss
        others.append(actor.kl_loss_coef * kl - actor.entropy_coeff * entropy)
    policy_mode = "seq-mean-token-mean" if actor.policy_loss.loss_mode == "sapo" else actor.loss_agg_mode
    return aggregate(policy, policy_mode) + aggregate(others, actor.loss_agg_mode)


def _policy_loss(actor, new, each):
    old, advantages = each.old, each.advantages
    ratio, bounds = (new - old).exp(), (1 - actor.clip_ratio_low, 1 + actor.clip_ratio_high)
    match actor.policy_loss.loss_mode:
        case "cispo":
            return -ratio.clamp(*bounds).detach() * advantages * new
        case "sapo":
            tau = 1.05 - 0.05 * (advantages > 0)
            return -advantages * 4 / tau / (1 + (tau - tau * ratio).exp())
        case "gspo":  # the paper's form, which has the same gradient where a sequence has one advantage
            ratio = each.per_sequence(torch.mean, new - old).exp()
            return -torch.min(advantages * ratio, advantages * ratio.clamp(*bounds))
    gain = torch.min(advantages * ratio, advantages * ratio.clamp(*bounds))
    return -torch.where(advantages < 0, torch.max(gain, 3 * advantages), gain)


def _critic_loss(config, model, episodes):
    losses, clip = [], config.critic.cliprange_value
    for each in episodes:
        values = each.values(model)
        near = each.old_values + (values - each.old_values).clamp(-clip, clip)
        losses.append(torch.max((values - each.returns) ** 2, (near - each.returns) ** 2) / 2)
    return aggregate(losses, config.actor.loss_agg_mode)
