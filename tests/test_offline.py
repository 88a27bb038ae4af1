"""`generate` and `eval`."""

import json
import shutil
import signal
from contextlib import closing
from pathlib import Path

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spmd_rl.config.load import load_config
from spmd_rl.errors import RunError, Stopped, UsageError
from spmd_rl.jobs.offline import generate
from spmd_rl.runtime.event_loop import BackgroundLoop
from tests.support.jobs import (
    REWARDS,
    Job,
    digit_rows,
    on_ranks,
    read_jsonl,
    run,
    shared_data,
    stopping_at,
    write_jsonl,
)
from tests.support.models import EOS, SYMBOLS, make_model, plain_greedy, plain_log_probs, plain_model

ROW_COUNTS = (1, 2, 4, 5, 8)


def sampling(model, data, output, *more):
    paths = [f"model.path={model}", f"data.path={data}", f"data.output_path={output}"]
    return [*paths, "data.max_response_length=8", "rollout.n=3", *more]


def prompt_ids(row):
    return [1, 3, SYMBOLS.index(row["question"]), 4]


def test_every_row_and_column_comes_back_with_what_was_sampled(model, digits, here, tmp_path):
    output, fields = tmp_path / "new/folder/out.jsonl", "[token_counts,finish_reasons,token_ids,log_probs]"
    here("generate", *sampling(model, digits, output, f"data.output_fields={fields}", "rollout.temperature=1.5"))
    rows, plain = read_jsonl(output), plain_model(model)
    assert [{name: row[name] for name in ("question", "answer", "extra_info")} for row in rows] == digit_rows(12)
    for row in rows:
        assert row["token_counts"] == list(map(len, row["token_ids"])) and len(row["responses"]) == 3
        assert row["finish_reasons"] == ["stop" if ids[-1] == EOS else "length" for ids in row["token_ids"]]
        for text, ids, log_probs in zip(row["responses"], row["token_ids"], row["log_probs"], strict=True):
            assert text == "".join(SYMBOLS[token] for token in ids if 4 < token < len(SYMBOLS))
            expected = plain_log_probs(plain, prompt_ids(row), ids, 1.5)[range(len(ids)), ids]
            assert log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def test_greedy_and_seeds(model, here, tmp_path):
    data = write_jsonl(tmp_path / "same.jsonl", [{"question": "7"}] * 4)

    def sample(name, *settings):
        here("generate", *sampling(model, data, tmp_path / name, "data.output_fields=token_ids", *settings))
        return [ids for row in read_jsonl(tmp_path / name) for ids in row["token_ids"]]

    greedy = sample("greedy.jsonl", "rollout.temperature=0", "rollout.n=1", "rollout.ignore_eos=true")
    assert greedy == [plain_greedy(plain_model(model), prompt_ids({"question": "7"}), 8)] * 4
    first = sample("a.jsonl")
    assert first == sample("b.jsonl", "rollout.max_num_seqs=1")
    assert len(set(map(tuple, first + sample("c.jsonl", "trainer.seed=1")))) == 24


def test_parquet_keeps_its_column_types_and_filtered_rows_their_places(model, here, tmp_path):
    table = pa.table({"prompt": ["1", "2" * 30, "3"], "id": pa.array([7, None, 9], pa.int8()), "raw": [b"\xff"] * 3})
    table = table.append_column("time", pa.array([10**18 + 1, None, 0], pa.timestamp("ns")))
    pq.write_table(table, tmp_path / "in.parquet")
    settings = ["data.max_prompt_length=9", "data.filter_overlong_prompts=true"]
    here("generate", *sampling(model, tmp_path / "in.parquet", tmp_path / "out.parquet", *settings))
    written = pq.read_table(tmp_path / "out.parquet")
    assert written.drop_columns("responses").equals(table)
    assert list(map(len, written["responses"].to_pylist())) == [3, 0, 3]


def generate_on_ranks(ranks, model, folder):
    for count in ROW_COUNTS:
        settings = sampling(model, folder / f"in{count}.jsonl", folder / f"out{count}.jsonl", "data.batch_size=4")
        with closing(BackgroundLoop(ranks.device)) as loop:
            generate(load_config(settings, "generate"), ranks, loop)


def test_any_number_of_rows_on_three_ranks(model, here, tmp_path):
    for count in ROW_COUNTS:
        write_jsonl(tmp_path / f"in{count}.jsonl", digit_rows(count))
    on_ranks(3, generate_on_ranks, model, tmp_path)
    here("generate", *sampling(model, tmp_path / "in8.jsonl", tmp_path / "alone.jsonl"))
    for count in ROW_COUNTS:
        assert read_jsonl(tmp_path / f"out{count}.jsonl") == read_jsonl(tmp_path / "alone.jsonl")[:count]


