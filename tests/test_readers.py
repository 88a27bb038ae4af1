"""A file as people save it gives what a clean one gives, or a message that names the cause."""

import csv
import gzip
import io
import json
from dataclasses import replace

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spmd_rl.config.schema import DataConfig
from spmd_rl.data.files import find_files
from spmd_rl.data.limits import MAX_ROW_BYTES
from spmd_rl.data.rows import TaskReader
from spmd_rl.data.table import Table
from spmd_rl.errors import UsageError
from spmd_rl.runtime.status import Status

ROWS = [{"question": 'Café, “5”; or "6"?\nSay.', "answer": "025"}, {"question": "1+2", "answer": "3.50"}]
TEXT = st.text(st.one_of(st.sampled_from(',;\t"\n \\\u2028\x85é€'), st.characters(categories=["L", "N", "P"])))
CELLS = st.lists(st.tuples(TEXT.filter(str.strip), TEXT), min_size=1, max_size=6)


def as_jsonl(rows, ascii_only=False):
    return "".join(json.dumps(row, ensure_ascii=ascii_only) + "\n" for row in rows)


def as_csv(rows, delimiter=",", **options):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def table_of(*patterns):
    return Table(list(map(str, patterns)), "data.path", DataConfig(), Status().progress)


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def meaning(table):
    """The tasks, without their columns as stored."""
    reader = TaskReader(DataConfig(), needs_prompt=True, needs_truth=False)
    return [replace(reader.read(number, row), row={}) for number, row in enumerate(table)]


@given(CELLS, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]), st.sampled_from(",;\t|"), st.booleans())
def test_any_text_survives_every_format(tmp_path, cells, encoding, delimiter, is_windows):
    rows = [{"question": question, "answer": answer} for question, answer in cells]
    texts = {"a.jsonl": as_jsonl(rows), "a.json": json.dumps(rows, indent=1), "a.csv": as_csv(rows, delimiter)}
    for name, text in texts.items():
        content = (text.replace("\n", "\r\n") if is_windows else text).encode(encoding)
        assert list(table_of(save(tmp_path, name, content))) == rows
        assert list(table_of(save(tmp_path, f"{name}.gz", gzip.compress(content)))) == rows
    assert list(table_of(save(tmp_path, "a.parquet", as_parquet(rows)))) == rows


@given(st.sampled_from(["a.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "a.jsonl.gz"]), st.data())
def test_a_damaged_file_is_read_or_refused_and_never_crashes(tmp_path, name, draw):
    content = {"parquet": as_parquet(ROWS), "gz": gzip.compress(as_jsonl(ROWS).encode(), mtime=0)}.get(
        name.rpartition(".")[2], (as_csv(ROWS) if "sv" in name else as_jsonl(ROWS)).encode()
    )
    start = draw.draw(st.integers(0, len(content)))
    damaged = content[:start] + draw.draw(st.binary(max_size=4)) + content[start + draw.draw(st.integers(0, 300)) :]
    try:
        assert all(isinstance(row, dict) for row in table_of(save(tmp_path, name, damaged)))
    except UsageError as error:
        assert name in str(error)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.csv", as_csv(ROWS, ";").encode("cp1252")),
        ("windows.jsonl", as_jsonl(ROWS).encode("cp1252")),
        ("unmarked.jsonl", as_jsonl(ROWS).encode("utf-32-be")),
        ("unmarked.tsv", as_csv(ROWS, "\t").encode("utf-16-le")),
        ("title.csv", "Maths set, June\nby the lab\n\n" + as_csv(ROWS, ";")),
        ("declared.csv", "sep=;\n" + as_csv(ROWS, ";")),
        ("blank.csv", "\n" + as_csv(ROWS) + ",\n\n  \n"),
        ("names.csv", as_csv(ROWS).replace("question,answer", " Question , ANSWER ")),
        ("spaced.csv", 'question, answer\n"Café, “5”; or ""6""?\nSay.", "025"\n1+2, 3.50\n'),
        ("joined.csv", as_csv(ROWS[:1]) + as_csv(ROWS[1:])),
        ("blank.jsonl", "\n" + as_jsonl(ROWS).replace("}\n", "}\n \n{}\n")),
        ("array.jsonl", json.dumps(ROWS, indent=2)),
        ("lines.json", as_jsonl(ROWS)),
        ("wrapped.json", json.dumps({"version": 1, "data": ROWS})),
        ("names.JSONL", as_jsonl(ROWS).replace('"question"', '"Question "')),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert meaning(table_of(save(tmp_path, name, content))) == meaning(ROWS)


CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "1+2"}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": json.dumps(CHAT)},
        {"prompt": repr(CHAT)},
        {"messages": [{"Role": m["role"].upper(), "content": m["content"], "name": None} for m in CHAT]},
        {"conversations": [{"from": "system", "value": "Be brief."}, {"from": "human", "value": "1+2"}]},
        {"prompt": [CHAT[0], {"role": "user", "content": [{"type": "text", "text": t} for t in ("1+", "2")]}]},
        {"prompt": CHAT, "images": [], "extra_info": None},
    ],
)
def test_messages_however_they_are_stored(row):
    assert meaning([row]) == meaning([{"prompt": CHAT}])
    assert meaning([row])[0].messages == CHAT


