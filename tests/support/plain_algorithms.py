"""Every algorithm once more, in plain loops over whole sequences on transformers. Mini-batches are two groups."""

import functools

import numpy as np
import torch

from spmd_rl.models.lora import add_adapters
from tests.support.gradients import MAX_RESPONSE, TEMPERATURE, aggregate, plain_terms, trained
from tests.support.models import plain_log_probs, plain_model

_teacher = functools.cache(plain_model)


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

    def distributions(self, model):
        sequences = self.trajectory.sequences
        passes = [plain_log_probs(model, s.token_ids[:1], s.token_ids[1:], TEMPERATURE) for s in sequences]
        return torch.cat(passes)[torch.tensor([m for s in sequences for m in s.loss_mask[1:]]) == 1]

    def among_kept(self, model):
        """Each token's log-prob among itself and the likeliest others."""
        found = []
        tokens, counts = (trained(self.trajectory, name).tolist() for name in ("token_ids", "kept_tokens"))
        for row, token, count in zip(self.distributions(model), tokens, counts, strict=True):
            others = [other for other in row.argsort(descending=True).tolist() if other != token]
            found.append(row[token] - row[[token, *others[: (count or len(row)) - 1]]].logsumexp(0))
        return torch.stack(found)

    def lots(self, update):
        number = next(n for n, each in enumerate(self.group.trajectories) if each is self.trajectory)
        rows = enumerate(sum(each.loss_mask) for each in self.trajectory.sequences)
        drawn = [np.random.default_rng([update, self.group.draw, number, row]).random(count) for row, count in rows]
        return torch.tensor(np.concatenate(drawn))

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
    learnt = {name: {n: p for n, p in model.named_parameters() if p.requires_grad} for name, model in models.items()}
    for parameters in learnt.values():
        move(parameters.values())
    episodes = [Episode(group, each) for group in groups for each in group.trajectories]
    _add_advantages(config, episodes, models)
    found = {name: [] for name in models}
    for draws in ((0, 1), (2, 3)):
        for name, model in models.items():
            loss = _actor_loss if name == "actor" else _critic_loss
            loss(config, model, [each for each in episodes if each.group.draw in draws]).backward()
            found[name].append({n: p.grad for n, p in learnt[name].items()})
            model.zero_grad()
            move(learnt[name].values())
    return found


@torch.no_grad()
def _add_advantages(config, episodes, models):
    settings, start, buffer = config.algorithm, plain_model(config.model.path), config.reward.overlong_buffer.len
    for each in episodes:
        each.old, each.reference = each.terms(models["actor"])[0], each.terms(start)[0]
        kl = _kl(each.old, each.reference, settings.kl_penalty) * settings.use_kl_in_reward
        each.proximal = each.among_kept(models["actor"]) if config.rollout.renormalize else each.old
        each.rewards = -settings.kl_ctrl.kl_coef * kl
        each.rewards[-1] += each.trajectory.score.value
        if config.distillation.teacher_path:
            each.teacher = each.terms(_teacher(config.distillation.teacher_path))[0]
        if buffer:
            each.rewards[-1] -= max(0, each.length - (MAX_RESPONSE - buffer)) / buffer
    _correct(config, episodes, [each.proximal for each in episodes])
    for each in episodes if "token_baseline" in settings.adv_estimator else ():
        probabilities = each.distributions(models["actor"]).exp()
        gradients = torch.eye(probabilities.shape[1])[trained(each.trajectory, "token_ids")] - probabilities
        each.energy = (gradients.square().sum(1) * each.weight**2).cumsum(0)
    for each in episodes:
        peers = [other for other in episodes if other.group is each.group]
        each.advantages = torch.ones_like(each.old) * _advantage(config, each, peers, models)
    for each in episodes if settings.adv_estimator == "gpg" else ():
        each.advantages *= len(episodes) / sum(bool(other.rewards.sum()) for other in episodes)
    if settings.adv_estimator.startswith(("gae", "reinforce", "gdpo")):
        everything = torch.cat([each.advantages for each in episodes])
        for each in episodes:
            each.advantages = (each.advantages - everything.mean()) / (everything.var() + 1e-8).sqrt()


