"""The sampling kernels against torch's softmax and sort: compiled on a GPU, and in Triton's interpreter on a CPU."""

import pytest
import torch

from tests.support.jobs import on_ranks

SIZE = 151_936


def draws(ranks, logits, temperatures, rows, *cuts):
    from spmd_rl.rollout.backends.sglang.draw import draw_tokens
    from spmd_rl.rollout.backends.sglang.truncate import truncate

    torch.manual_seed(0)
    wider = torch.nn.functional.pad(logits.to(ranks.device), (0, 7), value=1e4)  # SGLang's buffer may be padded too
    inputs = wider.expand(rows, -1)[:, : logits.shape[1]], temperatures.to(ranks.device).expand(rows, 1).contiguous()
    found = draw_tokens(*inputs)
    if cuts:
        top_ks, top_ps = (torch.tensor(each, device=ranks.device).expand(rows).contiguous() for each in cuts)
        truncate(*inputs, top_ks.int(), top_ps, *found)
    return [each.cpu() for each in found]


def all_draws(ranks, cases):
    return {name: draws(ranks, *case) for name, case in cases.items()}


def mixed_rows():
    logits = 4 * torch.randn(6, SIZE, generator=torch.Generator().manual_seed(0))
    logits[0, : SIZE // 2], logits[1, 1:], logits[2, -1] = -torch.inf, -torch.inf, 90
    return logits + 200 * torch.arange(-3, 3)[:, None], torch.tensor([[1.0], [1.0], [1.0], [0.02], [0.7], [3.0]]), 6


def few_likely(rows):
    """Some share a lane, and a tenth of the odds is spread over all others."""
    odds = torch.full([1, 9000], 0.1 / 8995)
    odds[0, LIKELY] = torch.tensor(ODDS[:-1])
    return 0.5 * odds.log(), torch.tensor([[0.5]]), rows


LIKELY, ODDS = [3, 4099, 8195, 4000, 8999], [0.05, 0.3, 0.15, 0.1, 0.3, 0.1]
ALL = 1 << 30  # SGLang's top-k for none
CUTS = [1, 1, 1, 3, ALL, 1], [1.0, 1.0, 0.9, 1.0, 0.05, 1.0]  # of the mixed rows
KEPT = {"top_k": ((3, 1.0), [1, 2, 4]), "top_p": ((ALL, 0.8), [1, 2, 3, 4])}  # places in LIKELY


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(1000, id="cpu", marks=pytest.mark.sglang),
        pytest.param(50_000, id="gpu", marks=pytest.mark.gpu),
    ],
)
def results(request):
    broken = torch.zeros(3, 5000).index_put(
        (torch.arange(2), torch.tensor([4500, 7])), torch.tensor([torch.nan, torch.inf])
    )
    broken[2] = torch.nan
    cases = {"mixed": mixed_rows(), "likely": few_likely(request.param), "broken": (broken, torch.ones(3, 1), 3)}
    cases |= {f"{name} cut": (*cases[name], *cuts) for name, cuts in (("mixed", CUTS), ("broken", (2, 0.5)))}
    cases |= {name: (*few_likely(request.param // 5), *cuts) for name, (cuts, _) in KEPT.items()}
    cases["tied"] = (torch.arange(9000.0)[None] % 4000 // 2, torch.ones(1, 1), 8, 1, 1.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
        return on_ranks(1, all_draws, cases, is_cold=True)[0]


def test_log_probs_are_those_of_the_tokens(results):
    (logits, temperatures, rows), (tokens, log_probs) = mixed_rows(), results["mixed"]
    expected = (logits.double() / temperatures).log_softmax(-1)[range(rows), tokens]
    assert log_probs.tolist() == pytest.approx(expected.tolist(), abs=1e-3)
    assert tokens[0] >= SIZE // 2 and tokens[1:3].tolist() == [0, SIZE - 1]


def test_tokens_come_as_often_as_their_odds_say(results):
    tokens, _ = results["likely"]
    counts = torch.bincount(tokens, minlength=9000)[LIKELY]
    seen, expected = torch.cat([counts, len(tokens) - counts.sum()[None]]), len(tokens) * torch.tensor(ODDS)
    assert ((seen - expected) ** 2 / expected).sum() < 25  # chi-square with 5 degrees: 1 in 7,000 by chance


def test_each_row_is_cut_by_its_own_settings_and_keeps_the_log_probs_among_all(results):
    (logits, temperatures, rows), (tokens, log_probs) = mixed_rows(), results["mixed cut"]
    expected = (logits.double() / temperatures).log_softmax(-1)
    assert log_probs.tolist() == pytest.approx(expected[range(rows), tokens].tolist(), abs=1e-3)
    for row, token, top_k, top_p in zip(expected, tokens, *CUTS, strict=True):
        likelier = row[row > row[token]]
        assert len(likelier) < top_k and likelier.exp().sum() < top_p


@pytest.mark.parametrize("name", KEPT)
def test_the_tokens_that_are_kept_keep_their_proportions(results, name):
    (tokens, _), kept = results[name], KEPT[name][1]
    seen, odds = torch.bincount(tokens, minlength=9000)[LIKELY][kept], torch.tensor(ODDS)[kept]
    expected = len(tokens) * odds / odds.sum()
    assert seen.sum() == len(tokens) and ((seen - expected) ** 2 / expected).sum() < 20


def test_greedy_takes_the_first_of_equal_tokens(results):
    assert set(results["tied"][0].tolist()) == {3998}


@pytest.mark.parametrize("name", ["broken", "broken cut"])
def test_a_row_that_is_not_finite_gives_nan_and_a_token_that_exists(results, name):
    tokens, log_probs = results[name]
    assert log_probs.isnan().all() and tokens.min() >= 0 and tokens.max() < 5000