def test_verl_rows_mean_the_same_in_parquet_and_json_lines(tmp_path):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}
    rows = [
        {"prompt": CHAT, "data_source": "a", "reward_model": {"ground_truth": "025"}, "extra_info": {"index": 0}},
        {"prompt": [*CHAT, call], "data_source": "b", "reward_model": {"ground_truth": "7"}, "extra_info": None},
    ]
    parquet = meaning(table_of(save(tmp_path, "a.parquet", as_parquet(rows))))
    assert parquet == meaning(table_of(save(tmp_path, "a.jsonl", as_jsonl(rows))))
    assert [(p.data_source, p.ground_truth, p.extra_info) for p in parquet] == [
        ("a", "025", {"index": 0}),
        ("b", "7", {}),
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n', "a.jsonl, line 2: not valid JSON"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' is given twice"),
        ("a.jsonl", '{"prompt": "a"}\n\n7', r"row 1 \(line 3\): a row must be an object"),
        ("a.jsonl", '{"prompt": "é"}\n'.encode() + b'{"prompt": "\xe9"}', "line 2: not UTF-8"),
        ("a.jsonl", '{"prompt": "привет"}'.encode("cp1251"), "line 1: not UTF-8"),
        ("a.csv", "question,answer\n1,2\n1,250,3\n", "line 3: 3 cells, but the header names 2"),
        ("a.csv", 'question,answer\n"open,2\nnext,3\n', "line 2: a quote is unclosed"),
        ("a.csv", "question,answer,answer\n1,2,3\n", "two columns are named 'answer'"),
        ("a.csv", "question,answer\n", "no rows"),
        ("a.csv", b"question,answer\n\xe9,1\n" + b"a,2\n" * 5000 + "é,3\n".encode(), "line 2: not UTF-8"),
        ("a.tsv", 'question\tanswer\n"To be" is by whom?\t1\n', "line 2: a quote is unclosed or not doubled"),
        ("a.tsv", 'question\tanswer\n"to be\t1\nor\t2\n5 ft 2"\t3\n', "line 2: a quote .* join 3 lines"),
        ("a.parquet", "version https://git-lfs", "cannot read .*a.parquet as parquet"),
        ("a.xlsx", "PK", "must end in one of .parquet"),
        ("a.jsonl", '{"prompt": "a", "deep": ' + "[" * 70 + "]" * 70 + "}", "nested deeper than the limit of 64"),
        ("a.json", "[" * 200_000, "nested deeper than the limit of 64"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_unreadable_files_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        table_of(save(tmp_path, name, content))


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz", "a.json.gz", "a.parquet"])
def test_an_enormous_row_is_refused(tmp_path, name):
    rows = [{"prompt": "a" * (MAX_ROW_BYTES + 1)}]
    text = as_csv(rows) if "csv" in name else as_jsonl(rows)
    with pytest.raises(UsageError, match="larger than the limit of 32 MiB"):
        table_of(save(tmp_path, name, as_parquet(rows) if "parquet" in name else gzip.compress(text.encode(), 1)))


@pytest.mark.parametrize("scheme", ["", "file://", "memory://"])
def test_lists_globs_folders_and_urls(tmp_path, scheme):
    root = f"{scheme}{tmp_path}"
    files = {"b.jsonl": as_jsonl(ROWS[1:]), "a.csv": as_csv(ROWS[:1]), "README.md": "#", ".hidden/c.jsonl": "?"}
    for name, text in (files | {"dataset_info.json": "{}"}).items():
        with fsspec.open(f"{root}/set/{name}", "wb", auto_mkdir=True) as file:
            file.write(text.encode())
    assert list(table_of(f"{root}/set")) == list(table_of(f"{root}/s*/[ab].*")) == ROWS
    assert list(table_of(f"{root}/set/b.jsonl", f"{root}/set/a.csv")) == ROWS[::-1]
    with pytest.raises(UsageError, match=r"no data file at .*\*.parquet"):
        table_of(f"{root}/set/*.parquet")


def test_home_folder_and_unknown_scheme(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(tmp_path, "a[1].jsonl", as_jsonl(ROWS))
    assert list(table_of("~/a[1].jsonl")) == ROWS
    with pytest.raises(UsageError, match="cannot read nowhere:"):
        table_of("nowhere://a.jsonl")


def test_a_cells_indentation_stays(tmp_path):
    assert list(table_of(save(tmp_path, "a.csv", "question,answer\n    return 1,  2\n"))) == [
        {"question": "    return 1", "answer": "  2"}
    ]


def test_a_hub_that_cannot_be_reached_is_not_called_a_missing_file(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match=r"cannot read hf://.*offline mode"):
        find_files(["hf://datasets/a/b/train.parquet"], "data.path")