def _advantage(config, each, peers, models):
    settings, own = config.algorithm, each.rewards.sum()
    totals, lengths = torch.tensor([[float(p.rewards.sum()), len(p.old)] for p in peers]).T
    match settings.adv_estimator:
        case "distillation":
            return each.teacher - each.old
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
        case "optimal_token_baseline" | "tir_optimal_token_baseline":
            advantages = _to_go(each.rewards, 1)
            for t in range(len(advantages)):
                if len(alive := [p for p in peers if len(p.old) > t]) > 1:
                    energy = sum(p.energy[t] for p in alive) + 1e-8  # 0 while all weights so far are masked
                    advantages[t] -= sum(p.energy[t] * p.rewards[t:].sum() for p in alive) / energy
            return advantages
        case "gdpo":
            parts = torch.tensor(
                [[p.trajectory.score.metrics[key] for key in settings.gdpo_reward_keys] for p in peers]
            )
            parts = (parts - parts.mean(0)) / (parts.std(0) + 1e-6) if len(peers) > 1 else parts
            return parts[peers.index(each)] @ torch.tensor(settings.gdpo_reward_weights)
        case _ if len(peers) == 1:
            return own
        case "grpo_passk":
            second, best = totals.sort().values[-2:]
            return (own == best) * (best - second) / (totals.std() + 1e-6)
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
    return difference if kind in ("kl", "k1") else ((-difference).exp() + difference - 1).clamp(max=10)


def _correct(config, episodes, log_probs):
    """Sets each token's importance weight, and whether it is kept. Every sampled log-prob is -4."""
    settings, means = config.algorithm.rollout_correction, []
    for each, values in zip(episodes, log_probs, strict=True):
        log_ratio = values.detach() + 4
        weight = (each.per_sequence(torch.sum, log_ratio) if settings.rollout_is == "sequence" else log_ratio).exp()
        lower, upper = settings.rollout_is_lower, settings.rollout_is_threshold
        weight = weight * (weight > lower) * (weight < upper) if lower else weight.clamp(max=upper)
        each.weight = weight if settings.rollout_is else torch.ones_like(weight)
        means += [part[0] for part in weight.split(each.counts)] if settings.rollout_is == "sequence" else list(weight)
        bound = float(settings.rollout_rs_threshold or "inf")
        each.is_kept = {
            "token_k1": log_ratio.abs() < np.log(bound),
            "seq_mean_k2": each.per_sequence(torch.mean, log_ratio**2 / 2) < bound,
        }[settings.rollout_rs or "token_k1"]
    for each in episodes if settings.rollout_is_batch_normalize else ():
        each.weight = each.weight / torch.stack(means).mean()


