"""How loading and `generate` grow with the input. Needs no GPU.

    python -m benchmarks.scale [ROWS ...]

The model is tiny and responses are short, so that our own code is what is measured.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.models import make_model


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = f"model.path={make_model(folder / 'model', num_hidden_layers=1)}"
        for rows in map(int, sys.argv[1:] or (1_000, 100_000, 1_000_000)):
            data = _write_rows(folder / f"{rows}.jsonl", rows)
            check = ["check", model, f"data.train_files={data}", f"trainer.default_local_dir={folder}/run"]
            generate = ["generate", model, f"data.path={data}", f"data.output_path={folder}/{rows}.parquet"]
            generate += ["data.max_response_length=1", "rollout.temperature=0", "rollout.max_num_seqs=256"]
            for label, ranks, command in (("load", 1, check), ("load", 2, check), ("generate", 1, generate)):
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
        _, status, usage = os.wait4(job.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    seconds, cpu = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return f"{seconds:.0f} s, {cpu:.0f} s of CPU in all, {usage.ru_maxrss / 1024:.0f} MiB in the largest process"


if __name__ == "__main__":
    main()
