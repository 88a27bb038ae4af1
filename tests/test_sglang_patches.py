"""Our patches on SGLang's own classes, for faults that a job in float32 on a CPU cannot show."""

import subprocess
import sys
from array import array
from importlib import import_module, metadata
from types import SimpleNamespace

import pytest
import torch

from spmd_rl.rollout.backends.sglang.patches import weight_loader

pytestmark = pytest.mark.sglang
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def only_the_patched_version():
    if metadata.version("sglang") != "0.5.17":
        pytest.skip("these are patches of 0.5.17")


@pytest.mark.parametrize(("module", "name"), [("glm4_moe", "Glm4MoeGate"), ("glm4_moe_lite", "Glm4MoeLiteGate")])
def test_a_sync_reaches_a_glm_router_that_has_run_in_bfloat16(module, name):
    gate = getattr(import_module(f"sglang.srt.models.{module}"), name)
    router = gate(SimpleNamespace(n_routed_experts=4, hidden_size=8)).bfloat16().requires_grad_(False)
    router.load_weights = lambda tensors: [router.get_parameter(name).copy_(tensor) for name, tensor in tensors]
    hidden, weight = torch.randn(3, 8).bfloat16(), torch.randn(4, 8).bfloat16()
    router(hidden)
    begin, finish = (weight_loader.control_message(action, "tower", CPU) for action in ("begin", "finish"))
    bucket = weight_loader.bucket_message([("weight", weight), ("e_score_correction_bias", torch.zeros(4))], CPU)
    for message in (begin, bucket, finish):
        weight_loader.handle_message(router, [message])
    assert not weight_loader.read_report(finish[1])
    torch.testing.assert_close(router(hidden), hidden.float() @ weight.float().T)


def test_a_sync_restores_a_norm_without_a_weight_after_sleep():
    from sglang.srt.layers.layernorm import RMSNorm

    norm = RMSNorm(8, has_weight=False)
    norm.weight.zero_()  # as sleep leaves all but parameters and buffers
    model = torch.nn.Sequential(norm, torch.nn.Linear(1, 1))
    weight_loader.handle_message(model, [weight_loader.control_message("finish", "tower", CPU)])
    hidden = torch.randn(3, 8)
    torch.testing.assert_close(norm.forward_native(hidden), torch.nn.functional.rms_norm(hidden, [8], eps=1e-6))


def test_the_scheduler_waits_for_kernels_before_its_first_sleep(monkeypatch):
    from sglang.srt.utils import torch_memory_saver_adapter as adapter

    from spmd_rl.rollout.backends.sglang.patches import sleep
    from spmd_rl.rollout.backends.sglang.patches.sampler import FusedEngine

    events = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: events.append("wait"))
    monkeypatch.setattr(adapter, "_memory_saver", SimpleNamespace(pause=lambda tag: events.append(tag)), raising=False)
    monkeypatch.setattr(sleep.MemorySaver, "pause", sleep.MemorySaver.pause)  # so that the patch is undone
    monkeypatch.setattr(sleep.Engine, "run_scheduler_process_func", lambda: sleep.MemorySaver().pause("weights"))
    FusedEngine.run_scheduler_process_func()
    assert events == ["wait", "weights"]


def test_the_module_that_all_versions_share_imports_no_patch_of_this_one():
    script = "import sys, spmd_rl.rollout.backends.sglang.engine; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "patches.weight_loader" in modules and "patches.launch" not in modules


def test_the_next_forward_leaves_routes_alone_that_are_not_yet_on_the_host():
    from sglang.srt.state_capturer.base import BaseTopkCapturer

    from spmd_rl.rollout.backends.sglang.patches import route_capture

    capturer = BaseTopkCapturer(8, 4, 1, 2, "cpu", "routes")
    capturer.capture(0, torch.tensor([[1, 2]]))
    batch = SimpleNamespace(out_cache_loc=torch.tensor([5]))
    pending = route_capture._on_forward_end(capturer, batch, False, None, no_copy_to_cpu=True)
    capturer.capture(0, torch.tensor([[3, 4]]))
    pending.finalize()
    assert capturer.host_cache.buffer[5].tolist() == [[1, 2]]


@pytest.mark.parametrize(("tokens", "most"), [([1, 9, 1], 8), ([1, 6, 9], 8), ([1, 1, 6], 2)])
def test_a_burst_ends_for_the_reason_that_single_steps_do(tokens, most):
    """6 stops, and 9 is outside the vocabulary, as after NaN."""
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    from spmd_rl.rollout.backends.sglang.patches import earliest_end

    sampling = SamplingParams(max_new_tokens=most, stop_token_ids=[6])
    sampling.normalize(None)
    single, burst = (Req("id", "", array("q", [1]), sampling, vocab_size=7) for _ in range(2))
    while not single.finished():
        single.output_ids.append(tokens[len(single.output_ids)])
        single.update_finish_state()
    burst.output_ids.extend(tokens)
    earliest_end._update_finish_state(burst, 3)
    assert burst.finished_reason.to_json() == single.finished_reason.to_json()
    assert burst.output_ids[: burst.finished_len] == single.output_ids