def test_killed_and_run_again_on_other_ranks(model, here, tmp_path):
    data, output = write_jsonl(tmp_path / "in.jsonl", digit_rows(60)), tmp_path / "out.jsonl"
    command = ["generate", *sampling(model, data, output, "data.batch_size=2")]
    run(*command, ranks=2, fault=("at", "journal", 9, "SIGKILL", 0), code=1)
    for part in (tmp_path / ".out.jsonl.spmd_rl/journal").iterdir():
        part.write_bytes(part.read_bytes()[:-5])  # a line that was being written
    said = run(*command, ranks=3, fault=("at", "output", 1, "SIGKILL", 0), code=1).stderr
    assert "rows are done already" in said and not output.exists()
    here(*command)
    here("generate", *sampling(model, data, tmp_path / "unbroken.jsonl"))
    assert output.read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()
    assert "is complete already" in here(*command).err


def test_a_slow_rank_holds_up_no_other_and_a_warning_keeps_what_is_done(model, tmp_path):
    data, journal = write_jsonl(tmp_path / "in.jsonl", digit_rows(5000)), tmp_path / ".out.jsonl.spmd_rl/journal"
    command = sampling(model, data, tmp_path / "out.jsonl", "data.batch_size=2")
    job = Job("generate", *command, ranks=2, fault=("slow", "journal", 8, 0))
    job.wait_until(lambda: sum(part.read_bytes().count(b"\n") for part in journal.glob("*")) > 50)
    assert len(list(journal.iterdir())) == 1
    job.rank(1).send_signal(signal.SIGUSR1)
    assert "finished rows are kept" in job.wait(seconds=30).stderr and not (tmp_path / "out.jsonl").exists()


def test_another_jobs_work_is_neither_mixed_in_nor_overwritten(model, digits, here, tmp_path):
    command = ["generate", *sampling(model, digits, tmp_path / "out.jsonl", "data.batch_size=1")]
    changes = {
        "rollout.top_k=5": "rollout.top_k: was -1, now 5",
        f"model.path={make_model(tmp_path / 'other', seed=1)}": "content of model.path",
        f"data.path={write_jsonl(tmp_path / 'in.jsonl', digit_rows(11))}": "content of data.path",
    }
    with pytest.raises(Stopped):
        here(*command, episode=stopping_at(5))
    for state in ("was begun by another job", "exists already"):
        for setting, difference in changes.items():
            with pytest.raises(UsageError, match=rf"(?s){state}.*{difference}.*data.overwrite=true"):
                here(*command, setting)
        here(*command)
    here(*command, "rollout.n=1", "data.overwrite=true")
    assert [len(row["responses"]) for row in read_jsonl(tmp_path / "out.jsonl")] == [1] * 12
    with pytest.raises(UsageError, match="exists already"):
        here(*command, f"data.output_path={tmp_path}/in.jsonl")
    (tmp_path / "link.jsonl").symlink_to(digits)
    with pytest.raises(UsageError, match="is also an input"):
        here(*command, f"data.output_path={tmp_path}/link.jsonl", "data.overwrite=true")


@pytest.mark.parametrize("scheme", ["file://", "memory://"])
def test_model_data_and_output_as_urls(model, digits, here, tmp_path, scheme):
    root = f"{scheme}{tmp_path}"
    for name, source in {"in.jsonl": digits, **{f"model/{f.name}": f for f in Path(model).iterdir()}}.items():
        with Path(source).open("rb") as file, fsspec.open(f"{root}/{name}", "wb", auto_mkdir=True) as copy:
            shutil.copyfileobj(file, copy)
    here("generate", *sampling(f"{root}/model", f"{root}/in.jsonl", f"{root}/new/out.jsonl"))
    here("generate", *sampling(model, digits, tmp_path / "plain.jsonl"))
    with fsspec.open(f"{root}/new/out.jsonl") as file:
        assert file.read() == (tmp_path / "plain.jsonl").read_bytes()


