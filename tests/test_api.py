"""The Python API: in this process, in a script, in a Jupyter kernel and under torchrun."""

import asyncio
import gc
import json
import os
import re
import signal
import subprocess
import sys
import threading
import traceback
import zlib
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow as pa
import pytest
import torch
from safetensors.torch import save_file

import spmd_rl
from spmd_rl import Task, TaskSource, UsageError
from spmd_rl.in_memory import InMemory
from spmd_rl.run.state import RunState
from tests.support import tutorial
from tests.support.jobs import ROOT, digit_rows, largest_difference, read_jsonl, run, small_run, steps_logged, weights
from tests.support.leftovers import nothing_left
from tests.support.models import TEMPLATE, make_model, plain_greedy, plain_model

# The environments of the other suites lack these, and collect this file too.
datasets = pytest.importorskip("datasets")
pd = pytest.importorskip("pandas")
KernelManager = pytest.importorskip("jupyter_client").KernelManager

ROWS = digit_rows(12)
# A reward and an episode, as a user types them. The episode can hold step 2 up until the job is asked to stop.
CELL = """
import asyncio, os, zlib
import spmd_rl

SCALE = 100

def make_reward(modulus):
    return lambda solution_str: zlib.crc32(solution_str.encode()) % modulus / SCALE

async def episode(episode):
    if (episode.draw, episode.index) == (4, 0) and "HOLD" in os.environ:
        print("holding", flush=True)
        if os.environ["HOLD"] == "and press Ctrl-C":
            os.kill(os.getpid(), 2)
        await asyncio.to_thread(episode._gate.status.stop_requested.wait)
    await episode.generate()

def train(settings, rows, modulus=100):
    return spmd_rl.train(settings, data=rows, rewards=[make_reward(modulus)], episode=episode)
"""


def defined(code, name):
    exec(code, scope := {"__name__": "__main__"})
    return scope[name]


def checksum(text):
    return zlib.crc32(text.encode()) % 100 / 100


def small(model, folder):
    """`small_run` as a dict, without its data and reward."""
    pairs = (setting.split("=") for setting in small_run(model, "", folder))
    kept = {key: value for key, value in pairs if not key.startswith(("reward.", "data.train_files"))}
    return kept | {"trainer.total_training_steps": 2, "reward.num_workers": 1}


def live_tensors():
    """On a GPU each would hold memory."""
    gc.collect()
    return sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())


def assert_same_run(folder, other):
    assert steps_logged(folder) == steps_logged(other) == [1, 2]
    assert largest_difference(folder / "model", other / "model") == 0


@pytest.fixture
def settings(model, tmp_path):
    return small(model, tmp_path / "run")


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    with nothing_left():
        return defined(CELL, "train")(small(model, tmp_path_factory.mktemp("unbroken")), ROWS)


@pytest.fixture
def no_weights(monkeypatch):
    def refuse(*arguments):
        pytest.fail("it got as far as the weights")

    monkeypatch.setattr("spmd_rl.models.source.ModelSource.fetch_weights", refuse)


def test_importing_the_package_or_the_api_does_not_import_torch():
    code = "import spmd_rl, sys; spmd_rl.train, spmd_rl.TaskSource; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_a_run_has_its_model_and_metrics(unbroken, model):
    assert unbroken.metrics == read_jsonl(unbroken.folder / "metrics.jsonl")
    assert [row["step"] for row in unbroken.metrics] == [1, 2]
    assert largest_difference(unbroken.model, model) > 0


def test_every_kind_of_data_gives_the_same_rows(unbroken, model, digits):
    """A finished run refuses other rows, so it is returned only for its own."""
    frame = pd.DataFrame(ROWS, index=range(50, 62))
    for data in (tuple(ROWS), frame, pa.Table.from_pylist(ROWS), datasets.Dataset.from_list(ROWS), ROOT / digits):
        assert defined(CELL, "train")(small(model, unbroken.folder), data) == unbroken


