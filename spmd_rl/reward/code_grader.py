"""The code grader: 1 if the response's program passes all of the row's tests, else 0.

It runs in the rank and not in a reward worker, since reward.timeout would leave out a program that loops.
"""

import asyncio
import contextlib
import marshal
import math
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from spmd_rl import sandbox
from spmd_rl.config.schema import CodeConfig
from spmd_rl.errors import RunError
from spmd_rl.reward.code_harness import NEVER_CALLED
from spmd_rl.reward.code_tests import Tests, UnreadableTests, read_tests
from spmd_rl.runtime.status import Progress
from spmd_rl.sandbox.program import Program, Result, start
from spmd_rl.thoughts import THOUGHT_END, THOUGHT_START
from spmd_rl.types import Score, Task, Trajectory

# The sandbox sees none of our files. The harness comes first on standard input, compiled, and then its job.
_HARNESS = marshal.dumps(compile(Path(__file__).with_name("code_harness.py").read_text(), "harness.py", "exec"))
_LOADER = "import marshal, sys; exec(marshal.load(sys.stdin.buffer))"
_TESTS_MEMORY_MB = 1024  # beside as much as the program has, whose results they hold
_PYTHON = ("python", "python3", "py", "py3")
_FENCE = re.compile(r"(`{3,}|~{3,})")
_OPENS_STDIN = re.compile(r"""open\(["']/dev/stdin["']""")
_DEFINED = re.compile(r"^[ \t]*(?:def|class)[ \t]+(\w+)|^(\w+) *= *lambda", re.MULTILINE)


class CodeGrader:
    def __init__(self, config: CodeConfig, progress: Progress) -> None:
        """Raises UsageError if code cannot be confined."""
        sandbox.check()
        self._config = config
        self._progress = progress

    async def score(self, task: Task, trajectory: Trajectory) -> Score:
        """There is no score only if the tests or the sandbox are at fault."""
        try:
            async with sandbox.turn():  # one for all of its tests, so that responses finish one after another
                tests = read_tests(task)
                if (code := find_code(_last_turn(task, trajectory), tests)) is None:
                    return Score(0.0, None, {"timed_out": 0.0})
                has_passed, last = await (self._run_pairs if tests.pairs else self._run_calls)(code, tests)
        except (UnreadableTests, RunError, OSError) as error:
            return Score(failure="error", detail=f"task {task.id}: {error}")
        return Score(float(has_passed), code, {"timed_out": float(last.timed_out)})

    async def _run_pairs(self, code: str, tests: Tests) -> tuple[bool, Result]:
        code = _OPENS_STDIN.sub("open(0", code)  # the sandbox has no such path
        for given, wanted in tests.pairs:
            with start(code, given.encode(errors="replace"), self._config.timeout, self._config.memory_mb) as program:
                result = await program.result()
            self._progress()
            if result.exit_code or result.timed_out or not _is_same_output(result.stdout, wanted):
                return False, result
        return True, result

    async def _run_calls(self, code: str, tests: Tests) -> tuple[bool, Result]:
        """Runs the program and its tests in two sandboxes. The program never ends first, unless it fails."""
        timeout = self._config.timeout
        memory_mb = self._config.memory_mb
        with contextlib.ExitStack() as stack:
            asking, answering = (stack.enter_context(end).fileno() for end in socket.socketpair())
            clock, restart = os.pipe()
            stack.callback(os.close, clock)
            stack.callback(os.close, restart)
            job = _HARNESS + marshal.dumps({"code": code, "preamble": tests.preamble, "channel": answering})
            program = stack.enter_context(start(_LOADER, job, timeout, memory_mb, [answering], clock))
            job = _HARNESS + marshal.dumps(vars(tests) | {"channel": asking, "clock": restart})
            tester = stack.enter_context(start(_LOADER, job, math.inf, memory_mb + _TESTS_MEMORY_MB, [asking, restart]))
            first, result = await _first_to_end(program, tester)
        if first is tester and result.exit_code == NEVER_CALLED:
            raise UnreadableTests("the tests ended without calling the program")
        return first is tester and result.exit_code == 0, result


async def _first_to_end(*programs: Program) -> tuple[Program, Result]:
    """The program that ends first, and its result. The others are ended then."""
    waits = {asyncio.create_task(program.result()): program for program in programs}
    try:
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        first = next(wait for wait in waits if wait in done)
        return waits[first], first.result()
    finally:
        for program in programs:
            program.end()
        await asyncio.gather(*waits, return_exceptions=True)  # before their sockets close


def _is_same_output(found: str, wanted: str) -> bool:
    """Compares word by word, as contest judges do. A number with a decimal point may be off by a millionth."""
    words = wanted.split()
    printed = found.split(maxsplit=len(words))
    return printed == words or (len(printed) == len(words) and all(map(_is_same_word, printed, words)))


def _is_same_word(found: str, wanted: str) -> bool:
    try:
        return found == wanted or (
            "." in wanted and math.isclose(float(found), float(wanted), rel_tol=1e-6, abs_tol=1e-6)
        )
    except ValueError:
        return False


def _last_turn(task: Task, trajectory: Trajectory) -> str:
    """What the model said last, after its thought. A thought that never ends leaves nothing."""
    said = [message["content"] for message in trajectory.transcript(task) if message["role"] == "assistant"]
    *thoughts, text = THOUGHT_END.split((said[-1] or "") if said else trajectory.text)
    is_unfinished = THOUGHT_START.search(text) or (trajectory.starts_in_thought and not thoughts)
    return "" if is_unfinished else text


def find_code(text: str, tests: Tests) -> str | None:
    """The last block that fits best: it defines a name that the tests use, and is marked as Python.

    A solution is often followed by an example of its use, or by its output in a block without a language.
    """
    wanted = set(re.findall(r"\w+", tests.function or tests.script))
    wanted -= {match[1] for match in _DEFINED.finditer(tests.script)} - {tests.function}

    def fit(block: tuple[str, str]) -> tuple[bool, bool]:
        language, code = block
        return any(match[1] in wanted or match[2] in wanted for match in _DEFINED.finditer(code)), bool(language)

    blocks = [(language, code) for language, code in _blocks(text) if language in ("", *_PYTHON) and code.strip()]
    return max(reversed(blocks), key=fit)[1] if blocks else None


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """The language and code of each fenced block that is closed. Its fence may follow text on the same line."""
    lines = iter(text.replace("\r\n", "\n").split("\n"))
    for line in lines:
        if len(parts := _FENCE.split(line)) != 3:
            continue
        before, fence, info = parts
        if before.strip() and not info.strip().isalnum():  # a fence that a sentence mentions
            continue
        indent = "" if before.strip() else before
        body: list[str] = []
        for inner in lines:
            if inner.lstrip().startswith(fence):
                yield "".join(info.lower().split()[:1]), "".join(body)
                break
            body.append(inner.removeprefix(indent) + "\n")
