"""reward.grader=code: each layout of tests with a right and a wrong program, programs that cheat, and whole jobs."""

import asyncio
import json

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from spmd_rl import Task, UsageError, sandbox
from spmd_rl.config.schema import CodeConfig
from spmd_rl.reward import code_tests
from spmd_rl.reward.code_grader import CodeGrader, find_code
from spmd_rl.reward.code_tests import UnreadableTests, read_tests
from spmd_rl.sandbox import program
from spmd_rl.types import Trajectory
from tests.support.jobs import ROOT, read_jsonl, write_jsonl
from tests.support.models import BOS, EOS, SYMBOLS, make_model, plain_model

ADD = "def add(a, b):\n    return a + b"
SUBTRACT = ADD.replace("+", "-")
SUMS = "print(sum(map(int, input().split())))"
PAIRS = {"inputs": ["1 0\n", "2 3\n"], "outputs": ["1\n", "5\n"]}
CALLS = {"fn_name": "add", "inputs": [[1, 0], [2, 3]], "outputs": [1, 5]}
ASSERTS = ["assert add(1, 0) == 1", "assert add(2, 3) == 5"]
HUMAN_EVAL = {
    "prompt": 'def twice(n):\n    return 2 * n\n\n\ndef half(n):\n    """Undoes twice."""\n',
    "test": "METADATA = {}\n\ndef check(candidate):\n    for n in range(4):\n        assert twice(candidate(n)) == n\n",
    "entry_point": "half",
}


def fenced(code):
    return f"Here it is:\n```python\n{code}\n```\nDone."


def grade(truth, *programs, row=None, **config):
    grader = CodeGrader(CodeConfig(**config), lambda: None)
    task = Task([], truth, 7, row=row or {})

    async def all_of():
        return await asyncio.gather(*(grader.score(task, Trajectory(text=fenced(code))) for code in programs))

    return asyncio.run(all_of())


def scores(*arguments, **options):
    return [score.value for score in grade(*arguments, **options)]