def test_generate_gives_the_greedy_text_of_transformers_and_evaluate_scores_it(model, tmp_path):
    sampling = {"model": {"path": model}, "rollout": {"temperature": 0}, "data.max_response_length": 5}
    lengths = "data.max_prompt_length=16", "data.output_fields=[token_ids]"
    with nothing_left():
        table = spmd_rl.generate(sampling, *lengths, data=pd.DataFrame(ROWS[:3]))
    assert table.select(list(ROWS[0])).to_pylist() == ROWS[:3]
    for digit, (ids,) in enumerate(table["token_ids"].to_pylist()):
        assert ids == plain_greedy(plain_model(model), [1, 3, 5 + digit, 4], len(ids))
    assert not list((tmp_path.parent / "cache" / "outputs").iterdir())

    output = {"data.output_path": tmp_path / "out.jsonl"}
    written = spmd_rl.generate(sampling, *lengths, output, data=datasets.Dataset.from_list(ROWS[:3]))
    assert written.to_pylist() == table.to_pylist() == read_jsonl(tmp_path / "out.jsonl")

    expected = mean(checksum(text) for (text,) in table["responses"].to_pylist())
    reward = defined(CELL, "make_reward")(100)
    for given, data in (({}, table), ({}, tmp_path / "out.jsonl"), (sampling, ROWS[:3])):
        figures = spmd_rl.evaluate(given, lengths[0], "reward.num_workers=1", data=data, rewards=reward)
        assert figures["test_score/default"] == pytest.approx(expected)


def test_sft_on_rows_in_memory_gives_the_weights_of_sft_on_their_file(settings, digits, tmp_path, here):
    turn = "{{ '<u>' ~ m.content if m.role == 'user' else '<a>' ~ m.content ~ eos_token }}"
    template = TEMPLATE.replace("<u>{{ m.content }}", turn)
    settings["model.path"] = make_model(tmp_path / "chat", template=template)
    with nothing_left():
        found = spmd_rl.sft(settings, data=datasets.Dataset.from_list(ROWS), val_data=pd.DataFrame(ROWS[:4]))
    here(
        "sft",
        *map("{}={}".format, settings, settings.values()),
        f"data.train_files={digits}",
        f"trainer.default_local_dir={tmp_path / 'file'}",
    )
    assert largest_difference(found.model, tmp_path / "file" / "model") == 0
    assert found.metrics[-1]["val/loss"] < found.metrics[0]["val/loss"]


def test_rewards_of_each_kind_are_summed_under_their_names(settings):
    class Constant:
        def __call__(self, **everything):
            return len(everything)

    async def index(extra_info):
        await asyncio.sleep(0)
        return {"score": extra_info["index"], "twice": 2 * extra_info["index"]}

    def scaled(ground_truth, factor):
        return int(ground_truth) * factor

    fixed = {"data.shuffle": False, "trainer.total_training_steps": 1, "reward.weights.scaled": 0.5}
    rewards = {"index": index, "scaled": partial(scaled, factor=10), "constant": Constant()}
    with nothing_left():
        before, step = spmd_rl.train(settings, fixed, data=ROWS, val_data=ROWS[7:8], rewards=rewards).metrics
    parts = {name.split("/", 1)[1]: value for name, value in step.items() if name.startswith("reward_extra/")}
    assert parts == {"index": 1.5, "acc": 1.5, "twice": 3, "scaled": 15, "constant": 4}
    assert step["critic/score/mean"] == 1.5 + 0.5 * 15 + 4
    assert 7 + 0.5 * 70 + 4 in before.values()

    stored = [{"answer": "1", "responses": ["abc"]}]
    unnamed = [lambda: 1, lambda solution_str: len(solution_str)]
    assert spmd_rl.evaluate("reward.num_workers=1", data=stored, rewards=unnamed)["test_score/default"] == 4


def test_an_episode_runs_in_this_process_and_what_it_changes_is_no_change_to_the_run(settings):
    seen = []

    async def episode(episode):
        await episode.generate(max_tokens=2)
        episode.add_messages({"role": "user", "content": "x"})
        await episode.generate(max_tokens=2)
        seen.append([message["role"] for message in episode.messages])
        return episode.index

    with nothing_left():
        first = spmd_rl.train(settings, "trainer.total_training_steps=1", data=ROWS, episode=episode)
        second = spmd_rl.train(settings, data=ROWS, episode=episode)
    assert first == second and [row["critic/score/mean"] for row in second.metrics] == [1.5, 1.5]
    assert seen == [["user", "assistant", "user", "assistant"]] * 32


