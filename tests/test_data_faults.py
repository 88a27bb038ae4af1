"""No file, split or setting is misread or left out without a word."""

import bz2
import json
import lzma

import pyarrow as pa
import pytest

from spmd_rl.config.load import load_config, load_translated
from spmd_rl.config.schema import DataConfig
from spmd_rl.data.messages import is_text
from spmd_rl.data.responses import stored_trajectories
from spmd_rl.data.table import Table
from spmd_rl.errors import UsageError
from spmd_rl.models.lora import add_adapters
from spmd_rl.runtime.status import Status
from spmd_rl.types import Task
from tests.support.jobs import digit_rows, small_run, write_jsonl

LEAST = ["model.path=m", "data.train_files=d"]
VERL = ["actor_rollout_ref.model.path=m", "data.train_files=d"]


def save(path, prompt, compress=bytes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(compress(json.dumps({"prompt": prompt}).encode()))


def prompts(pattern, key="data.train_files"):
    return [row["prompt"] for row in Table([str(pattern)], key, DataConfig(), Status().progress)]


@pytest.mark.parametrize(
    ("taken", "other"),
    [
        ("extra train_data/train", "train_data/test"),
        ("training/more training/train", "training/val-00000-of-00002"),
        ("extra train", "test/train"),
        ("code_eval/train dev_ops/train", "code_eval/test"),
        ("main/train-00000-of-00001", "eval/train-00000-of-00001"),
        ("mathTrain", "mathTest"),
        ("HumanEval_train MathEval extra", "HumanEval_test"),
        ("contest latest train valley", "TEST"),
    ],
)
def test_a_folders_name_does_not_hide_a_files_split(tmp_path, capsys, taken, other):
    for name in (*taken.split(), other):
        save(tmp_path / f"{name}.jsonl", name)
    assert prompts(tmp_path) == taken.split()
    [warning] = capsys.readouterr().err.splitlines()
    assert f"without {other}.jsonl" in warning


@pytest.mark.parametrize("name", ["testmini-0000", "tests", "heldout/train", "hold_out", "devtest", "train_like_eval"])
def test_a_training_file_that_looks_held_out_is_named(tmp_path, capsys, name):
    for each in ("train", name):
        save(tmp_path / f"{each}.jsonl", each)
    assert sorted(prompts(tmp_path)) == sorted(["train", name])
    assert f"also trains on {name}.jsonl" in capsys.readouterr().err


def test_a_prompt_that_begins_with_weights_is_text_unless_they_have_roles():
    assert is_text('[{"weight": 3, "size": 2}] Which fit?') and not is_text('[{"weight": 0, "role": "user"}]')


def test_a_folder_of_benchmarks_is_validated_whole(tmp_path):
    names = ["aime", "gsm8k_test", "math_val"]
    for name in names:
        save(tmp_path / f"{name}.jsonl", name)
    assert prompts(tmp_path, "data.val_files") == names


@pytest.mark.parametrize(
    "layout",
    [
        "data/{}-00000-of-00001.jsonl",
        "{}/0.jsonl",
        "gsm8k_{}.jsonl",
        "training_data/{}.jsonl",
        "{}set.jsonl",
        "{}Data.jsonl",
        "math_{}/mathData.jsonl",
        "training_data/my_{}.jsonl",
    ],
)
def test_each_key_takes_its_split(tmp_path, capsys, layout):
    for split in ("train", "test"):
        save(tmp_path / layout.format(split), split)
    assert prompts(tmp_path) == prompts(tmp_path / "**/*.jsonl") == ["train"]
    assert f"without {layout.format('test')}" in capsys.readouterr().err
    assert prompts(tmp_path, "data.val_files") == ["test"]
    assert prompts(tmp_path / layout.format("test")) == ["test"]
    assert prompts(tmp_path, "data.path") == ["test", "train"]
    assert "mixes splits" in capsys.readouterr().err
    save(tmp_path / layout.format("dev"), "dev")
    assert prompts(tmp_path, "data.val_files") == ["dev"]


@pytest.mark.parametrize(
    ("names", "trained"),
    [
        ("HumanEval/train HumanEval/test mbpp/train", "HumanEval/train mbpp/train"),
        ("train/a train/unit_test_gen", "train/a train/unit_test_gen"),
        ("HumanEval gsm8k", "HumanEval gsm8k"),
    ],
)
def test_a_part_of_a_data_sets_name_is_no_split(tmp_path, names, trained):
    for name in names.split():
        save(tmp_path / f"{name}.jsonl", name)
    assert prompts(tmp_path) == trained.split()


def test_one_json_file_with_several_splits_is_refused(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"train": [{"prompt": "a"}], "validation": [{"prompt": "b"}]}))
    with pytest.raises(UsageError, match="holds the splits train, validation"):
        prompts(tmp_path / "a.json", "data.val_files")


def test_finish_reasons_survive_a_spreadsheet():
    row = {"responses": '["a", "b"]', "finish_reasons": "['stop', 'length']"}
    assert [each.finish_reason for each in stored_trajectories(Task([], row=row), row)] == ["stop", "length"]


