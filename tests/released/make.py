"""Writes promises.json and files/ again, by running record.py in an untouched copy of the release."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RELEASE = "316b5d4"
VERL = "verl==0.9.1"  # the release knows every key of its PPO config
HERE = Path(__file__).resolve().parent


def unpack_release(folder):
    archive = subprocess.run(["git", "archive", RELEASE], cwd=HERE.parents[1], check=True, stdout=subprocess.PIPE)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def fetch_verl_config(folder):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, VERL], check=True)
    return f"{folder}/verl/trainer/config/_generated_ppo_trainer.yaml"


def main():
    with tempfile.TemporaryDirectory() as release, tempfile.TemporaryDirectory() as scratch:
        unpack_release(release)
        made = Path(release, "tests/released")
        shutil.copytree(HERE, made, ignore=shutil.ignore_patterns("files", "promises.json"))
        environment = {"PYTHONPATH": release, "SPMD_RL_CACHE": f"{scratch}/cache", "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, "-m", "tests.released.record", fetch_verl_config(scratch)]
        subprocess.run(command, cwd=release, env=os.environ | environment, check=True)
        shutil.rmtree(HERE / "files", ignore_errors=True)
        shutil.copytree(made / "files", HERE / "files", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(made / "promises.json", HERE)


if __name__ == "__main__":
    main()