class Gives(TaskSource):
    def __init__(self, task):
        self.task = task

    def get(self, draw):
        return self.task


async def takes_nothing():
    pass


def holding(lock):
    return lambda solution_str: lock.locked()


BAD_INPUT = [
    ({"data": None}, "data.train_files is required"),
    ({"data": 5}, "takes a list of dicts.* not a int"),
    ({"data": {"question": ["1"]}}, "not a dict"),
    ({"data": iter(ROWS)}, "not a list_iterator"),
    ({"data": datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))}, "Pick one of 'train'"),
    ({"data": "nowhere.jsonl"}, "nowhere.jsonl"),
    ({"data": []}, "no rows"),
    ({"data": pd.DataFrame()}, "no rows"),
    ({"data": ["1+1"]}, "row 0: a row must be an object with named fields, not str"),
    ({"data": [*ROWS, {"text": "1", "answer": "1"}]}, "row 12: .*data.prompt_key"),
    ({"data": [{"question": "1"}]}, "row 0: .*data.answer_key"),
    ({"data": [{"question": "1", "answer": threading.Lock()}]}, "row 0: a row must hold plain data"),
    ({"data": pd.DataFrame({"question": ["1", "2"], "answer": [1, "x"]})}, "column answer"),
    ({"data": pd.DataFrame([["1", "2"]], columns=["question"] * 2)}, "two columns of one name"),
    ({"data": Gives(None)}, "draw 0: `get` must return a Task or a dict, not NoneType"),
    ({"data": Gives(Task([], "1"))}, "draw 0: .*prompt"),
    ({"data": Gives(Task([{"role": "user", "content": "1" * 99}], "1"))}, "draw 0: .*data.max_prompt_length"),
    ({"data": Gives(ROWS[0]), "more": ["trainer.total_training_steps=null"]}, "set trainer.total_training_steps"),
    ({"val_data": Gives(ROWS[0])}, "Gives needs a __len__"),
    ({"more": [{"rollout": {"temperatur": 1}}]}, "Did you mean rollout.temperature"),
    ({"more": [{"rollout.n": "many"}]}, "rollout.n"),
    ({"more": [{"rollout.n": len}]}, "rollout.n cannot take"),
    ({"more": [ROWS]}, "a setting is key=value"),
    ({"rewards": "reward.py"}, "list of functions.* not 'reward.py'"),
    ({"rewards": [5]}, "list of functions.* not 5"),
    ({"rewards": 5}, "list of functions.* not 5"),
    ({"rewards": [lambda response: 1]}, "solution_str.*missing a required argument: 'response'"),
    ({"rewards": {"score": lambda: 1}}, "are taken"),
    ({"rewards": [holding(threading.Lock())]}, "cannot be sent there: cannot pickle '_thread.lock'"),
    ({"episode": lambda episode: 1}, "async def"),
    ({"episode": takes_nothing}, "takes the episode"),
    ({"episode": "episode.py"}, "async def"),
]


@pytest.mark.parametrize(("given", "message"), BAD_INPUT, ids=[message for _, message in BAD_INPUT])
def test_bad_input_is_refused_before_the_weights_are_touched(settings, no_weights, given, message):
    arguments = {"data": ROWS, "more": []} | given
    with nothing_left(), pytest.raises(UsageError, match=message):
        spmd_rl.train(settings, *arguments.pop("more"), **arguments)


def test_a_call_from_another_thread_and_rows_that_no_table_holds_are_refused(settings):
    with pytest.raises(UsageError, match="main thread"):
        asyncio.run(asyncio.to_thread(spmd_rl.train, settings, data=ROWS))
    with pytest.raises(UsageError, match=r"cannot hold these rows.*answer"):
        spmd_rl.generate(settings, data=[{"question": "1", "answer": answer} for answer in (1, "x")])


