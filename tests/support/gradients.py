"""One optimizer step's gradient, from our trainer on real ranks and from plain transformers."""

import copy
import random
from functools import partial

import numpy as np
import torch

from spmd_rl.algorithms.choice import skips_zero_advantages
from spmd_rl.algorithms.estimator import AdvantageEstimator
from spmd_rl.balance.distribute import Balancer
from spmd_rl.balance.workload import Workload
from spmd_rl.columns import to_batch
from spmd_rl.config.load import load_config
from spmd_rl.jobs.parts import build_updater, open_models
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.topology import Topology
from spmd_rl.types import Group, Score, Sequence, Task, Trajectory
from tests.support.models import VOCAB_SIZE, plain_log_probs, plain_model

MAX_RESPONSE = 90
TEMPERATURE = 0.8
_TOPOLOGIES = {}  # shared between rigs, since each process group has threads of its own
# (prompt length, response lengths) per group
SHAPES = ((9, (1, 2, 3)), (1, (5, 12)), (14, (40, 90, 7, 7)), (4, (6,)))


def sampled(token_ids, loss_mask):
    return Sequence(token_ids, loss_mask, [-4.0] * len(token_ids), [1] * len(token_ids))


def make_groups(shapes=SHAPES, seed=0):
    """Long responses have masked tokens in the middle, as a tool's reply would leave."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(VOCAB_SIZE) for _ in range(count)]

    def trajectory(prompt, count):
        mask = [0] * len(prompt) + [int(not 10 <= place < 15) for place in range(count)]
        return Trajectory([sampled(prompt + tokens(count), mask)], score=Score(rng.random()))

    prompts = [tokens(length) for length, _ in shapes]
    return [
        Group(draw, Task([]), prompt, [trajectory(prompt, count) for count in counts])
        for draw, (prompt, (_, counts)) in enumerate(zip(prompts, shapes, strict=True))
    ]


def make_agent_groups():
    """Trajectories of several sequences. Each later one keeps all, a part or none of the history before it."""
    rng = random.Random(1)
    groups = make_groups(((9, (4, 2, 20)), (1, (5, 12)), (14, (30, 6, 7, 7)), (4, (6,))))
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    plans = ["grow grow", "", "cut fresh", "retry", "fresh silent grow", "cut cut grow", "same", "", "silent", "cut"]
    for trajectory, plan in zip(trajectories, plans, strict=True):
        for move in plan.split():
            last = trajectory.sequences[-1]
            first_sampled = [*last.loss_mask, 1].index(1)
            kept = {"cut": len(last) - 2, "fresh": 0, "retry": first_sampled}.get(move, len(last))
            context = last.token_ids[:kept] + [rng.randrange(VOCAB_SIZE) for _ in range(2 * (move != "retry"))]
            turn = [rng.randrange(VOCAB_SIZE) for _ in range(0 if move == "silent" else rng.randint(1, 8))]
            following = sampled(context + turn, [0] * len(context) + [1] * len(turn))
            trajectory.sequences.append(copy.deepcopy(last) if move == "same" else following)
    return groups


def make_uneven_groups():
    """The first group's rewards are equal, and the third's tokens were begun by earlier weights."""
    groups = make_groups()
    for trajectory in groups[0].trajectories:
        trajectory.score = Score(0.5)
    for trajectory in groups[2].trajectories:
        versions = trajectory.sequences[0].weight_version
        versions[:34] = [0] * len(versions[:34])
    return groups


def trained(trajectory, array):
    """That array's values at the trajectory's trained tokens."""
    pairs = (zip(getattr(each, array), each.loss_mask, strict=True) for each in trajectory.sequences)
    return torch.tensor([value for pair in pairs for value, is_trained in pair if is_trained])


def advantages_by_hand(group):
    scores = torch.tensor([trajectory.score.value for trajectory in group.trajectories])
    return scores / (1 + 1e-6) if len(scores) == 1 else (scores - scores.mean()) / (scores.std() + 1e-6)


def aggregate(losses, mode):
    """`losses` has a tensor of trained tokens' losses per trajectory."""
    total = sum(each.sum() for each in losses)
    return {
        "token-mean": total / sum(map(len, losses)),
        "seq-mean-token-sum": total / len(losses),
        "seq-mean-token-mean": sum(each.mean() for each in losses) / len(losses),
        "seq-mean-token-sum-norm": total / len(losses) / MAX_RESPONSE,
    }[mode]


def plain_terms(model, trajectory):
    """(log-probs, entropies) of a trajectory's trained tokens, from one plain pass over each sequence."""
    passes = [plain_log_probs(model, s.token_ids[:1], s.token_ids[1:], TEMPERATURE) for s in trajectory.sequences]
    everything = torch.cat(passes)[torch.tensor([m for s in trajectory.sequences for m in s.loss_mask[1:]]) == 1]
    chosen = everything[range(len(everything)), trained(trajectory, "token_ids")]
    return chosen, -(everything.exp() * everything).sum(-1)


