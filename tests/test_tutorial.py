"""The tutorial, on a tiny model. `make test-install` runs it as it is written."""

import shlex
import subprocess
from pathlib import Path

from typer.testing import CliRunner

from spmd_rl.cli import app
from tests.support import tutorial
from tests.support.jobs import steps_logged


def test_the_tutorial_runs(model, here, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in tutorial.steps():
        if name:
            Path(name).write_text(text.replace(tutorial.MODEL, model))
        elif not text.startswith("spmd_rl"):
            subprocess.run(["bash", "-ec", text], check=True)
        else:
            for _, command, *arguments in map(shlex.split, text.replace("\\\n", "").splitlines()):
                if command == "report":
                    assert CliRunner().invoke(app, [command, *arguments]).exit_code == 0
                else:
                    here(command, *arguments, *["trainer.total_training_steps=2"] * (command == "train"))
    runs = {folder.name: steps_logged(folder)[-1] for folder in Path("checkpoints/spmd_rl").iterdir()}
    assert runs == dict.fromkeys(["sums", "reviews", "broken", "agent"], 2)
    assert Path("compared.html").exists()
