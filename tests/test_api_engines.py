"""The Python API on real SGLang, and on a GPU, from a script that has no `__main__` guard."""

import sys

import pytest
import torch
from safetensors.torch import save_file

from tests.support.engines import SGLANG_ON_CPU, SGLANG_ON_GPU
from tests.support.jobs import ROOT, Job, weights
from tests.support.models import GPU_SHAPE, make_model

SCRIPT = """
import asyncio, faulthandler, gc, multiprocessing, os, signal, sys, threading, time, zlib

import pytest, torch, zmq

import spmd_rl
from tests.support.jobs import digit_rows, largest_difference
from tests.support.leftovers import nothing_left
from tests.support.models import plain_log_probs, plain_model

print("the script began", flush=True)
faulthandler.dump_traceback_later(240, repeat=True)  # so that a hang shows its place
model, folder, *engine = sys.argv[1:]
sampling = [*engine, "data.max_prompt_length=16", "data.max_response_length=8"]
settings = {
    "model.path": model,
    "trainer.default_local_dir": folder,
    "trainer.total_training_steps": 3,
    "data.train_batch_size": 4,
    "rollout.n": 4,
    "actor.optim.lr": 1e-3,
    "reward.num_workers": 1,
}
rows = digit_rows(12)


async def episode(episode):
    if episode.draw == 4 and os.environ.pop("PRESS_CTRL_C", None):
        os.kill(os.getpid(), signal.SIGINT)
        while not episode._gate.status.stop_requested.is_set():
            await asyncio.sleep(0.01)
    await episode.generate()


def train(*changes):
    reward = lambda solution_str: zlib.crc32(solution_str.encode()) % 100 / 100
    return spmd_rl.train(*sampling, settings, *changes, data=rows, rewards=[reward], episode=episode)


def press_ctrl_c_while_sglang_starts():
    while not multiprocessing.active_children():
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGINT)


if "rollout.name=sglang" in engine:
    with nothing_left(), pytest.raises(KeyboardInterrupt, match="nothing to save"):
        threading.Thread(target=press_ctrl_c_while_sglang_starts, daemon=True).start()
        train()
    with nothing_left(), pytest.raises(spmd_rl.UsageError, match="its weights are broken"):  # while SGLang waits
        train({"model.path": f"{model}-broken", "trainer.default_local_dir": f"{folder}-broken"})
    assert all(each.closed for each in gc.get_objects() if issubclass(type(each), zmq.Socket))

os.environ["PRESS_CTRL_C"] = "1"
with nothing_left(), pytest.raises(KeyboardInterrupt) as kept:  # a notebook keeps its last exception too
    train()
assert os.listdir(f"{folder}/checkpoints") == ["step_1"]
del os.environ["PRESS_CTRL_C"]

with nothing_left():
    run = train()
assert [row["step"] for row in run.metrics] == [1, 2, 3]
assert max(row["rollout/logprob_gap"] for row in run.metrics) < 0.05
assert largest_difference(run.model, model) > 0

with nothing_left():
    fields = {"model.path": run.model, "data.output_fields": ["token_ids", "log_probs"]}
    table = spmd_rl.generate(*sampling, fields, data=rows[:4])
assert torch.cuda.memory_allocated() == 0
assert all(each.closed for each in gc.get_objects() if issubclass(type(each), zmq.Socket))
for row in table.to_pylist():
    prompt = [1, 3, 5 + int(row["question"]), 4]
    response = row["token_ids"][0]
    expected = plain_log_probs(plain_model(run.model), prompt, response)[range(len(response)), response]
    assert (expected - torch.tensor(row["log_probs"][0])).abs().mean() < 0.05
print("the script ended")
"""


@pytest.mark.parametrize(
    ("engine", "shape"),
    [
        pytest.param(SGLANG_ON_CPU, {}, id="cpu-sglang", marks=pytest.mark.sglang),
        pytest.param(SGLANG_ON_GPU, GPU_SHAPE, id="gpu-sglang", marks=pytest.mark.gpu),
        pytest.param(["rollout.name=hf"], GPU_SHAPE, id="gpu-hf", marks=pytest.mark.gpu),
    ],
)
def test_a_script_is_interrupted_resumes_and_generates_and_nothing_is_left(tmp_path, engine, shape):
    model = make_model(tmp_path / "start", "qwen2", initializer_range=0.04, **shape)
    broken = make_model(f"{model}-broken", "qwen2", **shape)
    tensors = weights(broken)
    tensors["model.norm.weight"] *= torch.nan
    save_file(tensors, f"{broken}/model.safetensors", {"format": "pt"})
    (script := tmp_path / "script.py").write_text(f"import sys; sys.path.append({str(ROOT)!r})\n{SCRIPT}")
    job = Job(model, tmp_path / "run", *engine, program=[sys.executable, script]).wait(seconds=880)
    assert job.stdout.count("the script began") == job.stdout.count("the script ended") == 1
    assert "Traceback" not in job.stderr
    job.assert_nothing_survives()