def plain_gradient(folder, groups, mode="token-mean", entropy_coeff=0.0):
    model, losses = plain_model(folder), []
    for group in groups:
        for trajectory, advantage in zip(group.trajectories, advantages_by_hand(group), strict=True):
            log_probs, entropy = plain_terms(model, trajectory)
            is_stale = trained(trajectory, "weight_version") == 0
            correction = torch.where(is_stale, (log_probs.detach() + 4).exp().clamp(max=2), 1)
            losses.append(-advantage * correction * log_probs - entropy_coeff * entropy)
    aggregate(losses, mode).backward()
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in model.named_parameters()
    }


def rig_config(folder, settings):
    common = [f"rollout.temperature={TEMPERATURE}", f"data.max_response_length={MAX_RESPONSE}", "actor.optim.lr=0"]
    common += ["data.max_prompt_length=14"]
    return load_config(
        [f"model.path={folder}", "data.train_files=x", "rollout.max_logprob_gap=100", *common, *settings]
    )


class Rig:
    """The training loop's own stages, from scored groups to the update."""

    def __init__(self, ranks, folder, settings=()):
        self.config = config = rig_config(folder, settings)
        self.ranks = ranks
        self._loaded = {}  # each learner's first weights, to which `gradients` goes back
        sources = open_models(config)
        self.estimator = AdvantageEstimator(config.algorithm, config.reward.overlong_buffer, lambda _: MAX_RESPONSE)
        self.workload = Workload.of_model(sources.policy.spec)
        self.dims = ParallelDims.of(config.rollout, config.actor, ranks.size)
        self.updater = None  # as on a rank that only samples
        if (key := (id(ranks), self.dims)) not in _TOPOLOGIES:
            _TOPOLOGIES[key] = Topology(ranks, self.dims)
        if trainers := _TOPOLOGIES[key].trainers:
            self.updater = build_updater(config, sources, trainers, self.estimator, total_steps=2)
            self.policy = self.updater.policy

    def update(self, groups, budget, share_prefix=True):
        """The second step of a run, so that tokens of weight version 1 are fresh."""
        config = self.config
        config.actor.share_prefix = share_prefix
        own = self.estimator.per_trajectory(groups[self.ranks.rank :: self.ranks.size])
        size = config.actor.ppo_mini_batch_size or len(groups)
        batch = to_batch(own, [g.draw for g in groups], size, skips_zero_advantages(config))
        packs = self.ranks.on_first(lambda: not any(model.packing_obstacle for model in self.updater.models))
        balancer = Balancer(self.ranks, self.dims, self.workload, lambda: budget, share_prefix, packs)
        mini_batches = balancer.distribute(batch)
        self.metrics = self.updater and self.updater.update(mini_batches, 2)
        return self.metrics

    def gradient(self, *arguments, **options):
        """The actor's first."""
        return self.gradients(*arguments, **options).get("actor", [None])[0]

    def gradients(self, *arguments, move=None, **options):
        """Per learner, at each optimizer step. `move` changes the weights at the start, and in place of each step."""
        learners = self.updater.learners if self.updater else []
        found = {learner.name: [] for learner in learners}

        def read(learner, lr, max_norm):
            parameters = learner.model.parameters
            found[learner.name].append(whole_gradients(learner.model))
            norm = type(learner.optimizer).step(learner.optimizer, 0.0, max_norm)
            if move:
                move(p.to_local() for p in parameters.values())
            return norm

        for learner in learners:
            learner.optimizer.step = partial(read, learner)
            if move:
                with learner.model.on_device(is_training=True), torch.no_grad():
                    shards = [p.to_local() for p in learner.model.parameters.values()]
                    torch._foreach_copy_(shards, self._loaded.setdefault(learner.name, [s.clone() for s in shards]))
                    move(shards)
        self.update(*arguments, **options)
        return found


def whole_gradients(model):
    """In one gather: one for each parameter would be most of a tiny model's collectives."""
    shards = model.trainers.shards.gather({n: p.grad.to_local().cpu().numpy() for n, p in model.parameters.items()})
    size = model.trainers.ep_group.size
    by_expert = [shard for ep_rank in range(size) for shard in shards[ep_rank::size]]
    parts = {name: by_expert if ".experts." in name else shards for name in model.parameters}
    return {name: torch.from_numpy(np.concatenate([shard[name] for shard in parts[name]])) for name in parts}


def relative_error(actual, expected):
    """The worst tensor's error, against its own size or a hundredth of the largest tensor's."""
    assert actual.keys() == expected.keys()
    floor = max(float(grad.norm()) for grad in expected.values()) / 100
    return max(float((actual[name] - grad).norm()) / max(float(grad.norm()), floor) for name, grad in expected.items())
