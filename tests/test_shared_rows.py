"""A node's ranks map one copy of the rows, and hold none of it as their own."""

import os
import re
import tempfile
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spmd_rl.config.schema import DataConfig
from spmd_rl.data.rows import TaskReader
from spmd_rl.data.table import Table
from spmd_rl.data.tasks import TableSource
from spmd_rl.errors import UsageError
from spmd_rl.parallel import node_files
from spmd_rl.runtime.status import Status
from tests.support.jobs import on_ranks, write_jsonl


def source(ranks, path):
    table = Table([str(path)], "data.path", DataConfig(), ranks.status.progress, gather=ranks.gather)
    return TableSource(table, TaskReader(DataConfig(), needs_prompt=False, needs_truth=False), None, ranks, seed=0)


def mapped_files():
    """The inodes of the nameless files that this process maps."""
    return set(re.findall(r"r--s \w+ \S+ (\d+) .*\(deleted\)", Path("/proc/self/maps").read_text()))


def _open_on_ranks(ranks, folder):
    found = {}
    for layout in ("one node", "two nodes"):
        before = mapped_files()
        tasks = source(ranks, folder / "rows.jsonl")
        found[layout] = mapped_files() - before, [task.id for task in tasks], tasks.table.locate(5)
        del tasks
        node_files.node_name = lambda: f"node {ranks.rank}"
    for name, path in {"different": folder / f"{ranks.rank}.jsonl", "damaged": folder / "damaged.jsonl"}.items():
        with pytest.raises(UsageError) as refusal:
            source(ranks, path)
        found[name] = str(refusal.value)
    return found


def test_ranks_of_one_node_map_the_same_files_and_all_learn_of_a_fault(tmp_path):
    rows = [{"prompt": str(n), "responses": ["a"] if n % 3 else []} for n in range(8)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    write_jsonl(tmp_path / "0.jsonl", rows)
    write_jsonl(tmp_path / "1.jsonl", rows[::-1])
    (tmp_path / "damaged.jsonl").write_text('{"prompt": "a"}\n7\n')
    first, second = on_ranks(2, _open_on_ranks, tmp_path)
    assert first["one node"] == second["one node"] and len(first["one node"][0]) == 2
    assert first["two nodes"][1:] == second["two nodes"][1:] == first["one node"][1:]
    assert first["one node"][1:] == ([1, 2, 4, 5, 7], f"{tmp_path}/rows.jsonl, row 5 (line 6)")
    assert not first["two nodes"][0] & second["two nodes"][0]
    assert all("the nodes read different rows" in each["different"] for each in (first, second))
    assert first["damaged"] == second["damaged"] and "row 1 (line 2): a row must be an object" in first["damaged"]


def test_a_column_of_blobs_stays_out_of_a_ranks_own_memory(ranks, tmp_path, monkeypatch):
    monkeypatch.setattr("spmd_rl.data.table.BATCH_BYTES", 1 << 18)
    blobs = [os.urandom(1 << 16) for _ in range(200)]
    rows = pa.table({"prompt": ["a"] * 200, "responses": [["b"]] * 200, "blob": blobs})
    pq.write_table(rows, tmp_path / "a.parquet", row_group_size=20)  # a page is read whole
    tracemalloc.start()
    try:
        tasks = source(ranks, tmp_path / "a.parquet")
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < rows.nbytes / 20 and peak < rows.nbytes / 2
    assert tasks[123].row["blob"] == blobs[123]


def test_a_full_disk_is_named(digits, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("wb", buffering=0))  # noqa: SIM115
    with pytest.raises(UsageError, match=r"cannot keep the rows in .*No space left.*Set TMPDIR"):
        Table([digits], "data.path", DataConfig(), Status().progress)