def test_eval_scores_stored_responses_without_a_model(tmp_path):
    rows = [
        {"data_source": "a", "answer": "2", "responses": ["#### 2", "\\boxed{2}", "#### 3", "no idea"]},
        {"data_source": "a", "answer": "5", "responses": ["#### 2", "#### 2", "#### 5", "#### 4"]},
        {"answer": "1", "responses": ["1"]},
    ]
    data = write_jsonl(tmp_path / "in.jsonl", rows)
    figures = json.loads(run("eval", f"data.path={data}", f"data.output_path={tmp_path}/out.jsonl", ranks=2).stdout)
    expected = {"test_score/a": 3 / 8, "stderr/test_score/a": 1 / 8, "pass@2/a": (5 / 6 + 1 / 2) / 2, "pass@4/a": 1}
    expected |= {"maj@4/a": 0.5, "no_answer/a": 1 / 8, "failed/a": 0, "test_score/default": 1}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)
    added = {"scores": [1, 1, 0, 0], "extracted_answers": ["2", "2", "3", None]}
    assert read_jsonl(tmp_path / "out.jsonl")[0] == rows[0] | added


def test_eval_that_samples_equals_generate_then_eval(model, digits, here, tmp_path):
    reward = [f"reward.custom_reward_function.path={REWARDS}", "reward.custom_reward_function.name=slow"]
    job = run("eval", *sampling(model, digits, tmp_path / "scored.jsonl"), *reward)
    here("generate", *sampling(model, digits, tmp_path / "out.parquet"))
    in_two_steps = here("eval", f"data.path={tmp_path}/out.parquet", *reward).out.splitlines()[-1]  # the reward prints
    assert json.loads(job.stdout) == pytest.approx(json.loads(in_two_steps))
    assert {"responses", "scores", "extracted_answers", "finish_reasons"} < set(
        read_jsonl(tmp_path / "scored.jsonl")[0]
    )
    assert here("eval", *sampling(model, digits, tmp_path / "scored.jsonl"), *reward).out == job.stdout


def test_eval_counts_failed_rewards_and_stops_if_all_fail(here, tmp_path):
    data = write_jsonl(tmp_path / "in.jsonl", [{"responses": ["fine", "raise", "none", "fine"]}])
    command = ["eval", f"data.path={data}", f"reward.custom_reward_function.path={REWARDS}"]
    figures = json.loads(here(*command, "reward.custom_reward_function.name=misbehaves").out)
    assert (figures["test_score/default"], figures["failed/default"]) == (0.5, 0.5)
    with pytest.raises(RunError, match="no such rubric"):
        here(*command, "reward.custom_reward_function.name=always_fails")


def test_eval_reproduces_the_gsm8k_labels(here, tmp_path):
    problems = read_jsonl(shared_data("gsm8k_model_solutions.jsonl"))
    solutions = [[entry for entry in problem.values() if isinstance(entry, dict)] for problem in problems]
    rows = [
        {"answer": problem["ground_truth"], "responses": [entry["solution"] for entry in entries]}
        for problem, entries in zip(problems, solutions, strict=True)
    ]
    figures = json.loads(here("eval", f"data.path={write_jsonl(tmp_path / 'in.jsonl', rows)}").out)
    labels = [[entry["is_correct"] for entry in entries] for entries in solutions]
    assert figures["test_score/default"] == pytest.approx(sum(map(sum, labels)) / 5276)
    assert figures["pass@4/default"] == pytest.approx(sum(map(any, labels)) / 1319)


def test_failed_rewards_are_tried_again_and_overwrite_redoes(here, tmp_path):
    data = write_jsonl(
        tmp_path / "in.jsonl", [{"answer": str(tmp_path / "up"), "responses": ["a"], "finish_reasons": ["stop"]}]
    )
    reward = [f"reward.custom_reward_function.path={REWARDS}", "reward.custom_reward_function.name=reads_a_file"]
    command = ["eval", f"data.path={data}", f"data.output_path={tmp_path}/out.jsonl", *reward]
    with pytest.raises(RunError, match="FileNotFoundError"):
        here(*command)
    for content, more, score in (("1", [], 1), ("2", [], 1), ("3", ["data.overwrite=true"], 3)):
        (tmp_path / "up").write_text(content)
        assert json.loads(here(*command, *more).out)["test_score/default"] == score
        assert read_jsonl(tmp_path / "out.jsonl")[0]["scores"] == [score]


def test_one_config_with_a_transform_generates_scores_and_generates_again(model, here, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"q": "1", "a": "1"}])
    transform = f"data.transform.path={REWARDS}"
    for said in ("wrote 1 rows", "complete already"):  # its output lands in the folder that it reads
        assert said in here("generate", *sampling(model, tmp_path, tmp_path / "out.jsonl", transform)).err
    here("eval", f"data.path={tmp_path}/out.jsonl", f"data.output_path={tmp_path}/scored.jsonl", transform)
    again = sampling(model, tmp_path / "scored.jsonl", tmp_path / "again.parquet", transform, "data.overwrite=true")
    here("generate", *again)
    assert pq.read_table(tmp_path / "again.parquet").column_names == ["q", "a", "responses"]
