"""One optimizer step's gradient, from our trainer on real ranks and from plain transformers."""

import random
from functools import partial

import torch
from spmd_rl.jobs.experience import add_advantages, to_batch

from spmd_rl.algorithms.choice import Algorithm
from spmd_rl.balance.distribute import Balancer
from spmd_rl.balance.workload import Workload
from spmd_rl.config.load import load_config
from spmd_rl.engine.models import Sources
from spmd_rl.engine.updater import Updater
from spmd_rl.models.source import ModelSource
from spmd_rl.parallel.dims import ParallelDims
from spmd_rl.parallel.topology import Topology
from spmd_rl.rollout.collector import Rollout
from spmd_rl.types import Group, Sample, Score, Task
from tests.support.models import VOCAB_SIZE, plain_log_probs, plain_model

MAX_RESPONSE = 90
TEMPERATURE = 0.8
# (prompt length, response lengths) per group
SHAPES = ((9, (1, 2, 3)), (1, (5, 12)), (14, (40, 90, 7, 7)), (4, (6,)))


def make_groups(shapes=SHAPES, seed=0):
    """Long responses have masked tokens in the middle, as a tool's reply would leave."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(VOCAB_SIZE) for _ in range(count)]

    def sample(count):
        mask = [int(not 10 <= place < 15) for place in range(count)]
        return Sample(tokens(count), mask, [-4.0] * count, [1] * count, score=Score(rng.random()))

    return [
        Group(draw, Task(draw, [], tokens(length), "", None, {}), [sample(count) for count in counts])
        for draw, (length, counts) in enumerate(shapes)
    ]


def make_uneven_groups():
    """The first group's rewards are equal, and the third's tokens were begun by earlier weights."""
    groups = make_groups()
    for sample in groups[0].samples:
        sample.score = Score(0.5)
    for sample in groups[2].samples:
        sample.weight_versions[:20] = [0] * len(sample.weight_versions[:20])
    return groups


def advantages_by_hand(group):
    scores = torch.tensor([sample.score.value for sample in group.samples])
    return scores / (1 + 1e-6) if len(scores) == 1 else (scores - scores.mean()) / (scores.std() + 1e-6)


def aggregate(losses, mode):
    """`losses` has a tensor of trained tokens' losses per sequence."""
    total = sum(each.sum() for each in losses)
    return {
        "token-mean": total / sum(map(len, losses)),
        "seq-mean-token-sum": total / len(losses),
        "seq-mean-token-mean": sum(each.mean() for each in losses) / len(losses),
        "seq-mean-token-sum-norm": total / len(losses) / MAX_RESPONSE,
    }[mode]


def plain_terms(model, group, sample):
    """(log-probs, entropies) of a sample's trained tokens."""
    everything = plain_log_probs(model, group.prompt.token_ids, sample.token_ids, TEMPERATURE)
    mask = torch.tensor(sample.mask, dtype=torch.bool)
    chosen = everything[range(len(everything)), sample.token_ids]
    return chosen[mask], -(everything.exp() * everything).sum(-1)[mask]


def plain_gradient(folder, groups, mode="token-mean", entropy_coeff=0.0):
    model, losses = plain_model(folder), []
    for group in groups:
        for sample, advantage in zip(group.samples, advantages_by_hand(group), strict=True):
            log_probs, entropy = plain_terms(model, group, sample)
            is_stale = (torch.tensor(sample.weight_versions) == 0)[torch.tensor(sample.mask) == 1]
            correction = torch.where(is_stale, (log_probs.detach() + 4).exp().clamp(max=2), 1)
            losses.append(-advantage * correction * log_probs - entropy_coeff * entropy)
    aggregate(losses, mode).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def rig_config(folder, settings):
    common = [f"rollout.temperature={TEMPERATURE}", f"data.max_response_length={MAX_RESPONSE}", "actor.optim.lr=0"]
    return load_config(
        [f"model.path={folder}", "data.train_files=x", "rollout.max_logprob_gap=100", *common, *settings]
    )


class Rig:
    """The training loop's own stages, from scored groups to the update."""

    def __init__(self, ranks, folder, settings=()):
        self.config, self.ranks = rig_config(folder, settings), ranks
        source, self.algorithm = ModelSource(self.config.model), Algorithm(self.config)
        self.workload, self.layout = Workload.of_model(source.text_config), ParallelDims.of(self.config, ranks.size)
        self.updater = None  # as on a rank that only samples
        if trainers := Topology(ranks, self.layout).trainers:
            self.updater = Updater(self.config, Sources.of(self.config, source, 104), self.algorithm, 1, trainers)
            self.policy = self.updater.policy

    def update(self, groups, budget, share_prefix=True):
        own = [group for group in groups if group.draw % self.ranks.size == self.ranks.rank]
        batch = add_advantages(
            to_batch(Rollout(own, [g.draw for g in groups], 1, {}), self.config, 104), self.algorithm
        )
        packs = self.ranks.on_first(lambda: self.updater.models.packs)
        mini_batches = Balancer(self.ranks, self.layout, self.workload, budget, share_prefix, not packs).distribute(
            batch
        )
        self.metrics = self.updater and self.updater.update(mini_batches, 1)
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
            found[learner.name].append({n: p.grad.full_tensor().to("cpu", copy=True) for n, p in parameters.items()})
            norm = type(learner.optimizer).step(learner.optimizer, 0.0, max_norm)
            if move:
                move(p.to_local() for p in parameters.values())
            return norm

        for learner in learners:
            learner.optimizer.step = partial(read, learner)
            if move:
                with learner.model.on_device(is_training=True):
                    move(p.to_local() for p in learner.model.parameters.values())
        self.update(*arguments, **options)
        return found


def relative_error(actual, expected):
    """The worst tensor's error, against its own size or a hundredth of the largest tensor's."""
    assert actual.keys() == expected.keys()
    floor = max(float(grad.norm()) for grad in expected.values()) / 100
    return max(float((actual[name] - grad).norm()) / max(float(grad.norm()), floor) for name, grad in expected.items())