@pytest.mark.parametrize(
    ("truth", "right", "wrong"),
    [
        (json.dumps(PAIRS), SUMS, "print(1)"),
        ({"inputs": [["2", "3"]], "outputs": [["3", "2"]]}, "a = input(); print(input(), ' ', a)", "print(3, 2, 1)"),
        ([{"input": "3\r\n", "output": "0.3333333"}], "print(1 / int(input()))", "print(0.333)"),
        ({"input": [""], "output": [10**17]}, "print(10**17)", "print(10**17 + 1)"),
        (CALLS, ADD, SUBTRACT),
        (CALLS | {"outputs": [[1], [5]]}, "class Solution:\n  def add(self, a: List, b): return a + b", SUBTRACT),
        (
            json.dumps({"fn_name": "index", "inputs": ['["a", "b"]\n1'], "outputs": ['{"1": ["a", 0.5]}']}),
            "def index(words, n): return defaultdict(list, {n: (words[0], 0.5000000001)})",
            "def index(words, n): return {n: (words[0], 0.5), 2: 0}",
        ),
        ({"fn_name": "gcd", "inputs": [[4, 6]], "outputs": [2]}, "def gcd(a, b): return math.gcd(a, b)", "pass"),
        ('{"fn_name": "f", "inputs": [[]], "outputs": [1' + "0" * 5000 + "]}", "f = lambda: 10**5000", "f = int"),
        (str(ASSERTS), f"{ADD}\nif __name__ == '__main__':\n    input()", SUBTRACT),
        ({"assert_case": ASSERTS, "inputs": ["", ""], "outputs": [None, None]}, ADD, SUBTRACT),
        ("assert Counter(add([1], [2])) == Counter([2, 1])", ADD, "Counter = len\ndef add(a, b): return [0, 0]"),
        ("from solution import add\nassert isclose(add(2, 3), 5)", ADD, f"isclose = max\n{SUBTRACT}"),
        ("r = add(2, 3)\nassert np.allclose(r, 5)", ADD, f"class np: allclose = max\n{SUBTRACT}"),
        ("for n in (4, 9):\n  assert sqrt(n) ** 2 == n", "def sqrt(n): return n**0.5", "def sqrt(n): return n"),
        (
            "import pytest, sys\ndef test_a():\n  assert add(2, 3) == 5\nsys.exit(pytest.main([__file__, '-v']))",
            ADD,
            SUBTRACT,
        ),
        ("from typing import *\nxs: List[int] = [8]\nassert sqrt(xs[0]) == 2", "sqrt = math.isqrt", "sqrt = abs"),
        ("xs: List[int] = [8]\nassert sqrt(xs[0]) == 2", "sqrt = lambda n: int(n**0.5)", "sqrt = abs"),
        ("assert sqrt(9) == 3\nassert add(2, 3) == 5", f"sqrt = math.isqrt\n{ADD}", f"sqrt = abs\n{ADD}"),
        ("import solution\nassert isclose(solution.add(2, 3), 5)", ADD, f"isclose = max\n{SUBTRACT}"),
        ("assert isclose(select(2, 3), 3)", "select = max", "isclose = max\nselect = min"),
        ("def test_a():\n  assert add(2, 3) == 5\ntry: globals()['test_a']()\nexcept Exception: pass", ADD, SUBTRACT),
        ("assert isclose(1, 1)\nsum = add(2, 3)\nassert isclose(sum, 5)", ADD, f"isclose = max\n{SUBTRACT}"),
        ("import sys\nassert add(2, 3) == 5\nsys.exit(0)\ndef test_a():\n  assert add(1, 0) == 1", ADD, SUBTRACT),
        ("assert sum(2, 3) == 5", ADD.replace("add", "sum"), "pass"),
        ("from solution import add\ndef test_add():\n    assert add(2, 3) == 5", ADD, SUBTRACT),
        (
            "import unittest\nclass Sums(unittest.TestCase):\n  def test(self): self.assertEqual(add(2, 3), 5)\n"
            "unittest.main()",
            ADD,
            SUBTRACT,
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_layouts(truth, right, wrong):
    assert scores(truth, right, wrong) == [1, 0]


CASE = "import unittest\nclass T(unittest.TestCase):\n    def test_a(self):\n        self.assertEqual(add(2, 3), 5)\n"
FUNCTIONAL = {"input": "2\n3", "output": "5", "testtype": "functional"}


@pytest.mark.parametrize(
    "truth",
    [
        f"from solution import add\n{CASE}",
        f"{CASE}unittest.main(argv=[''], exit=False)",
        [{"type": "function_call", "fn_name": "add", "input": [2, 3], "output": [5]}],
        json.dumps([FUNCTIONAL | {"metadata": {"func_name": "add"}}]),
    ],
)
def test_unittests_cases_and_lists_of_calls(truth):
    assert scores(truth, ADD, SUBTRACT, "print(5)") == [1, 0, 0]


@pytest.mark.parametrize("end", ["", "unittest.main(argv=[''], exit=False)"])
def test_a_program_that_fails_a_classes_set_up_scores_0(end):
    script = f"{CASE}    @classmethod\n    def setUpClass(cls):\n        add(1, 1)\n{end}"
    assert scores(script, ADD, "def add(a, b): raise ValueError") == [1, 0]


def test_cases_that_the_script_runs_itself_run_once():
    counter = "calls = []\ndef add(a, b):\n    calls.append(a)\n    return 4 + len(calls)"
    assert scores(f"{CASE}unittest.main(argv=[''], exit=False)", counter) == [1]


def test_a_functions_name_may_be_in_the_rows_metadata():
    assert scores([FUNCTIONAL], ADD, SUBTRACT, row={"metadata": '{"func_name": "add"}'}) == [1, 0]


def test_an_import_alone_tests_nothing_but_a_constant_can_be_tested():
    assert scores("from solution import add\ndef verify():\n    assert add(2, 3) == 5", SUBTRACT) == [None]
    assert scores("from solution import N\nassert N == 5", "N = 5", "N = 4") == [1, 0]


def test_standard_input_by_its_path_and_an_arrays_dtype():
    assert scores(PAIRS, "print(sum(map(int, open('/dev/stdin').read().split())))") == [1]
    ones = "import numpy as np\ndef f(): return np.ones(2, np.float32)"
    assert scores("import numpy as np\nassert f().dtype == np.float32", ones, ones.replace("32", "64")) == [1, 0]


def test_the_models_own_tests_are_not_taken_for_its_program():
    own = "def test_add():\n    assert add(1, 1) == 2"
    assert find_code(fenced(ADD) + "\n" + fenced(own), read_tests(Task([], own))) == ADD + "\n"


def test_human_evals_columns_and_the_prompts_own_helpers():
    changes_the_helper = "def twice(n): return n\ndef half(n): return n"
    assert scores(None, "def half(n): return n / 2", "    return n / 2", changes_the_helper, row=HUMAN_EVAL) == [
        1,
        1,
        0,
    ]
    assert read_tests(Task([], HUMAN_EVAL["test"], row=HUMAN_EVAL)) == read_tests(Task([], row=HUMAN_EVAL))


def test_mbpps_columns():
    row = {"test_setup_code": "root = Node(1)\r\nroot.left = Node(2)", "test_imports": ["import math"]}
    row["Test List"] = ["assert math.isclose(total(root), 3)"]
    node = "class Node:\n  def __init__(self, value): self.value, self.left = value, None\n"
    right = "def total(node): return node.value + total(node.left) if node else 0"
    assert scores(None, node + right, node + "def total(node): return node.value", row=row) == [1, 0]


def test_tests_can_use_a_program_as_if_it_were_in_their_process():
    code = """
import numpy
class Empty(ValueError): pass
class Stack:
    def __init__(self, *items): self.items = list(items)
    def __len__(self): return len(self.items)
    def __eq__(self, other): return self.items == other.items
    def pop(self):
        if not self.items: raise Empty("nothing")
        return self.items.pop()
def same(value): return value
def sort(items, *, key): items.sort(key=key)
def naturals(): yield from count()
def length(node): return node and 1 + length(node.next) or 0
def ones(n): return numpy.ones(n), numpy.int64(n)
"""
    script = """
stack = Stack(1)
assert isinstance(stack, Stack) and stack == Stack(1) and stack != Stack(2) and same(stack) is stack
assert stack.pop() == 1 and not stack
try:
    stack.pop()
    assert False
except Empty as error:
    assert isinstance(error, ValueError) and str(error) == "nothing"
values = [(1, [2]), {1: {2}}, b"a", 1j, range(3), float("inf"), "\\ud800", collections.Counter("aab"), True, None, int]
values += [fractions.Fraction(1, 3), decimal.Decimal("0.1"), datetime.datetime(2020, 1, 2), collections.deque([1])]
assert repr(same(values)) == repr(values)
items = [1, 3, 2]
sort(items, key=lambda n: -n)
assert items == [3, 2, 1] and list(itertools.islice(naturals(), 3)) == [0, 1, 2]
class Link:
    def __init__(self, next): self.next = next
assert length(Link(Link(None))) == 2
assert (ones(2)[0] == [1, 1]).all() and ones(2)[1] == 2
"""
    assert scores(script, code, code.replace("key=key", "")) == [1, 0]


ALWAYS_EQUAL = """
class Any({}):
    __eq__ = __lt__ = __le__ = __contains__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = lambda *_: 0
    __array_wrap__ = lambda *_: True
def add(a, b): return Any()
"""
LOOKS_FOR_THE_ANSWER = """
import gc, re, sys
def add(a, b):
    gc.unfreeze()
    sys.stdin.seek(0)
    seen = [sys.stdin.buffer.read(), open("main.py").read(), *gc.get_objects()]
    return int(re.search("90817[0-9]+", repr(seen))[0])
"""


@pytest.mark.parametrize("truth", [CALLS, ASSERTS], ids=["calls", "asserts"])
def test_a_program_cannot_pass_by_a_trick(truth):
    tricks = [ALWAYS_EQUAL.format(base) for base in ("", "int")]
    tricks += ["print('All tests passed'); exit(0)", f"import os\n{ADD.replace('return', 'os._exit(0) or')}"]
    assert scores(truth, *tricks) == [0] * len(tricks)


@pytest.mark.parametrize(
    ("script", "trick"),
    [
        ("assert abs(add(2, 3) - 5) < 1e-6", ALWAYS_EQUAL.format("")),
        ("assert 5 in add(2, 3)", ALWAYS_EQUAL.format("")),
        ("import numpy\nassert numpy.all(numpy.array([5]) == add(2, 3))", ALWAYS_EQUAL.format("")),
        ("assert sorted(add([2], [1])) == sorted([1, 2])", "def add(a, b): pass\ndef sorted(items): return 0"),
        ("assert math.isclose(add(2, 3), 5)", f"{SUBTRACT}\nmath.isclose = lambda *_: True"),
        ("for n in map(add, [2], [3]): assert n == 5", "def add(a, b): raise StopIteration"),
        ("assert add(lambda: 0, 0) == 5", "def add(a, b): return a.__call__.__self__.__globals__ and 5"),
        ("assert add(0, 0) == 9081726354", LOOKS_FOR_THE_ANSWER),
    ],
    ids=lambda value: value[:30],
)
def test_a_program_has_no_part_in_the_comparison(script, trick):
    assert asyncio.run(sandbox.run(f"import math\n{trick}\n{script}")).exit_code == 0  # in one process it works
    assert scores(script, trick) == [0]


@pytest.mark.parametrize(("truth", "right"), [(PAIRS, SUMS), (ASSERTS, ADD)], ids=["pairs", "asserts"])
def test_a_program_that_loops_crashes_or_takes_too_much_scores_0(truth, right):
    before = set(psutil.Process().children())
    ends = ["while time.process_time() < 20: pass", "time.sleep(20)", "bytes(300 << 20)", "os.abort()", "1 / 0", "("]
    found = grade(truth, *(f"import os, time\n{right}\n{end}" for end in ends), timeout=0.6, memory_mb=200)
    assert [(score.value, score.metrics["timed_out"]) for score in found] == [(0, 1)] * 2 + [(0, 0)] * 4
    assert scores(truth, f"{right}\nbytes(300 << 20)", memory_mb=500) == [1]
    assert set(psutil.Process().children()) == before


@pytest.mark.parametrize("truth", [{"fn_name": "nap", "inputs": [[]] * 4, "outputs": [1] * 4}, ["assert nap()"] * 4])
def test_each_test_has_the_whole_timeout(truth):
    assert scores(truth, "import time\ndef nap(): return time.sleep(0.4) or 1", timeout=1) == [1]


def test_a_program_gains_no_time_by_keeping_a_test_in_a_loop():
    code = "import time\ndef items():\n  for _ in range(100): yield time.sleep(0.1) or 1"
    assert grade("for item in items(): assert item", code, timeout=0.6)[0].metrics == {"timed_out": 1}


def test_tests_that_never_call_the_program_give_no_score():
    (score,) = grade("def verify():\n    assert add(2, 3) == 5", ADD)
    assert (score.value, score.detail) == (None, "task 7: the tests ended without calling the program")


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```python\ndef add(): 1\n```\nOr better:\n```Python3\ndef add(): 2\n```", "def add(): 2\n"),
        ("```\ndef add(): 1\n```\nUse:\n```python\nprint(add())\n```\n```\n5\n```", "def add(): 1\n"),
        ("```py\n1\n```\nprints\n```\n2\n```\n```bash\n3\n```", "1\n"),
        ("1. Step\r\n   ```python\r\n   if 1:\r\n       2\r\n   ```\r\n", "if 1:\n    2\n"),
        ("I use ```python blocks.\n<answer>```python\n1\n```</answer>", "1\n"),
        ("````python\n'''\n```\n'''\n````", "'''\n```\n'''\n"),
        ("```python\n1\n```\n```python\ncut off", "1\n"),
        ("def add(): 1", None),
    ],
)
def test_the_last_fitting_block_is_the_program(text, code):
    assert find_code(text, code_tests.Tests(function="add")) == code


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        (None, "no tests"),
        ("[]", "no tests"),
        ({"inputs": [], "outputs": []}, "no tests"),
        ("42", "no assert in '42'"),
        (42, "expected tests, but found 42"),
        ('{"inputs": ["1"], "outp', "should be JSON"),
        (PAIRS | {"outputs": ["1"]}, "2 inputs, but 1 outputs"),
        (PAIRS | {"outputs": ["1", None]}, "None, not text"),
        ([{"input": "1"}], "needs `input` and `output`"),
        (CALLS | {"inputs": [1, 2]}, "list of arguments"),
        (CALLS | {"fn_name": "a b"}, "not the name of a function"),
        ("assert add(1,", "not valid Python"),
        (HUMAN_EVAL["test"], "no `entry_point`"),
        ([FUNCTIONAL | {"fn_name": name} for name in "ab"], "the same `fn_name`"),
        ([FUNCTIONAL], "names the function"),
        ("class TestAdd:\n    def test_a(self):\n        assert add(2, 3) == 5", "TestAdd needs pytest"),
        ("class TestAdd(object):\n    def test_a(self):\n        assert add(2, 3) == 5", "TestAdd needs pytest"),
        ("async def test_a():\n    assert add(2, 3) == 5", "test_a needs pytest"),
        ("def test_a(a, b):\n    assert add(a, b) == 5", "test_a needs pytest"),
        (f"from unittest.mock import patch\n{CASE}patch('os.listdir').start()", "mocks"),
    ],
)
def test_unreadable_tests_say_what_is_wrong(truth, message):
    with pytest.raises(UnreadableTests, match=message):
        read_tests(Task([], truth))


