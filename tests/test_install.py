"""The package as users get it: installed in a new environment, and run from another folder."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tutorial
from tests.support.jobs import ROOT, read_jsonl, small_run

pytestmark = pytest.mark.install
UV = str(Path(sys.executable).with_name("uv"))


def call(*command, folder=ROOT):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def install(source, tmp_path):
    """Returns the new environment's programs. Both sources hold what is committed."""
    package, programs = f"git+file://{ROOT}", tmp_path / "environment/bin"
    if source == "wheel":
        call("git", "clone", ROOT, tmp_path / "clone")
        call(UV, "build", "--wheel", "--out-dir", tmp_path, tmp_path / "clone")
        [package] = tmp_path.glob("*.whl")
    call(sys.executable, "-m", "venv", programs.parent)
    call(programs / "pip", "install", "-r", ROOT / "requirements/torch.txt")
    call(programs / "pip", "install", package)
    return programs


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_train_generate_and_report_run_from(source, model, digits, tmp_path):
    programs = install(source, tmp_path)
    launcher = [programs / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2", "-m", "spmd_rl"]
    call(*launcher, "train", *small_run(model, digits, "run"), folder=tmp_path)
    offline = [
        "model.path=run/model",
        f"data.path={digits}",
        "data.output_path=out.jsonl",
        "data.max_response_length=4",
    ]
    call(programs / "spmd_rl", "generate", *offline, folder=tmp_path)
    call(programs / "spmd_rl", "report", "run", folder=tmp_path)
    assert len(read_jsonl(tmp_path / "out.jsonl")) == 12 and "uPlot" in (tmp_path / "run/report.html").read_text()


@pytest.mark.timeout(3600)
def test_the_tutorial_runs_as_it_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(install("wheel", tmp_path)), prepend=":")
    (folder := tmp_path / "empty").mkdir()
    for name, text in tutorial.steps():
        if name:
            (folder / name).write_text(text)
        else:
            call("bash", "-ec", text, folder=folder)
    runs = folder / "checkpoints/spmd_rl"
    scores = [row["critic/score/mean"] for row in read_jsonl(runs / "sums/metrics.jsonl")]
    assert sum(scores[-3:]) > sum(scores[:3]) + 0.5
    assert [bool(read_jsonl(runs / name / "warnings.jsonl")) for name in ("reviews", "broken")] == [False, True]


def test_the_gpu_install_resolves_with_uv():
    assert "sglang==0.5.17" in call(
        UV, "pip", "compile", "--python", sys.executable, "--extra=sglang", "pyproject.toml"
    )


@pytest.mark.timeout(3600)  # pip may have to download each package to read what it needs
def test_the_gpu_install_resolves_with_pip():
    dry_run = ["--dry-run", "--ignore-installed", "--quiet", "--report=-"]
    report = json.loads(call(sys.executable, "-m", "pip", "install", *dry_run, ".[sglang]"))
    assert {item["metadata"]["name"]: item["metadata"]["version"] for item in report["install"]}["sglang"] == "0.5.17"
