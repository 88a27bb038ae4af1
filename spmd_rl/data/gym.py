"""reasoning_gym://NAME?key=value: rows from the reasoning-gym package, which a process of its own generates."""

import hashlib
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any

import yaml

from spmd_rl.console import warn
from spmd_rl.errors import UsageError

SCHEME = "reasoning_gym://"
_INSTRUCTION = "\n\nPut your final answer between <answer> and </answer>."
_SIZES = {"train": 5000, "test": 200}
_TEST_ONE_IN = 8


def gym_rows(url: str, key: str, has_template: bool) -> Iterator[dict[str, Any]]:
    """The same rows in every job. That needs another process: some generators depend on the order of a set."""
    if not find_spec("reasoning_gym"):
        raise UsageError(f"{key}: {url} needs the package reasoning-gym: pip install 'spmd_rl[reasoning-gym]'")
    command = [sys.executable, "-m", __name__, url, "train" if key == "data.train_files" else "test"]
    if key == "data.path" and "split=" not in url:
        warn(f"{key}: {url} gives validation's questions. To train on their responses, add the setting split=train")
    env = os.environ | {"PYTHONHASHSEED": "0"}
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=env) as process:
            for row in map(json.loads, process.stdout or ()):
                yield row if has_template else row | {"question": row["question"].rstrip() + _INSTRUCTION}
        if process.returncode:
            log.seek(0)
            cause = log.read().strip().rpartition("\n")[2] or f"its generator ended with status {process.returncode}"
            raise UsageError(f"{key}: {url}: {cause}")


def _generate(url: str, split: str) -> Iterator[dict[str, Any]]:
    """A question's hash decides its split, so no size, seed or setting brings a test question into training."""
    name, _, query = url.removeprefix(SCHEME).partition("?")
    pairs = (part.partition("=") for part in query.split("&") if part)
    config = {setting: yaml.safe_load(value) for setting, _, value in pairs}
    if (split := config.pop("split", split)) not in _SIZES:
        sys.exit(f"split must be train or test, not {split!r}")
    if not isinstance(size := config.pop("size", _SIZES[split]), int) or size < 1:
        sys.exit(f"size must be a whole number above 0, not {size!r}")
    seed = config.pop("seed", 0)
    random.seed(seed)  # a few generators use the global one
    tries = (4 * size + 100) * (_TEST_ONE_IN if split == "test" else 1)  # it may have fewer questions than `size`
    seen: set[bytes] = set()
    for entry in _dataset(name, config | {"size": tries, "seed": seed}):
        digest = hashlib.sha256(entry["question"].encode()).digest()
        if digest in seen or (digest[0] % _TEST_ONE_IN == 0) != (split == "test"):
            continue
        seen.add(digest)
        scoring = repr(_literal({"name": name, "config": config, "entry": entry}))
        row = {"question": entry["question"], "answer": None if entry["answer"] is None else str(entry["answer"])}
        yield row | {"data_source": f"reasoning_gym/{name}", "extra_info": {"reasoning_gym": scoring}}
        if len(seen) == size:
            return


def _literal(value: Any) -> Any:
    """The value in types that `ast.literal_eval` reads back. JSON has no tuples, which some scorers compare."""
    if isinstance(value, dict):
        return {_literal(name): _literal(item) for name, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(map(_literal, value))
    return json.loads(json.dumps(value, default=str), parse_constant=str)


def _dataset(name: str, config: dict[str, Any]) -> Any:
    from reasoning_gym.factory import DATASETS, create_dataset

    if name == "composite":
        sys.exit("to mix its data sets, list them, and set data.train_weights")
    if name not in DATASETS:
        sys.exit(f"no such data set. Did you mean {' or '.join(get_close_matches(name, DATASETS, cutoff=0))}?")
    known = DATASETS[name][1].__dataclass_fields__
    if unknown := config.keys() - known.keys():
        sys.exit(f"no setting {min(unknown)}; it has {', '.join(known)}")
    return create_dataset(name, **config)


if __name__ == "__main__":
    output = sys.stdout
    sys.stdout = sys.stderr  # some generators print
    try:
        for generated in _generate(*sys.argv[1:]):
            print(json.dumps(generated), file=output, flush=True)
    except yaml.YAMLError as error:
        sys.exit(f"a setting's value is not valid YAML: {' '.join(str(error).split())}")