def test_rows_may_hold_numpys_values_and_the_scripts_own_objects():
    messages = np.array([{"role": "user", "content": "q"}, {"role": "user", "content": "r"}])
    rows = [{"prompt": messages, "answer": np.array(["7", "8"]), "responses": np.array(["8", "9"]), "note": pd.NA}]
    assert spmd_rl.evaluate("reward.num_workers=1", data=rows)["test_score/default"] == 0.5
    with pytest.raises(UsageError, match="over 64 bits"):
        spmd_rl.evaluate(data=pd.DataFrame({"answer": [2**70], "responses": [["1"]]}))
    script = "import spmd_rl\nclass A: x = 3\nrows = [{'answer': A(), 'responses': ['a']}]\n"
    script += "print(spmd_rl.evaluate(data=rows, rewards=lambda ground_truth: ground_truth.x)['test_score/default'])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split()[-1] == "3.0"


def test_generate_keeps_a_column_of_bins(model):
    frame = pd.DataFrame(ROWS[:2]).assign(level=pd.cut([1, 2], [0, 1, 2]))
    table = spmd_rl.generate(f"model.path={model}", "data.max_response_length=2", data=frame)
    assert table["level"].to_pylist() == ["(0, 1]", "(1, 2]"]


def test_a_reward_that_goes_down_a_link_and_deleted_weights_lose_nothing(settings, tmp_path):
    mark = str(tmp_path / "down")

    def judge(solution_str):
        return 1 / (not Path(mark).exists()) * len(solution_str)

    async def episode(episode):
        if episode.draw == 1:  # of the second step
            Path(mark).touch()
        await episode.generate()

    def train(steps):
        more = {"trainer.total_training_steps": steps, "trainer.max_actor_ckpt_to_keep": 1, "data.train_batch_size": 1}
        return spmd_rl.train(settings, more, data=ROWS, rewards=judge, episode=episode)

    with pytest.raises(spmd_rl.RunError, match="failed for every sample"):
        train(2)
    [saved] = tmp_path.glob("**/checkpoints/step_1")
    saved.symlink_to(saved.rename(tmp_path / "elsewhere"))
    Path(mark).unlink()
    run = train(2)
    assert [row["step"] for row in run.metrics] == [1, 2] and any((tmp_path / "elsewhere").iterdir())
    before = weights(run.model)
    (run.model / "model.safetensors").unlink()
    assert train(2) == run
    torch.testing.assert_close(weights(run.model), before, rtol=0, atol=0)


def test_a_bad_task_in_mid_run_names_its_draw_and_the_callers_own_child_lives(settings):
    class RunsDry(TaskSource):
        def get(self, draw):
            return ROWS[draw] if draw < 5 else "the end"

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        with nothing_left(), pytest.raises(UsageError, match="<RunsDry>, draw 5: `get` must return a Task"):
            spmd_rl.train(settings, data=RunsDry(), episode=defined(CELL, "episode"), rewards=lambda: 1)
        assert child.poll() is None


def test_ctrl_c_before_the_first_step_raises_and_leaves_nothing(settings, monkeypatch):
    def press_and_hang(*arguments):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGQUIT])
        os.kill(os.getpid(), signal.SIGINT)
        signal.sigwait([signal.SIGQUIT])  # loses the supervisor's first wake-up, as a race can
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGQUIT])
        threading.Event().wait(60)
        hung.append(True)

    hung = []
    monkeypatch.setattr("spmd_rl.jobs.training.build_updater", press_and_hang)
    with nothing_left(), pytest.raises(KeyboardInterrupt, match="nothing to save"):
        spmd_rl.train(settings, data=ROWS, rewards=lambda: 1)
    assert not hung


def test_a_stop_during_the_export_is_raised_and_the_run_is_whole(settings, monkeypatch, tmp_path):
    def signalled(state, *arguments, **note):
        os.kill(os.getpid(), signal.SIGTERM)
        state.topology.world.status.stop_requested.wait()
        export(state, *arguments, **note)

    export = RunState.export
    monkeypatch.setattr(RunState, "export", signalled)
    with nothing_left(), pytest.raises(spmd_rl.Stopped):
        defined(CELL, "train")(settings, ROWS)
    assert (tmp_path / "run" / "model" / "config.json").exists()


