"""How loading and `generate` grow with the input. Needs no GPU.

    python -m benchmarks.scale [--only-load] [ROWS ...]

The model is tiny and responses are short, so that our own code is what is measured.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.models import make_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=(1_000, 100_000, 1_000_000))
    parser.add_argument("--only-load", action="store_true", help="on one rank")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = f"model.path={make_model(folder / 'model', num_hidden_layers=1)}"
        for rows in options.rows:
            data = _write_rows(folder / f"{rows}.jsonl", rows)
            check = ["check", model, f"data.train_files={data}", f"trainer.default_local_dir={folder}/run"]
            generate = ["generate", model, f"data.path={data}", f"data.output_path={folder}/{rows}.parquet"]
            generate += ["data.max_response_length=1", "rollout.temperature=0", "rollout.max_num_seqs=256"]
            cases = ("load", 1, check), ("load", 2, check), ("generate", 1, generate)
            for label, ranks, command in cases[:1] if options.only_load else cases:
                print(f"{label} {rows:,} rows on {ranks} rank(s): {_measure(command, ranks)}", flush=True)


def _write_rows(path: Path, rows: int) -> Path:
    with path.open("w") as file:
        for row in range(rows):
            file.write(json.dumps({"question": f"{row} + 1 =", "answer": str(row + 1)}) + "\n")
    return path


def _measure(command: list[str], ranks: int) -> str:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}"]
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        job = subprocess.Popen([sys.executable, *launcher, "-m", "spmd_rl", *command], stdout=log, stderr=log)
        own = 0
        while not (ended := os.wait4(job.pid, os.WNOHANG))[0]:
            own = max(own, _own_bytes(job.pid))
            time.sleep(0.1)
        _, status, usage = ended
        if status:
            log.seek(0)
            sys.exit(log.read())
    seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    memory = f"{usage.ru_maxrss / 1024:.0f} MiB in the largest process, {own >> 20} MiB without mapped files"
    return f"{seconds:.0f} s, {cpu:.0f} s of CPU in all, {memory}"


def _own_bytes(launcher: int) -> int:
    """The memory of the largest rank, without the files that it maps."""
    with contextlib.suppress(psutil.Error):
        sizes = [rank.memory_info() for rank in psutil.Process(launcher).children()]
        return max((size.rss - size.shared for size in sizes), default=0)
    return 0


if __name__ == "__main__":
    main()
