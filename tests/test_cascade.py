"""Cascade attention: compiled on a GPU, and in Triton's interpreter on a CPU."""

import random
from collections import Counter
from dataclasses import dataclass
from importlib import metadata
from unittest import mock

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from spmd_rl.config.schema import RolloutConfig
from spmd_rl.errors import UsageError
from spmd_rl.rollout.backends.choice import choose_engine
from spmd_rl.rollout.backends.sglang.cascade_plan import Planner
from tests.support.engines import PLATFORMS, SGLANG_ON_CPU, SGLANG_ON_GPU
from tests.support.jobs import on_ranks, read_jsonl, run, small_run, write_jsonl
from tests.support.models import GPU_SHAPE, INTERPRETED_SHAPE, make_model, plain_log_probs, plain_model

BURST = 70
INTERPRETED = {"env": {"TRITON_INTERPRET": "1"}, "is_cold": False}  # only the scheduler needs it, and that starts anew


@pytest.fixture
def patched_sglang():
    if metadata.version("sglang") != "0.5.17":
        pytest.skip("cascade attention is a patch of 0.5.17")


@dataclass(eq=False)
class Node:
    """Its key is its slots in the cache."""

    parent: "Node | None"
    key: list[int]

    def slots(self):
        return (self.parent.slots() if self.parent else []) + self.key


def random_batch(seed, count, longest):
    """Each request's node in a random radix tree, and all its slots."""
    rng = random.Random(seed)
    free = iter(range(1, 10**9))
    nodes = [Node(None, [])]
    for _ in range(rng.randint(1, count)):
        nodes.append(Node(rng.choice(nodes[-3:]), [next(free) for _ in range(rng.choice([1, 63, 64, longest]))]))
    ends = rng.choices(nodes, k=count)
    return ends, [node.slots() + [next(free) for _ in range(rng.randint(1, longest))] for node in ends]


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_has_each_token_of_each_request_once_and_fits_its_room(seed):
    rng = random.Random(seed)
    planner, count = Planner(rng.choice([4, 10, 64]), rng.choice([2, 132])), rng.choice([1, 5, 60])
    nodes, slots = random_batch(seed, count, rng.choice([100, 1500]))
    plan = planner.plan(nodes, list(map(len, slots)))
    assert all(len(used) <= len(room) for used, room in zip(plan, planner.empty_plan(count), strict=True))
    read = {}
    for first, members, row, start, end in plan.pieces.tolist():
        assert 1 <= members <= planner.rows_per_piece
        read |= dict.fromkeys(range(first, first + members), slots[row][start:end])
    for row in range(count):
        parts = plan.parts[plan.bounds[row] : plan.bounds[row + 1]]
        assert set(plan.rows[parts]) == {row}
        assert Counter(slot for part in parts for slot in read[part]) == Counter(slots[row])


def test_a_system_prompt_and_each_groups_prompt_are_read_once():
    system = Node(Node(None, []), [0] * 4000)
    groups = [Node(system, [0] * 500) for _ in range(2)]
    pieces = Planner(10, 132).plan(groups * 5, [4600] * 10).pieces
    assert (pieces[:, 4] - pieces[:, 3]).sum() == 4000 + 2 * 500 + 10 * 100


def attention_error(device, count, heads, kv_heads, size, longest=150):
    """The batch has two rows of padding, and its queries are part of a wider tensor, as in SGLang."""
    from spmd_rl.rollout.backends.sglang.cascade import CascadeAttention

    torch.manual_seed(count)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    nodes, slots = random_batch(count, count, longest)
    cache = torch.randn(2, 1 + max(map(max, slots)), kv_heads, size).to(device, dtype)
    queries = torch.randn(count + 2, heads + 2, size).to(device, dtype)[:, :heads]
    table = torch.zeros(count + 2, max(map(len, slots)), dtype=torch.int32, device=device)
    table_rows, lengths = torch.randperm(count + 2).to(device), torch.tensor([*map(len, slots), 1, 1], device=device)
    expected = torch.zeros(count + 2, heads, size, device=device)
    for row, own in enumerate(slots):
        table[table_rows[row], : len(own)] = torch.tensor(own)
        keys, values = cache[:, own].float().transpose(1, 2)
        query = queries[row, :, None].float()
        expected[row] = scaled_dot_product_attention(query, keys, values, scale=0.3, enable_gqa=True)[:, 0]
    attention = CascadeAttention(heads, kv_heads, count + 9, device)
    attention.plan([None] * (count + 9), [90] * (count + 9))  # nothing of it may stay
    attention.plan(nodes, [len(own) + BURST for own in slots])
    found = attention(queries, cache, table, (table_rows, lengths), 0.3)
    return ((found - expected.flatten(1)).norm(dim=1).max() / expected[0].norm()).item()


def attention_errors(ranks):
    cases = [(1, 2, 2, 32), (9, 14, 2, 64)]
    cases += [(70, 12, 2, 128, 1500), (8, 12, 2, 128, 5000)] if ranks.device.type == "cuda" else [(65, 6, 1, 32, 20)]
    return [attention_error(ranks.device, *case) for case in cases]


@pytest.mark.parametrize("is_gpu", PLATFORMS)
def test_it_equals_torchs_attention_for_each_request(monkeypatch, is_gpu):
    monkeypatch.setenv("TRITON_INTERPRET", str(int(not is_gpu)))
    errors = on_ranks(1, attention_errors, is_cold=True)[0]
    assert all(error < (0.02 if is_gpu else 1e-5) for error in errors), errors