@pytest.mark.parametrize(
    ("code", "rows", "modulus", "changed"),
    [
        (CELL, ROWS[::-1], 100, "content of data.train_files"),
        (CELL, ROWS, 99, "reward.functions"),
        (CELL.replace("SCALE = 100", "SCALE = 10"), ROWS, 100, "reward.functions"),
        (CELL.replace("/ SCALE", "* SCALE"), ROWS, 100, "reward.functions"),
        (CELL.replace("generate()", "generate(2)"), ROWS, 100, "content of rollout.custom_episode.path"),
    ],
    ids=["rows", "closure", "global", "body", "episode"],
)
def test_a_resume_names_what_has_changed(unbroken, model, code, rows, modulus, changed):
    with pytest.raises(UsageError, match="holds a run with other settings") as refusal:
        defined(code, "train")(small(model, unbroken.folder), rows, modulus)
    assert re.findall(r"^  (.*): was", str(refusal.value), re.M) == [changed]


@pytest.mark.parametrize(
    "code",
    [
        "def helper(): return VALUE\ndef f(): return [helper() for _ in 'ab']",
        "def f(x=VALUE): return f(x)",
        "import functools\n@functools.cache\ndef g(): return VALUE\nf = functools.partial(lambda h: h(), g)",
        "class A:\n    def limit(self): return VALUE\nclass B(A): pass\nf = B()",
        "import dataclasses\n@dataclasses.dataclass\nclass A:\n    x: set\nf = A({'a', 'b', 'VALUE'})",
        "import re\nP = re.compile('a' * 300 + 'VALUE')\nf = lambda: P",
        "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass A:\n    x: int\nf = A(VALUE)",
        "import argparse\nA = argparse.Namespace(x=VALUE, name='10x', g=lambda: 0)\nf = lambda: A",
        "import pandas\nA = pandas.Series({'VALUE': 0})\nf = lambda: A",
        "import functools\nclass A:\n    @functools.cached_property\n    def x(self): return VALUE\nf = A()",
        "import numpy\nf = numpy.vectorize(lambda x: VALUE)",
        "import functools\nf = functools.singledispatch(lambda x: 0)\nf.register(int, lambda x: VALUE)",
        "import functools\nclass A:\n    x = functools.singledispatchmethod(lambda self, y: VALUE)\nf = A()",
        "import functools\nclass A:\n    x = functools.partialmethod(lambda self, y: y, VALUE)\nf = A()",
        "class A:\n    def __getitem__(self, key): return VALUE\nf = A()",
        "import collections\nA = collections.defaultdict(lambda: VALUE)\nf = lambda: A",
        "def f(): return f.x\nf.x = VALUE",
        "import re\nfind = re.compile('VALUE').search\nf = lambda: find",
        "class A:\n    def __eq__(self, other): return VALUE\nf = A()",
        "class A(dict):\n    def __missing__(self, key): return VALUE\nf = A()",
        "import pydantic\nclass A(pydantic.BaseModel):\n    x: int = pydantic.Field(gt=VALUE)\nf = lambda: A",
        "import torch\ntorch.manual_seed(VALUE)\nA = torch.nn.Linear(2, 1).bfloat16()\nf = lambda: A",
        "import pandas\nA = pandas.DataFrame({'a': [VALUE, 0]}, index=[0, 0])\nf = lambda: A",
        "import datasets\nA = datasets.Dataset.from_dict({'a': [0] * 30 + [VALUE]})['a']\nf = lambda: A",
        "import datasets\nA = datasets.IterableDataset.from_generator(lambda: 1 / 0)\nf = lambda: (A, VALUE)",
        "import jinja2\nT = jinja2.Template('{% for x in xs %}{{ x | upper }} VALUE{% endfor %}')\nf = lambda: T",
        *(
            f"import datasets, numpy, pandas, pyarrow\nn = [0] * 999\nT = {kind}\nf = lambda: T".replace(
                "...", "n + [VALUE] + n"
            )
            for kind in (
                "numpy.array(...)",
                "pandas.DataFrame({'a': ...})",
                "pyarrow.table({'a': ...})",
                "datasets.Dataset.from_dict({'a': ...})",
            )
        ),
    ],
)
def test_a_fingerprint_follows_what_a_function_refers_to_and_not_where_it_stands(code):
    def fingerprint(value, above=""):
        return InMemory("f", defined(above + code.replace("VALUE", value), "f")).fingerprint

    assert fingerprint("1") == fingerprint("1", above="# moved down\nunused = 1\n") != fingerprint("2")