def test_compressed_and_linked_files_are_read_and_others_named(tmp_path, capsys):
    folder = tmp_path / "set"
    save(folder / "a.jsonl", "a")
    save(folder / "b.jsonl.zst", "b", lambda data: pa.compress(data, "zstd", asbytes=True))
    save(folder / "c.jsonl.bz2", "c", bz2.compress)
    save(folder / "d.json.xz", "d", lzma.compress)
    save(tmp_path / "elsewhere/e.jsonl", "e")
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "loop").symlink_to(folder)
    for name in ("f.xlsx", "_g.jsonl", "README.md"):
        save(folder / name, "other")
    assert prompts(folder) == list("abcde")
    assert f"not read: {folder}/_g.jsonl, {folder}/f.xlsx. " in capsys.readouterr().err
    assert prompts(folder / "[a-l]*") == list("abcde")
    (folder / "gone.jsonl").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UsageError, match=r"cannot read .*gone\.jsonl"):
        prompts(folder)


@pytest.mark.parametrize("suffix", ["zst", "bz2", "xz"])
def test_a_damaged_archive_is_named(tmp_path, suffix):
    save(tmp_path / f"a.jsonl.{suffix}", "not compressed")
    with pytest.raises(UsageError, match=rf"cannot read .*a\.jsonl\.{suffix}"):
        prompts(tmp_path)


def test_a_folder_from_save_to_disk(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {name: datasets.Dataset.from_list([{"prompt": name}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: {"prompt": "cached"})
    assert prompts(tmp_path) == ["train"]
    assert prompts(tmp_path, "data.val_files") == ["test"]


def test_validation_by_file_and_its_overlap_with_training(model, digits, here, tmp_path):
    seen = [{name: value for name, value in row.items() if name != "data_source"} for row in digit_rows(2)]
    files = [
        write_jsonl(tmp_path / "seen.jsonl", seen),
        write_jsonl(tmp_path / "new.jsonl", [{"prompt": "abc", "answer": "1"}]),
    ]
    arguments = [f"data.val_files=[{files[0]},{files[1]}]", "trainer.total_training_steps=1"]
    printed = here("train", *small_run(model, digits, tmp_path / "run"), *arguments).err
    assert "2 of 3 validation prompts are also in data.train_files" in printed
    for source in ("default", "default/seen", "default/new"):
        assert f" {source}/reward/mean@1 " in printed


def test_eval_by_file_with_lists_in_cells(here, tmp_path):
    (tmp_path / "a.csv").write_text(
        'answer,responses,split\n"[""12"", ""twelve""]",#### twelve,train\n"[1, 2]",#### 1,test\n'
    )
    (tmp_path / "b.jsonl").write_text('{"answer": "\\frac{1}{2}", "responses": ["7"]}')
    printed = here("eval", f"data.path={tmp_path}")
    figures = json.loads(printed.out.splitlines()[-1])
    scores = [figures[f"test_score/{source}"] for source in ("default", "default/a", "default/b")]
    assert scores == pytest.approx([1 / 3, 1 / 2, 0])
    assert "1 rows hold a control character" in printed.err
    assert "mixes splits (1 train, 1 test)" in printed.err


@pytest.mark.parametrize(
    "latex", [r"\boxed{}", r"\frac", r"\times", r"\text{m}", r"\alpha", r"\rho", r"\neq", r"\sqrt"]
)
def test_latex_between_double_quotes_is_refused(tmp_path, latex):
    file = tmp_path / "config.yaml"
    file.write_text(f'data:\n  prompt_template: "{{prompt}} Use {latex}."')
    with pytest.raises(UsageError, match="use single quotes"):
        load_config([*LEAST, file])
    file.write_text(file.read_text().replace('"', "'"))
    assert latex in load_config([*LEAST, file]).data.prompt_template


def test_line_breaks_and_tabs_are_no_control_characters():
    config = load_config([*LEAST, r'data.prompt_template="{prompt}\nequal\tto\r\n"'])
    assert config.data.prompt_template == "{prompt}\nequal\tto\r\n"


def test_an_older_verl_lines_kl_penalty_is_not_lost():
    line = [*VERL, "algorithm.kl_ctrl.kl_coef=0.001"]
    with pytest.raises(UsageError, match=r"Add algorithm\.use_kl_in_reward=true"):
        load_config(line)
    assert load_config([*line, "algorithm.use_kl_in_reward=true"]).algorithm.use_kl_in_reward
    for clear in ("algorithm.use_kl_in_reward=false", "actor_rollout_ref.actor.use_kl_loss=true"):
        assert not load_config([*line, clear]).algorithm.use_kl_in_reward


@pytest.mark.parametrize("line", [LEAST, VERL])
def test_settings_that_ask_for_more_than_there_is(line):
    more = ["data.train_batch_size=8", "actor.ppo_mini_batch_size=64", "rollout.multi_turn.enable=true"]
    config, translation = load_translated([*line, *more, "rollout.multi_turn.max_parallel_calls=2"], "train")
    assert (config.actor.ppo_mini_batch_size, config.rollout.multi_turn.enable) == (8, False)
    assert "an update takes all 8 prompts" in translation.notice()
    assert "each episode is one turn" in translation.notice()


def test_target_modules_as_a_pattern(model):
    from transformers import AutoModelForCausalLM

    def adapted(pattern):
        settings = load_config([*LEAST, "model.lora_rank=2", f"model.target_modules={pattern}"]).model
        layers = add_adapters(AutoModelForCausalLM.from_pretrained(model), settings).named_modules()
        return [name for name, layer in layers if hasattr(layer, "lora_A")]

    assert adapted(r".*\.0\..*\.(q_proj|v_proj)") == [f"model.layers.0.self_attn.{each}_proj" for each in "qv"]
    for pattern, problem in (("q_proj|v_proj", "whole name"), ("(q", "not a valid"), (".*(q_proj|head)", "lm_head")):
        with pytest.raises(UsageError, match=problem):
            adapted(pattern)