def compile_for_hopper(ranks):
    """Returns each kernel's shared memory."""
    import triton
    from triton.backends.compiler import GPUTarget

    from spmd_rl.rollout.backends.sglang import cascade

    hopper = {"get_current_target.return_value": GPUTarget("cuda", 90, 32), "get_current_device.return_value": 0}
    triton.runtime.driver.set_active(mock.Mock(**hopper))
    kernels = []
    for kernel in (cascade._attend, cascade._merge):
        kernel.run = lambda *args, run=kernel.run, **options: kernels.append(run(*args, **options | {"warmup": True}))
    states, numbers = torch.zeros(100, 14, 128).bfloat16(), torch.zeros(4, 4, dtype=torch.int32)
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        attention = cascade.CascadeAttention(12, 2, 100, ranks.device)
        for batch in (4, 100):
            attention(states[:batch, :12], [states[:, :2]] * 2, numbers, [numbers[0].long()] * 2, 0.1)
    return [kernel.metadata.shared for kernel in kernels]


@pytest.mark.sglang
def test_the_kernels_compile_for_hopper_and_two_programs_fit_a_multiprocessor():
    sizes = on_ranks(1, compile_for_hopper, is_cold=True)[0]
    assert len(sizes) == 4 and max(sizes) <= 113 << 10


@pytest.mark.usefixtures("patched_sglang")
@pytest.mark.parametrize(("name", "steps"), [("qwen2", 5), ("qwen3", 1)])
@pytest.mark.parametrize("is_gpu", PLATFORMS)
def test_sglang_with_it_gives_transformers_log_probs(tmp_path, name, steps, is_gpu):
    shape = GPU_SHAPE | {"head_dim": 128, "initializer_range": 0.06} if is_gpu else INTERPRETED_SHAPE
    model = make_model(tmp_path / "start", name, **shape)
    questions = [{"question": "0123456789" * 7 + digit * 70} for digit in "123456"[: 6 if is_gpu else 2]]
    own = [f"model.path={model}", f"data.path={write_jsonl(tmp_path / 'in.jsonl', questions)}"]
    own += [f"data.output_path={tmp_path}/out.jsonl", "data.output_fields=[token_ids,log_probs]"]
    own += [f"data.max_response_length={100 if is_gpu else 8}", f"rollout.n={7 if is_gpu else 2}"]
    own += ["rollout.cascade_attention=true", f"rollout.decode_steps={steps}"]
    env = {"TRITON_INTERPRET": str(int(not is_gpu))}
    job = run("generate", *own, *(SGLANG_ON_GPU if is_gpu else SGLANG_ON_CPU), env=env, is_cold=False)
    assert "SGLang's own attention" not in job.stderr
    reference = plain_model(model)
    for row in read_jsonl(tmp_path / "out.jsonl"):
        prompt = [1, 3, *(5 + int(digit) for digit in row["question"]), 4]
        for ids, log_probs in zip(row["token_ids"], row["log_probs"], strict=True):
            expected = plain_log_probs(reference, prompt, ids)[range(len(ids)), ids]
            assert log_probs == pytest.approx(expected.tolist(), abs=0.15 if is_gpu else 1e-4)


@pytest.mark.sglang
@pytest.mark.usefixtures("patched_sglang")
def test_it_follows_syncs_and_partial_rollouts(tmp_path):
    model = make_model(tmp_path / "start", "llama", **INTERPRETED_SHAPE)
    rows = write_jsonl(tmp_path / "in.jsonl", [{"question": digit * 70, "answer": digit} for digit in "1234"])
    own = ["data.max_prompt_length=80", "data.train_batch_size=1", "rollout.n=2", "trainer.total_training_steps=3"]
    own += ["rollout.cascade_attention=true", "rollout.decode_steps=3", "rollout.max_staleness=1"]
    job = run("train", *small_run(model, rows, tmp_path), *SGLANG_ON_CPU, *own, **INTERPRETED)
    assert "SGLang's own attention" not in job.stderr
    gaps = [
        row["rollout/logprob_gap"] for row in read_jsonl(tmp_path / "metrics.jsonl") if "rollout/logprob_gap" in row
    ]
    assert max(gaps) < 1e-4


@pytest.mark.parametrize("setting", [{"cascade_attention": True}, {"decode_steps": 4}])
def test_a_key_of_our_patches_is_refused_with_another_sglang(monkeypatch, setting):
    monkeypatch.setattr(metadata, "version", lambda _: "1.0.1")
    with pytest.raises(UsageError, match=f"rollout.{next(iter(setting))} needs SGLang 0.5.17"):
        choose_engine(RolloutConfig(name="sglang", **setting), torch.device("cpu"))


@pytest.mark.sglang
@pytest.mark.usefixtures("patched_sglang")
@pytest.mark.parametrize(
    ("head_size", "settings", "reason"),
    [
        (16, [], "this model's attention"),
        (32, ["rollout.engine_kwargs.prefill_attention_backend=triton"], "its attention is torch_native and triton"),
    ],
)
def test_elsewhere_sglangs_attention_stays_and_a_line_says_so(tmp_path, digits, head_size, settings, reason):
    model = make_model(tmp_path / "start", "qwen3", **INTERPRETED_SHAPE | {"head_dim": head_size})
    own = [f"model.path={model}", f"data.path={digits}", f"data.output_path={tmp_path}/out.jsonl"]
    own += ["data.max_response_length=2", "rollout.cascade_attention=true", *settings]
    job = run("generate", *SGLANG_ON_CPU, *own, **INTERPRETED)
    assert job.stderr.count(f"SGLang's own attention decodes, since {reason}") == 1
