"""What keeps the comparison with the peer fair."""

import pytest

from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16, 32, 64])
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_peers_trial_stands_for_the_tokens_of_a_measured_step(name, size):
    workload = WORKLOADS[name]
    lengths, trial = sorted(workload.lengths(2)), workload.trial_micro_batches(size)
    widths = [max(lengths[start : start + size]) for start in range(0, len(lengths), size)]
    assert sum(count for _, count in trial) == pytest.approx(len(widths))
    assert sum(width * count for width, count in trial) == pytest.approx(sum(widths), rel=0.15)
    assert trial[-1][0] >= max(widths)
