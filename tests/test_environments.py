"""The verifiers and OpenEnv examples train, each against its real server in a virtual environment of its own."""

import os
import random
import re
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

from tests.support.jobs import ROOT, Job, read_jsonl

pytestmark = [pytest.mark.environments, pytest.mark.timeout(1800)]
FOLDER = "examples/environments"
QUIET = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "UV_PYTHON_DOWNLOADS": "never"}
COMMANDS = {
    "verifiers": ["python", f"{FOLDER}/verifiers_server.py", f"{FOLDER}/verifiers.toml"],
    "openenv": ["uvicorn", "--app-dir", FOLDER, "openenv_server:app"],
}


@contextmanager
def server(name):
    """Gives the URL of the example's server."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    path = f"{ROOT}/.venv-{name}/bin:{os.environ['PATH']}"
    environment = os.environ | QUIET | {"PATH": path}
    with subprocess.Popen([*COMMANDS[name], "--port", str(address[1])], cwd=ROOT, env=environment) as process:
        try:
            while not is_listening(address):
                assert process.poll() is None
                time.sleep(0.2)
            yield f"http://127.0.0.1:{address[1]}"
        finally:
            process.terminate()


def is_listening(address):
    with socket.socket() as client:
        return client.connect_ex(address) == 0


def reward_by_the_rules(messages, seed, takes_bare_numbers):
    """How near the last valid guess is, where 1 is right and 0 is 19 away or no guess."""
    secret = random.Random(seed).randint(1, 20)
    texts = [each["content"] or "" for each in messages if each["role"] == "assistant"]
    said = [re.search(r"\[(\d+)\]", f"[{text}]" if takes_bare_numbers and text.isdigit() else text) for text in texts]
    guesses = list(dict.fromkeys(int(match[1]) for match in said if match and 1 <= int(match[1]) <= 20))
    return 1 - abs(guesses[-1] - secret) / 19 if guesses else 0


@pytest.mark.parametrize("name", COMMANDS)
def test_the_example_trains(name, tmp_path):
    own = [f"trainer.default_local_dir={tmp_path}", "trainer.total_training_steps=2", "data.shuffle=false"]
    own += ["data.train_batch_size=1", f"trainer.rollout_data_dir={tmp_path}/all"]
    with server(name) as url:
        Job("train", f"examples/{name}.yaml", *own, env={f"{name.upper()}_URL": url}).wait(seconds=1500)
    steps = read_jsonl(tmp_path / "metrics.jsonl")
    assert len(steps) == 2 and any(metrics["actor/grad_norm"] > 0 for metrics in steps)
    for seed, metrics in enumerate(steps):
        samples = read_jsonl(tmp_path / f"all/{seed + 1}.jsonl")
        # verifiers plays under TextArena's default wrappers, which put a bare reply in brackets.
        expected = [reward_by_the_rules(sample["messages"], seed, name == "verifiers") for sample in samples]
        assert [sample["score"] for sample in samples] == pytest.approx(expected)
        assert metrics["reward/failed_error"] == 0 and metrics["num_turns/max"] >= 4
        assert (metrics["actor/grad_norm"] > 0) == (len(set(expected)) > 1) and metrics["rollout/logprob_gap"] < 1e-3
