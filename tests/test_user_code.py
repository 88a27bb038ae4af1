"""A user's code: its children, its edits, and how its failures are shown."""

import asyncio
import copy
import json
import pickle
import subprocess
import sys
from contextlib import closing

import psutil
import pytest
import yaml

from spmd_rl.config.schema import RewardConfig, RewardFunctionConfig
from spmd_rl.errors import UsageError
from spmd_rl.reward.scorer import Scorer
from spmd_rl.rollout.read_only import read_only
from spmd_rl.types import Task, Trajectory
from spmd_rl.usercode import sources_of
from tests.support.jobs import write_jsonl
from tests.test_episodes import hermes, models, stage  # noqa: F401

CHILDREN = '''
import multiprocessing, os, signal, subprocess, sys, time

def _loop():
    while True:
        time.sleep(1)

def _signals():
    return signal.getsignal(signal.SIGTERM) == signal.SIG_DFL and not signal.pthread_sigmask(signal.SIG_BLOCK, ())

def children() -> bool:
    """Starts and ends children."""
    forked = multiprocessing.get_context("fork").Process(target=_loop)
    forked.start()
    forked.terminate()
    forked.join(20)
    program = subprocess.Popen(["sleep", "30"])
    program.terminate()
    for method in ("fork", "spawn")[: 1 + ("worker" in sys.argv[0])]:
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply(_signals)
            pool.apply_async(_loop)
    return forked.exitcode == program.wait() == -signal.SIGTERM
'''
REWARD_WITH_CHILDREN = """
def compute_score(solution_str, **rest):
    if solution_str == "exit":
        if os.fork() == 0:
            sys.exit(3)
        return os.waitstatus_to_exitcode(os.wait()[1])
    if solution_str == "daemon":
        return int(subprocess.check_output("setsid sleep 60 > /dev/null & echo $!", shell=True))
    return children()
"""
EDITED = """
import os, sys
sys.path.insert(0, os.path.join(os.path.dirname(__file__), "lib"))
import early

def compute_score(solution_str, **rest):
    from rubric import late
    if solution_str == "crash":
        os._exit(1)
    return early.VALUE + late.VALUE
"""
FAILING = """
def compute_score(solution_str, **rest):
    if solution_str.startswith("a"):
        raise ValueError(f"first cause in {solution_str}")
    if solution_str == "b":
        raise ValueError("second cause")
    return 1
"""


def scorer_of(path):
    return Scorer(RewardConfig(timeout=120, num_workers=1), RewardFunctionConfig(str(path)), "reward")


async def score(scorer, text):
    return await scorer.score(Task([]), Trajectory(text=text))


def write_edited(folder):
    (folder / "lib/rubric").mkdir(parents=True)
    (folder / "lib/early.py").write_text("VALUE = 1")
    (folder / "lib/rubric/__init__.py").write_text("")
    (folder / "lib/rubric/late.py").write_text("from .deep import VALUE")
    (folder / "lib/rubric/deep.py").write_text("VALUE = 10")
    (folder / "reward.py").write_text(EDITED)
    return folder / "reward.py"


def test_a_reward_starts_ends_and_waits_for_children(tmp_path):
    (tmp_path / "reward.py").write_text(CHILDREN + REWARD_WITH_CHILDREN)

    async def work():
        with closing(scorer_of(tmp_path / "reward.py")) as scorer:
            await scorer.start()
            (tmp_path / "reward.py").write_text("a spawned child must not read (")
            assert (await score(scorer, "exit")).value == 3
            assert (result := await score(scorer, "children")).value == 1, result.detail
            return psutil.Process(int((await score(scorer, "daemon")).value))

    assert not asyncio.run(work()).is_running()


def test_a_tool_starts_ends_and_waits_for_children(stage, tmp_path):  # noqa: F811
    from spmd_rl.runtime.signals import caught_signals

    (tmp_path / "tools.py").write_text(CHILDREN)
    tools = f"rollout.multi_turn.function_tool_path={tmp_path / 'tools.py'}"
    with caught_signals(lambda: None) as next_signals:
        [sample] = stage(tools, "rollout.multi_turn.enable=true", partner=()).play([hermes("children"), "done"])
        assert set(next_signals(0)) == set()  # the job does not take the children's signals for its own
    assert sample.messages[1]["content"] == "true"


def test_a_spawned_child_imports_a_users_file_by_its_name(tmp_path):
    (tmp_path / "code.py").write_text("VALUE = 5")  # also a module of the standard library
    [name] = sources_of(str(tmp_path / "code.py"))
    assert subprocess.check_output([sys.executable, "-c", f"from {name} import VALUE; print(VALUE)"]) == b"5\n"


def test_a_restarted_worker_has_the_code_that_the_job_began_with(tmp_path):
    async def work():
        with closing(scorer_of(write_edited(tmp_path))) as scorer:
            await scorer.start()
            for file in tmp_path.rglob("*.py"):
                file.write_text("broken (")
            before = await score(scorer, "fine")
            (tmp_path / "reward.py").unlink()
            assert (await score(scorer, "crash")).failure == "error"
            return before.value, (await score(scorer, "fine")).value

    assert asyncio.run(work()) == (11, 11)