def test_a_reward_is_the_scripts_own_and_an_edit_of_its_file_is_noticed(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "rewards.py").write_text("def points(): return 0")
    (tmp_path / "project/rewards.py").write_text("def points(): return 1")
    (tmp_path / "project/main.py").write_text("""
import functools, pathlib, spmd_rl, torch
from rewards import points

@functools.cache
def times(n): return n and points() + times(n - 1)

rows = [{"answer": torch.tensor(3), "responses": ["a"]}]
def evaluate(*rewards):
    try:
        return spmd_rl.evaluate("data.output_path=out.jsonl", "reward.num_workers=1", data=rows, rewards=rewards)
    except spmd_rl.UsageError as error:
        return str(error)

def three(ground_truth): return times(ground_truth) if type(ground_truth) is int else -1
def zero(): return 0
assert evaluate(three, zero)["test_score/default"] == 3
assert "the first reward" in evaluate(zero, three)
pathlib.Path("project/rewards.py").write_text("def points(): return 22")
assert "reward.functions.three" in evaluate(three, zero)
""")
    subprocess.run([sys.executable, "project/main.py"], cwd=tmp_path, check=True)


def test_a_sources_state_may_gain_a_lambda_and_a_new_source_in_that_state_is_another(settings):
    class Levels(TaskSource):
        def __init__(self, level):
            self.level = level

        def get(self, draw):
            return {"question": str(self.level), "answer": 1}

        def update(self, results):
            self.level = 3

        def state_dict(self):
            return {"level": defaultdict(lambda: 3) if self.level == 3 else {}}

        def load_state_dict(self, state):
            self.level = state["level"]["any"]

    run = spmd_rl.train(settings, data=(source := Levels(1)))
    assert spmd_rl.train(settings, {"trainer.total_training_steps": 3}, data=source) == run
    with pytest.raises(UsageError, match="train_files"):
        spmd_rl.train(settings, {"trainer.total_training_steps": 3}, data=Levels(3))


def test_a_new_source_over_a_cache_that_the_last_call_filled_is_the_same(settings):
    cache = {}

    class Cached(TaskSource):
        def get(self, draw):
            return cache.setdefault(draw, {"question": "1", "answer": 1})

    assert spmd_rl.train(settings, data=Cached()) == spmd_rl.train(settings, data=Cached())


def test_an_error_inside_the_model_keeps_its_place_and_none_of_the_model(settings, tmp_path):
    broken = make_model(tmp_path / "broken")
    save_file({name: each * torch.nan for name, each in weights(broken).items()}, f"{broken}/model.safetensors")
    before = live_tensors()
    with pytest.raises(spmd_rl.UsageError, match="weights are broken") as kept:
        spmd_rl.train(settings, {"model.path": broken}, data=ROWS)
    assert live_tensors() <= before
    last = traceback.extract_tb(kept.tb)[-1]
    assert last.name == "check_head" and last.line.startswith("raise UsageError")


