"""How well the real planner balances many ranks, on simulated long-tailed lengths. Needs no GPU.

python -m benchmarks.ranks
"""

import time
from dataclasses import dataclass

import numpy as np
from transformers import Qwen2Config

from benchmarks.workloads import SAMPLES, SHAPES
from spmd_rl.balance.plan import plan_ranks
from spmd_rl.balance.workload import Workload
from spmd_rl.models.spec import ModelSpec
from spmd_rl.types import TOKEN_ARRAYS

RANK_COUNTS = (8, 64, 512, 1024)
_BUDGET = 16384
_TOKEN_BYTES = sum(np.dtype(array["dtype"]).itemsize for array in TOKEN_ARRAYS.values())


@dataclass(frozen=True)
class Outcome:
    excess: float  # of the busiest rank's load over a bound that no plan can beat
    most_tokens: float  # that a rank computes
    mean_bytes: float  # of tokens that a rank receives
    most_bytes: float
    seconds: float


def simulate(ranks: int, sequences_per_rank: int, seed: int) -> Outcome:
    rng = np.random.default_rng(seed)
    groups = np.arange(ranks * sequences_per_rank) // SAMPLES
    prompts = rng.integers(50, 1000, groups[-1] + 1)[groups]
    responses = rng.lognormal(np.log(512), 0.9, len(groups)).clip(8, 8192).astype(int)
    lengths = prompts + responses - 1  # the last token is only a target
    shared = np.where(np.diff(groups, prepend=-1) == 0, prompts, 0)
    workload = Workload.of_model(ModelSpec.of(Qwen2Config(**SHAPES["7b"])))
    start = time.perf_counter()
    plan = plan_ranks(groups, lengths, shared, ranks, _BUDGET, workload)
    seconds = time.perf_counter() - start
    rank_of_row = plan.rank_of_unit[plan.unit_of_row]

    prompt_costs = workload.cost(prompts)
    costs = workload.cost(responses - 1, prompts)
    bound = max((prompt_costs[::SAMPLES].sum() + costs.sum()) / ranks, (prompt_costs + costs).max())
    starts_unit = np.diff(plan.unit_of_row, prepend=-1) > 0
    loads = np.bincount(rank_of_row, prompt_costs * starts_unit + costs, ranks)
    received = np.bincount(rank_of_row, _TOKEN_BYTES * (prompts + responses), ranks)  # a row has its own prompt
    tokens = np.bincount(plan.rank_of_unit, plan.tokens_of_unit)
    return Outcome(loads.max() / bound - 1, tokens.max(), received.mean(), received.max(), seconds)


def main() -> None:
    print("The worst of 10 seeds:\n| Sequences a rank | Ranks | Over the bound | Mean KB | Most KB | Seconds |")
    for sequences in (32, 128):
        for ranks in RANK_COUNTS:
            outcomes = [vars(simulate(ranks, sequences, seed)) for seed in range(10)]
            excess, _, mean, most, seconds = (max(outcome[name] for outcome in outcomes) for name in outcomes[0])
            print(f"| {sequences} | {ranks} | {excess:.1%} | {mean / 1e3:.0f} | {most / 1e3:.0f} | {seconds:.2f} |")


if __name__ == "__main__":
    main()
