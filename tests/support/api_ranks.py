"""A script for torchrun that calls the Python API several times. Each rank writes down what it saw."""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import spmd_rl
from tests.support.jobs import digit_rows
from tests.support.leftovers import nothing_left
from tests.support.rewards import checksum

RANK = int(os.environ["RANK"])


class Curriculum(spmd_rl.TaskSource):
    """Its tasks depend on every score so far."""

    def __init__(self):
        self.history = []

    def get(self, draw):
        if RANK == 1 and draw > 0 and os.environ.get("FAULT") == "raise":
            raise KeyError("no such task")
        digit = (draw + round(100 * sum(sum(scores) for *_, scores in self.history))) % 10
        return spmd_rl.Task([{"role": "user", "content": str(digit)}], digit, id=f"digit {digit}")

    def update(self, results):
        self.history += [(result.draw, result.task_id, result.scores) for result in results]

    def state_dict(self):
        return {"history": self.history}

    def load_state_dict(self, state):
        self.history = state["history"]


async def episode(episode):
    if episode.draw == 5 and episode.index == 0 and os.environ.get("FAULT") == "ctrl-c":
        os.kill(os.getpid(), signal.SIGINT)
        await asyncio.to_thread(episode._gate.status.stop_requested.wait)
    await episode.generate()


def train(name, fault=""):
    os.environ["FAULT"] = fault
    source = Curriculum()
    with nothing_left():
        try:
            own = {"trainer.default_local_dir": folder / name}
            spmd_rl.train(*settings, own, data=source, rewards=[checksum], episode=episode)
        except BaseException as error:
            return [type(error).__name__, str(error)]
    return source.history


folder = Path(sys.argv[1])
settings = sys.argv[2:]
seen = {
    "failed": train("failed", fault="raise"),
    "unbroken": train("unbroken"),
    "interrupted": train("resumed", fault="ctrl-c"),
    "resumed": train("resumed"),
}
dist.init_process_group("gloo")
dist.group.WORLD.bound_device_id = gpu = torch.device("cuda", RANK)  # as init_process_group(device_id=...) does
with nothing_left():
    apart = {"rollout.ranks": 1, "trainer.total_training_steps": 1, "trainer.default_local_dir": folder / "apart"}
    seen["apart"] = len(spmd_rl.train(*settings, apart, data=digit_rows(5), rewards=[checksum]).metrics)
    seen["table"] = spmd_rl.generate(*settings, data=digit_rows(5)).to_pylist()
    seen["figures"] = spmd_rl.evaluate(data=seen["table"], rewards=[checksum])
assert dist.group.WORLD.bound_device_id == gpu
dist.all_reduce(torch.ones(1))  # the script's own group still works
dist.destroy_process_group()
(folder / f"{RANK}.json").write_text(json.dumps(seen))