def test_a_restarted_worker_imports_as_python_does(tmp_path):
    files = {
        "rubrics/__init__.py": "",
        "rubrics/points.txt": "1",
        "alias.py": "import sys, real.inner\nsys.modules[__name__] = real.inner",
        "real/__init__.py": "N = 20",
        "real/inner.py": "from . import N",
        "reward.py": """
import importlib.resources, os
import alias, rubrics
total = int(importlib.resources.files(rubrics).joinpath("points.txt").read_text()) + alias.N
def compute_score(solution_str, **others):
    return os._exit(1) if solution_str == "crash" else total
""",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)

    async def work():
        with closing(scorer_of(tmp_path / "reward.py")) as scorer:
            await scorer.start()
            return [(await score(scorer, text)).value for text in ("fine", "crash", "fine")]

    assert asyncio.run(work()) == [21, None, 21]


def test_eval_notices_an_edit_of_an_imported_module(here, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"responses": ["fine"]}])
    line = [f"data.path={rows}", f"data.output_path={tmp_path / 'out.jsonl'}"]
    line += [f"reward.custom_reward_function.path={write_edited(tmp_path)}"]
    assert json.loads(here("eval", *line).out)["test_score/default"] == 11
    assert "complete already" in here("eval", *line).err
    (tmp_path / "lib/rubric/deep.py").write_text("VALUE = 200")
    with pytest.raises(UsageError, match=r"modules imported by reward\.custom_reward_function\.path"):
        here("eval", *line)


def test_the_imports_of_other_code_are_found_without_running_it(tmp_path):
    (tmp_path / "loss.py").write_text(
        "import json, torch, spmd_rl.types\nraise SystemExit\ndef f():\n import neighbour"
    )
    (tmp_path / "neighbour.py").write_text("import absent.thing")
    found = sources_of(str(tmp_path / "loss.py"))
    assert {source.file for source in found.values()} == {str(tmp_path / "loss.py"), str(tmp_path / "neighbour.py")}


def test_each_cause_of_each_reward_is_shown_once(here, tmp_path):
    (tmp_path / "reward.py").write_text(FAILING)
    (tmp_path / "style.py").write_text("def compute_score(solution_str, **rest):\n    return 1 / (solution_str != 'b')")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"responses": ["a1", "b", "fine", "a2", "b"]}])
    custom = f"reward.custom_reward_function.path={tmp_path / 'reward.py'}"
    shown = here("eval", f"data.path={rows}", custom, f"reward.functions.style.path={tmp_path / 'style.py'}").err
    for cause in ("ValueError: first cause", "ValueError: second cause", "ZeroDivisionError", "reward style failed"):
        assert shown.count(cause) == 1
    assert shown.count("reward custom failed") == 2 and shown.count("Traceback") == 3


def test_each_cause_of_a_tool_is_shown_once(stage, tmp_path, capfd):  # noqa: F811
    (tmp_path / "tools.py").write_text('def invert(x: int) -> float:\n    """Inverts."""\n    return 1 / x')
    tools = f"rollout.multi_turn.function_tool_path={tmp_path / 'tools.py'}"
    scripts = [[hermes("invert", x=x), "done"] for x in (0, "a", 0, None, 1)]
    stage(tools, "rollout.multi_turn.enable=true", partner=()).play(*scripts)
    shown = capfd.readouterr().err
    assert shown.count("the tool invert failed") == shown.count("return 1 / x") == 2
    assert shown.count("ZeroDivisionError") == shown.count("TypeError") == 1


def test_an_edit_of_an_episodes_messages_is_an_error(stage, tmp_path, capfd):  # noqa: F811
    edits = ["episode.messages.append({})", "episode.messages[0]['content'] = ''", "episode.messages = []"]
    edits += ["del episode.messages[0]", "episode.messages += [{}]"]
    body = "".join(f"    if episode.draw % 5 == {number}: {edit}\n" for number, edit in enumerate(edits))
    (tmp_path / "episode.py").write_text(f"async def run_episode(episode):\n{body}")
    samples = stage(f"rollout.custom_episode.path={tmp_path / 'episode.py'}", partner=()).play(*[[]] * 10)
    assert all("episode.add_messages" in sample.score.detail for sample in samples)
    assert capfd.readouterr().err.count("an episode failed") == len(edits)


def test_an_engines_failure_is_not_taken_for_the_episodes(stage, tmp_path):  # noqa: F811
    swallowing = "    try:\n        await episode.generate()\n    except Exception:\n        return 0"
    (tmp_path / "episode.py").write_text(f"async def run_episode(episode):\n{swallowing}")
    for played in (stage(), stage(f"rollout.custom_episode.path={tmp_path / 'episode.py'}", partner=())):
        with pytest.raises(TypeError, match="not subscriptable"):
            played.play([None])  # a turn on which the scripted engine raises


def test_a_reply_that_is_cut_is_counted(stage):  # noqa: F811
    [sample] = stage("max_tool_response_length=20").play([hermes(say="long" * 9), hermes(say="hi"), "done"])
    assert (sample.metrics["tools/calls"], sample.metrics["tools/truncated"]) == (2, 1)


def test_copies_of_an_episodes_messages_are_ordinary():
    plain = [{"role": "user", "content": "q"}]
    messages = read_only(plain)
    for each in (copy.deepcopy(messages), pickle.loads(pickle.dumps(messages)), json.loads(json.dumps(messages))):
        assert (each, type(each), type(each[0])) == (plain, list, dict)
    assert yaml.safe_dump(messages) == yaml.dump(messages) == yaml.dump(plain)


def test_episodes_do_not_copy_what_their_tools_do_not_get(stage):  # noqa: F811
    class Large:
        def __deepcopy__(self, memo):
            raise AssertionError("copied")

    [sample] = stage().play([hermes(say="hi"), "done"], extra_info={"tests": Large()})
    assert (sample.finish_reason, sample.metrics["tools/errors"]) == ("stop", 0)
