"""Small programs a second in the sandbox, by each means, and responses a second in the code grader."""

import argparse
import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from unittest.mock import patch

from spmd_rl import sandbox
from spmd_rl.config.schema import CodeConfig
from spmd_rl.errors import UsageError
from spmd_rl.reward.code_grader import CodeGrader
from spmd_rl.sandbox import program
from spmd_rl.types import Task, Trajectory


async def run_program(n: int) -> None:
    result = await sandbox.run("print(sum(map(int, input().split())))", f"{n} 1")
    assert result.stdout == f"{n + 1}\n", result


async def grade_response(n: int) -> None:
    task = Task([], [f"assert add({n}, {other}) == {n + other}" for other in range(3)])
    response = Trajectory(text="```python\ndef add(a, b):\n    return a + b\n```")
    score = await CodeGrader(CodeConfig(), lambda: None).score(task, response)
    assert score.value == 1, score


async def measure(one: Callable[[int], Awaitable[None]], count: int) -> str:
    before = os.times()
    began = time.perf_counter()
    await asyncio.gather(*map(one, range(count)))
    seconds = time.perf_counter() - began
    cpu_seconds = sum(os.times()[:4]) - sum(before[:4])  # of this process and its children
    return f"{count / seconds:5.1f} a second, {1000 * cpu_seconds / count:3.0f} CPU ms each"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=200)
    count = parser.parse_args().count
    print(f"{len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}")
    for means in program._MEANS:
        program.find_means.cache_clear()
        with patch.object(program, "_MEANS", [means]):
            try:
                sandbox.check()
            except UsageError as error:
                print(error)
                continue
        print(f"{means:10}  programs                {asyncio.run(measure(run_program, count))}")
        print(f"{means:10}  responses of 3 asserts  {asyncio.run(measure(grade_response, count // 2))}")


if __name__ == "__main__":
    main()