def test_a_lock_that_a_library_made_during_a_job_leaves_no_error_at_exit():
    script = """
import multiprocessing
from spmd_rl.runtime.cleanup import leaving_nothing_behind

with leaving_nothing_behind():
    lock = multiprocessing.get_context("spawn").RLock()
with lock:
    print("usable")
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (ended.stdout, ended.stderr) == ("usable\n", "")


def test_an_unguarded_script_resumes_after_ctrl_c_and_the_command_gives_the_same(
    unbroken, settings, digits, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOLD", "and press Ctrl-C")
    before = live_tensors()
    with nothing_left(), pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps its last exception
        defined(CELL, "train")(settings, ROWS)
    assert kept.tb and live_tensors() <= before
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step_1"]
    monkeypatch.delenv("HOLD")

    then_the_command = "import runpy; runpy.run_module('spmd_rl', run_name='__main__')"  # saves a launch
    (script := tmp_path / "script.py").write_text(f"{CELL}\nprint(train({settings}, {ROWS}).model)\n{then_the_command}")
    command = [
        "train",
        *small_run(settings["model.path"], digits, tmp_path / "command"),
        "trainer.total_training_steps=2",
    ]
    job = run(*command, program=[sys.executable, script])
    assert job.stdout == f"{tmp_path / 'run' / 'model'}\n" and "goes on after step 1" in job.stderr
    assert_same_run(tmp_path / "run", unbroken.folder)
    assert_same_run(tmp_path / "command", unbroken.folder)
    job.assert_nothing_survives()


@pytest.fixture
def notebook(tmp_path):
    """Runs a cell in a real kernel, and returns its error's name and its output. Interrupts one that is holding."""
    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "kernel.json"))
    environment = os.environ | {"IPYTHONDIR": str(tmp_path), "OMP_NUM_THREADS": "1"}
    del environment["PYTEST_CURRENT_TEST"]  # or the kernel would not capture what its children print
    manager.start_kernel(cwd=ROOT, env=environment)
    client = manager.blocking_client()

    def run_cell(code):
        output = []

        def show(message):
            output.append(text := message["content"].get("text", ""))
            if "holding" in text:
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=show, timeout=300)["content"]
        return reply.get("ename"), "".join(output) + reply.get("evalue", "")

    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield run_cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_notebook_is_interrupted_and_resumes_with_its_functions_defined_again(
    notebook, unbroken, settings, model, tmp_path
):
    call = f"with nothing_left():\n    train({settings}, {ROWS})"
    notebook(f"{CELL}\nfrom tests.support.leftovers import nothing_left\nos.environ['HOLD'] = ''")
    error, output = notebook(call)
    assert error == "KeyboardInterrupt", output
    assert "step 1/2" in output and "stopped after step 1, which is saved" in output

    notebook(f"del os.environ['HOLD']\n{CELL}")
    error, output = notebook(call)
    assert error is None and "goes on after step 1" in output, output
    assert_same_run(tmp_path / "run", unbroken.folder)

    reward = "lambda: print('from a worker', flush=True) or 1"
    error, output = notebook(
        f"spmd_rl.evaluate(data=[{{'responses': ['a']}}], rewards={reward}); await asyncio.sleep(0.5)"
    )
    assert error is None and "from a worker" in output, output
    assert notebook("print('holding', flush=True); import time; time.sleep(200)")[0] == "KeyboardInterrupt"

    notebook(f"os.chdir({str(tmp_path)!r})")  # the example notebook, in the kernel that is warm already
    for cell in tutorial.cells():
        error, output = notebook(cell.replace(tutorial.MODEL, model).replace('steps": 10', 'steps": 1'))
        assert error is None, output
    assert (tmp_path / "runs.html").exists()


def test_two_ranks_fail_together_share_a_curriculum_resume_it_and_get_the_same_results(settings, model, tmp_path):
    settings["trainer.total_training_steps"] = 3
    job = run(
        tmp_path, *(f"{key}={value}" for key, value in settings.items()), ranks=2, module="tests.support.api_ranks"
    )
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert "Traceback" not in job.stderr
    job.assert_nothing_survives()

    assert second.pop("failed") == ["KeyError", "'no such task'"]
    error, message = first.pop("failed")
    assert error == "RunError" and "rank 1 failed in phase gen" in message and "no such task" in message
    assert first == second

    assert [draw for draw, *_ in first["unbroken"]] == list(range(12))
    assert first["interrupted"][0] == "KeyboardInterrupt" and "goes on after step 1" in job.stderr
    assert first["resumed"] == first["unbroken"]
    assert largest_difference(tmp_path / "resumed" / "model", tmp_path / "unbroken" / "model") == 0
    scores = [score for *_, group in first["unbroken"][:4] for score in group]
    assert mean(scores) == pytest.approx(read_jsonl(tmp_path / "unbroken" / "metrics.jsonl")[0]["critic/score/mean"])

    assert first["apart"] == 1
    assert [row["question"] for row in first["table"]] == list("01234")
    texts = [text for row in first["table"] for text in row["responses"]]
    assert first["figures"]["test_score/default"] == pytest.approx(mean(map(checksum, texts)))