@torch.no_grad()
def _pick(actor, episodes, news):
    settings = actor.policy_loss
    new, kept = torch.cat(news), torch.cat([each.is_kept for each in episodes])
    old, gains = (torch.cat([getattr(each, name) for each in episodes]) for name in ("proximal", "advantages"))
    scores = (new - new[kept].mean()) * (gains - gains[kept].mean())
    allowed, share = kept, settings.kl_cov_ratio
    if settings.loss_mode == "clip_cov":
        ratio = (new - old).exp()
        is_clipped = gains * ratio > gains * ratio.clamp(1 - actor.clip_ratio_low, 1 + actor.clip_ratio_high)
        allowed = kept & ~is_clipped & (scores > settings.clip_cov_lb) & (scores < settings.clip_cov_ub)
        scores = torch.cat([each.lots(update=each.group.draw // 2) for each in episodes])
        share = settings.clip_cov_ratio
    order = [place for place in scores.argsort(descending=True).tolist() if allowed[place]]
    picked = torch.zeros_like(kept)
    picked[order[: max(1, int(share * kept.sum()))]] = True
    assert 0 < picked.sum() < len(order)
    for each, part in zip(episodes, picked.split(list(map(len, news))), strict=True):
        each.picked = part


def _actor_loss(config, model, episodes):
    actor, distils, bypasses = config.actor, config.distillation, config.algorithm.rollout_correction.bypass_mode
    terms = [each.terms(model) for each in episodes]
    news = [each.among_kept(model) for each in episodes] if config.rollout.renormalize else [new for new, _ in terms]
    if bypasses:
        _correct(config, episodes, news)
    if actor.policy_loss.loss_mode.endswith("_cov"):
        _pick(actor, episodes, news)
    policy_mode = "seq-mean-token-mean" if actor.policy_loss.loss_mode in ("sapo", "geo_mean") else actor.loss_agg_mode
    policy, others = [], []
    for each, new, (whole, entropy) in zip(episodes, news, terms, strict=True):
        old = torch.full_like(new, -4) if bypasses else each.proximal
        losses = _policy_loss(actor, new, old, each.advantages, each)
        other = actor.kl_loss_coef * _kl(whole, each.reference, actor.kl_loss_type) * actor.use_kl_loss
        if distils.loss_mode:
            bound = distils.loss_max_clamp or 10
            kl = _kl(whole, each.teacher, distils.loss_mode).clamp(-bound, bound)
            losses, coef = losses * bool(distils.distillation_loss_coef), distils.distillation_loss_coef or 1
            if distils.use_policy_gradient:
                losses = losses + coef * _policy_loss(actor, new, old, -kl.detach(), each)
            else:
                other = other + coef * kl
        policy.append(_without_rejected(losses * each.weight, each, policy_mode))
        other = other - actor.entropy_coeff * entropy
        others.append(other if bypasses else _without_rejected(other, each, actor.loss_agg_mode))
    return aggregate(policy, policy_mode) + aggregate(others, actor.loss_agg_mode)


def _without_rejected(losses, each, mode):
    share = each.per_sequence(torch.mean, each.is_kept.float()) if mode == "seq-mean-token-mean" else torch.ones(1)
    return losses * each.is_kept / share.clamp(min=1e-9)


def _policy_loss(actor, new, old, advantages, each):
    ratio, bounds = (new - old).exp(), (1 - actor.clip_ratio_low, 1 + actor.clip_ratio_high)
    gain = torch.min(advantages * ratio, advantages * ratio.clamp(*bounds))
    match actor.policy_loss.loss_mode:
        case "cispo":
            return -ratio.clamp(*bounds).detach() * advantages * new
        case "sapo":
            tau = 1.05 - 0.05 * (advantages > 0)
            return -advantages * 4 / tau / (1 + (tau - tau * ratio).exp())
        case "gspo":  # the paper's form, which has the same gradient where a sequence has one advantage
            ratio = each.per_sequence(torch.mean, new - old).exp()
            return -torch.min(advantages * ratio, advantages * ratio.clamp(*bounds))
        case "gpg":
            return -advantages * new
        case "geo_mean":
            upper, lower = (new - old).clamp(max=actor.clip_ratio_high), (new - old).clamp(min=-actor.clip_ratio_low)
            logs = _without_rejected(torch.where(advantages > 0, upper, lower), each, "seq-mean-token-mean")
            return -advantages * each.per_sequence(torch.mean, logs).exp()
        case "dppo_tv" | "dppo_kl":
            p, q = old.exp(), new.exp()
            kl = p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()
            moved = (q - p).sign() * (kl if actor.policy_loss.loss_mode == "dppo_kl" else (q - p).abs())
            is_inside = torch.where(advantages > 0, moved <= actor.clip_ratio_high, moved >= -actor.clip_ratio_low)
            return -advantages * ratio.clamp(max=3).detach() * new * is_inside
        case "clip_cov":
            return -gain * ~each.picked
        case "kl_cov":
            return -advantages * ratio + each.picked * actor.policy_loss.ppo_kl_coef * (new - old).abs()
    return -torch.where(advantages < 0, torch.max(gain, 3 * advantages), gain)


def _critic_loss(config, model, episodes):
    losses, clip = [], config.critic.cliprange_value
    for each in episodes:
        values = each.values(model)
        near = each.old_values + (values - each.old_values).clamp(-clip, clip)
        losses.append(torch.max((values - each.returns) ** 2, (near - each.returns) ** 2) / 2)
    return aggregate(losses, config.actor.loss_agg_mode)