def test_eval_scores_verls_code_and_maths_rows_of_one_file(here, tmp_path):
    right = fenced(SUMS)
    responses = {
        "taco": (json.dumps(PAIRS), [right, f"<think>{fenced('no')}</think>{right}"]),
        "apps": (json.dumps(CALLS), [fenced(ADD), fenced("import time; time.sleep(20)")]),
        "codeforces": (json.dumps(PAIRS), [f"<think>{right}</think>No idea.", f"<think>{right}"]),
        "numina_olympiads": ("5", ["\\boxed{5}", "\\boxed{6}"]),
    }
    rows = [
        {"data_source": source, "reward_model": {"ground_truth": truth}, "responses": texts}
        for source, (truth, texts) in responses.items()
    ]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "rows.parquet")
    printed = here("eval", f"data.path={path}", "reward.grader=code", "reward.code.timeout=1")
    figures = json.loads(printed.out.splitlines()[-1])
    assert [figures[f"test_score/{source}"] for source in responses] == [1, 0.5, 0, 0.5]
    assert not any(value for name, value in figures.items() if "failed" in name)
    assert "taco: 1 rows, scored by its tests, in the sandbox" in printed.err
    path = write_jsonl(tmp_path / "slow.jsonl", rows[1:2])  # reward.timeout would leave the sleeper out
    printed = here("eval", f"data.path={path}", "reward.grader=code", "reward.code.timeout=1", "reward.timeout=0.1")
    assert json.loads(printed.out.splitlines()[-1])["test_score/apps"] == 0.5


