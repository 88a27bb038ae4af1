"""Starts the real command line, alone or under torchrun, and reads what it wrote."""

import contextlib
import importlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from tests.support import preloaded

ROOT = Path(__file__).parents[2]
REWARDS = str(Path(__file__).with_name("rewards.py"))
started_jobs = []  # since the present test began


def shared_data(name):
    path = Path(os.environ.get("SPMD_RL_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{name} is not in {path.parent}; SPMD_RL_TEST_DATA names the folder of public data sets")
    return str(path)


class Job:
    """`fault` is (name in tests.support.faults, its arguments...), injected in each rank before the command.

    In the suites that CI runs it is forked (see preloaded.py), unless it is cold or has its own program.
    One with its own environment is cold by default, since libraries read some variables when they are imported.
    """

    may_fork = False  # conftest.py sets this

    def __init__(
        self, *arguments, ranks=0, fault=None, module="spmd_rl", torchrun=(), env=None, program=None, is_cold=None
    ):
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", *torchrun]
        launcher = [*launcher, f"--nproc_per_node={ranks}"] if ranks else []
        target = ["tests.support.faults", json.dumps(fault)] if fault else [module]
        command = [*(program or [sys.executable, *launcher, "-m", *target]), *map(str, arguments)]
        self._tag = uuid.uuid4().hex
        self._files = [tempfile.TemporaryFile("a+", errors="replace") for _ in range(2)]  # noqa: SIM115
        is_cold = bool(env) if is_cold is None else is_cold
        self._is_forked = self.may_fork and not (is_cold or program)
        env = os.environ | {"TEST_JOB": self._tag, "OMP_NUM_THREADS": "1"} | (env or {})
        if self._is_forked:
            self.process = preloaded.start(command[2:], self._files, ROOT, env)
        else:
            self.process = subprocess.Popen(command, stdout=self._files[0], stderr=self._files[1], cwd=ROOT, env=env)
        started_jobs.append(self)

    @property
    def stdout(self):
        return self._read(0)

    @property
    def stderr(self):
        return self._read(1)

    def wait(self, code=0, seconds=600):
        """`code=None` accepts any failure."""
        try:
            found = self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            self.kill()
            pytest.fail(f"still running after {seconds} s:\n{self.stderr[-6000:]}")
        assert found != 0 if code is None else found == code, f"exit status {found}:\n{self.stderr[-6000:]}"
        return self

    def wait_until(self, condition, seconds=420):
        deadline = time.monotonic() + seconds
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                pytest.fail(f"the job ended, or never got there:\n{self.stderr[-6000:]}")
            time.sleep(0.02)
        return self

    def processes(self):
        """All that it started, found by their environment or their log, since an orphan has no parent to ask."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("TEST_JOB") == self._tag or self._writes_the_log(process):
                    found.append(process)
        return found

    def rank(self, number):
        children = psutil.Process(self.process.pid).children()
        if self._is_forked:  # /proc shows the environment from before the fork
            return sorted(children, key=lambda child: (child.create_time(), child.pid))[number]
        return next(child for child in children if child.environ().get("RANK") == str(number))

    def assert_nothing_survives(self, others=()):
        _, alive = psutil.wait_procs([*self.processes(), *others], timeout=10)
        assert [p for p in alive if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()

    def _writes_the_log(self, process):
        return os.path.samestat(Path(f"/proc/{process.pid}/fd/2").stat(), os.fstat(self._files[1].fileno()))

    def _read(self, number):
        return os.pread(self._files[number].fileno(), 1 << 24, 0).decode(errors="replace")


def run(*arguments, code=0, **options):
    return Job(*arguments, **options).wait(code)


def on_ranks(count, function, *arguments, is_cold=False, package=None):
    """Calls `function(ranks, *arguments)` on real ranks, and returns each one's result.

    `package` is a folder with a copy of spmd_rl, which the ranks then import.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        module = "tests.support.other_package" if package else "tests.support.rank_main"
        run(folder, *filter(None, [package]), ranks=count, module=module, is_cold=is_cold)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def job_on(ranks, command, arguments, **options):
    """Runs `train` or `sft` on ranks that are there already, inside `on_ranks`."""
    from spmd_rl.config.load import load_config
    from spmd_rl.runtime.event_loop import BackgroundLoop

    job = getattr(importlib.import_module(f"spmd_rl.jobs.{command}"), command)
    with contextlib.closing(BackgroundLoop(ranks.device)) as loop:
        job(load_config(arguments, command), ranks, loop, **options)


def read_samples(path):
    """Without the sampler's log-probs, whose rounding depends on the ranks."""
    return [{name: value for name, value in row.items() if name != "log_probs"} for row in read_jsonl(path)]


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    """Whole lines only: the file may be growing."""
    return [json.loads(line) for line in Path(path).read_bytes().split(b"\n")[:-1]] if Path(path).exists() else []


def steps_logged(folder):
    return [row["step"] for row in read_jsonl(Path(folder) / "metrics.jsonl")]


def weights(folder):
    return {name: t for file in Path(folder).glob("*.safetensors") for name, t in load_file(file).items()}


def largest_difference(folder, other):
    first, second = weights(folder), weights(other)
    assert first and first.keys() == second.keys()
    return max(float((first[name].float() - second[name].float()).abs().max()) for name in first)


def stopping_at(draw):
    """An episode that asks for a stop when that draw comes up."""

    async def episode(episode):
        if episode.draw == draw:
            episode._gate.status.stop_requested.set()
        await episode.generate()

    return episode


@contextlib.contextmanager
def stopped_after_one_step():
    """Asks the `train` job of this block, in this process, to stop once it has taken a step."""
    from spmd_rl.errors import Stopped
    from spmd_rl.jobs.train import Trainer

    take_step = Trainer.step

    def step_then_stop(trainer, step):
        metrics = take_step(trainer, step)
        trainer.ranks.status.stop_requested.set()
        return metrics

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Trainer, "step", step_then_stop)
        yield


def digit_rows(count):
    return [{"question": f"{n % 10}", "answer": str(n % 10), "extra_info": {"index": n}} for n in range(count)]


def small_run(model, data, folder):
    """A run whose steps take a fraction of a second, and whose groups nearly all have an advantage."""
    return [
        f"model.path={model}",
        f"data.train_files={data}",
        f"trainer.default_local_dir={folder}",
        f"reward.custom_reward_function.path={REWARDS}",
        "reward.custom_reward_function.name=checksum",
        "data.train_batch_size=4",
        "data.max_prompt_length=16",
        "data.max_response_length=8",
        "rollout.n=4",
        "actor.optim.lr=1e-3",
    ]
