"""The files, folders, functions and classes that docs/architecture.md names exist.

The page ties names to a file by writing "`Class.method` and `function` in `folder/file.py`".
"""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = " ".join((ROOT / "docs/architecture.md").read_text().split())
PATHS = re.findall(r"`([\w/]+\.py|[\w/]+/)`", PAGE)
NAMES = [
    (file, name)
    for names, file in re.findall(r"((?:`[\w.]+`(?:,| and) )*`[\w.]+`) in (?=`([\w/]+\.py)`)", PAGE)
    for name in re.findall(r"`([\w.]+)`", names)
]


def locate(path):
    return ROOT / path if path.startswith(("tests/", "spmd_rl/")) else ROOT / "spmd_rl" / path


def defined_names(scope):
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield node.name
            yield from (f"{node.name}.{name}" for name in defined_names(node))
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
        elif isinstance(node, ast.Assign):
            yield from map(ast.unparse, node.targets)
        elif isinstance(node, ast.AnnAssign):
            yield ast.unparse(node.target)


def test_the_page_is_still_written_as_these_tests_read_it():
    assert {("jobs/train.py", "Trainer.step"), ("engine/learner.py", "Learner.accumulate")} <= set(NAMES)
    assert {"types.py", "rollout/"} <= set(PATHS)


def test_each_file_and_folder_exists():
    assert [path for path in PATHS if not locate(path).exists()] == []


@pytest.mark.parametrize("file", sorted({file for file, _ in NAMES}))
def test_a_file_defines_the_names_beside_it(file):
    named = {name for home, name in NAMES if home == file}
    assert named - set(defined_names(ast.parse(locate(file).read_text()))) == set()