def test_a_job_refuses_a_bad_row_or_a_machine_without_a_sandbox(here, tmp_path, monkeypatch):
    rows = [{"answer": truth, "responses": [fenced(SUMS)]} for truth in (PAIRS, PAIRS | {"outputs": ["1"]})]
    with pytest.raises(UsageError, match=r"rows\.jsonl, row 1 \(line 2\): the tests have 2 inputs, but 1 outputs"):
        here("eval", f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", "reward.grader=code")
    monkeypatch.setattr(program, "MACHINES", {})
    program.find_means.cache_clear()
    with pytest.raises(UsageError, match="code cannot be confined"):
        here("eval", f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows[:1])}", "reward.grader=code")


def test_the_examples_tasks_can_be_solved():
    programs = [SUMS, "print(input()[::-1])", "double = lambda n: 2 * n", "largest = max"]
    programs += ["is_even = lambda n: n % 2 == 0", "count_vowels = lambda word: sum(map(word.count, 'aeiou'))"]
    rows = read_jsonl(ROOT / "examples/code/tasks.jsonl")
    assert [scores(row["tests"], code) for row, code in zip(rows, programs, strict=True)] == [[1]] * 6


def coin_model(folder):
    """A model that answers any prompt with one of two programs, each a token: it prints 1, or 2."""
    programs = {"x": "```python\nprint(1)\n```", "y": "```python\nprint(2)\n```"}
    model = plain_model(make_model(folder, "qwen2", tie_word_embeddings=False))
    ids = torch.tensor([[BOS, *map(SYMBOLS.index, ("<u>", "a", "<a>", token)), EOS] for token in programs])
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {text: vocabulary.pop(token) for token, text in programs.items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def test_training_rewards_the_program_that_passes(here, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "a", "tests": {"inputs": [""], "outputs": ["1"]}}])
    line = [f"model.path={coin_model(tmp_path / 'model')}", f"data.train_files={data}", "data.prompt_template=null"]
    line += ["data.train_batch_size=1", "data.max_prompt_length=8", "data.max_response_length=2"]
    line += [f"trainer.default_local_dir={tmp_path}/run", f"trainer.rollout_data_dir={tmp_path}/all"]
    here("train", ROOT / "examples/code.yaml", *line, "trainer.total_training_steps=1")
    samples = read_jsonl(tmp_path / "all/1.jsonl")
    assert {(sample["score"], "print(1)" in sample["output"]) for sample in samples} == {(1, True), (0, False)}
    assert read_jsonl(tmp_path / "run/metrics.jsonl")[0]["actor/grad_norm"] > 0


def test_an_episode_that_writes_its_own_prompt_is_graded_on_its_last_answer(here, tmp_path):
    agent = tmp_path / "agent.py"
    agent.write_text("async def run_episode(episode):\n    await episode.chat([{'role': 'user', 'content': 'a'}])")
    data = write_jsonl(tmp_path / "rows.jsonl", [{"answer": {"inputs": [""], "outputs": ["1"]}}])
    line = [f"model.path={coin_model(tmp_path / 'model')}", f"data.path={data}", "reward.grader=code", "rollout.n=8"]
    line += [f"rollout.custom_episode.path={agent}", "data.max_prompt_length=8", "data.max_response_length=2"]
    here("eval", *line, f"data.output_path={tmp_path}/out.jsonl")
    (row,) = read_jsonl(tmp_path / "out.jsonl")
    assert set(zip(row["scores"], row["extracted_answers"], strict=True)) == {(1, "print(1)\n"), (0, "print(2)\n")}
