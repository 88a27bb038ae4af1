"""From rows to token ids, and the order in which they are drawn."""

import re

import pytest

from spmd_rl.config.load import load_config
from spmd_rl.data.load import open_training_tasks
from spmd_rl.data.rows import Tokeniser
from spmd_rl.errors import UsageError
from spmd_rl.jobs.parts import task_reader
from spmd_rl.models.source import ModelSource
from spmd_rl.rollout.agent.setup import EpisodeSetup
from tests.support.jobs import REWARDS, shared_data, write_jsonl
from tests.support.models import BOS, SYMBOLS, make_model

USER, ASSISTANT = 3, 4


@pytest.fixture
def load(model, ranks, tmp_path):
    def load(rows, *settings):
        file = rows if isinstance(rows, str) else write_jsonl(tmp_path / "rows.jsonl", rows)
        config = load_config([f"model.path={model}", f"data.train_files={file}", *settings])
        source = ModelSource(config.model)
        episodes = EpisodeSetup(config.rollout, source, config.data.apply_chat_template_kwargs, ranks)
        tokeniser = Tokeniser.for_prompts(episodes.chat, config.data, config.rollout.max_model_len)
        return open_training_tasks(task_reader(config, episodes, is_graded=True), tokeniser, ranks, config.trainer.seed)

    return load


def ids(text):
    return [SYMBOLS.index(character) for character in text]


def prompt_ids(tasks, index=0):
    return tasks.group(index, n=1).prompt_ids


def asking(*questions):
    return [{"question": question, "answer": "1"} for question in questions]


def test_exactly_the_bos_that_the_model_expects(load, tmp_path):
    assert prompt_ids(load(asking("ab"))) == [BOS, USER, *ids("ab"), ASSISTANT]
    without = "model.custom_chat_template={% for m in messages %}<u>{{ m.content }}{% endfor %}"
    assert prompt_ids(load(asking("ab"), without)) == [USER, *ids("ab")]
    base = make_model(tmp_path / "base", template=None)
    assert prompt_ids(load(asking("ab"), f"model.path={base}")) == [BOS, *ids("ab")]


def test_template_keys_and_transform(load):
    settings = [
        "data.prompt_template={prompt} =",
        "model.custom_chat_template={{ messages[0].content }}{{ ending }}",
        "data.apply_chat_template_kwargs.ending=z",
        f"data.transform.path={REWARDS}",
    ]
    tasks = load([{"q": "drop", "a": 1}, {"q": "x", "a": 27.0}], *settings)
    assert (tasks.size, tasks[0].id, prompt_ids(tasks), tasks[0].ground_truth) == (1, 1, ids("x? =z"), 27.0)
    named = load([{"q": "x", "info": {"a": "025"}}], "data.prompt_key=q", "data.answer_key=info.a")
    assert named[0].ground_truth == "025"


def test_rows_that_the_template_does_not_reach_are_counted(load):
    rows = asking("a", *([{"role": "user", "content": text}] for text in ("b", "c", "d =")))
    assert not load(rows).notes
    notes = load(rows, "data.prompt_template={prompt} =").notes
    assert notes == "2 in chat form, so without data.prompt_template"


def test_only_a_prompt_over_the_limit_is_refused_dropped_or_cut(load):
    rows, limit = asking("ab", "abc", "abcd"), "data.max_prompt_length=6"
    with pytest.raises(UsageError, match=r"row 2 \(line 3\): the prompt has 7 tokens, and the limit is 6"):
        load(rows, limit)
    filtered = load(rows, limit, "data.filter_overlong_prompts=true")
    assert (filtered.rows.tolist(), filtered.notes) == ([0, 1], "1 over 6 tokens dropped")
    whole = [BOS, USER, *ids("abcd"), ASSISTANT]
    for side, expected in {"left": whole[1:], "right": whole[:6], "middle": whole[:3] + whole[4:]}.items():
        assert prompt_ids(load(rows, limit, f"data.truncation={side}"), 2) == expected


def test_a_spreadsheets_decimal_commas_are_pointed_out(load, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("question;answer\na;1,250\nb;3,5\nc;1.234,5\n")
    assert load(str(tmp_path / "a.csv"))[1].ground_truth == "3,5"
    assert "2 ground truths look like numbers with a decimal comma, first in" in capsys.readouterr().err


def test_empty_ground_truths_are_reported_and_do_not_block(load, capsys):
    assert load(shared_data("verl_math_train.parquet"), "data.truncation=left").size == 7500
    said = capsys.readouterr().err
    assert "2 rows have an empty ground truth" in said and "row 5341; " in said
    assert re.findall(", row ([0-9]+)", said) == ["5332", "5341", "5343"]  # the first has a tab for \textbf


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "answer": "1"}, "no column 'prompt'; the columns are 'text', 'answer'"),
        ({"prompt": "a", "label": "1"}, "no column 'answer'; the columns are 'prompt', 'label'"),
        ({"prompt": "a", "answer": "1", "Videos": ["cat.mp4"]}, "column 'Videos' holds video"),
        ({"prompt": [{"role": "user", "content": [{"type": "video"}]}], "answer": "1"}, "part of type 'video'"),
        ({"prompt": [{"role": "narrator", "content": "a"}], "answer": "1"}, r"prompt\[0\] has the role 'narrator'"),
        ({"prompt": '[{"role": "user", "con', "answer": "1"}, "field prompt starts like JSON"),
        ({"prompt": "a", "answer": "1", "decoded_image": {"bytes": "a"}}, "column 'decoded_image' holds images"),
        ({"prompt": " ", "answer": "1"}, "field prompt is empty"),
        ({"Prompt": "a", "PROMPT": "b", "answer": "1"}, "could each be 'prompt'"),
        ({"prompt": "a", "answer": "1", "extra_info": 3}, "field extra_info must be an object"),
    ],
)
def test_bad_rows_name_the_file_row_and_field(load, row, message):
    with pytest.raises(UsageError, match=rf"rows.jsonl, row 1 \(line 2\): .*{message}"):
        load([{"prompt": "a", "answer": "1"}, row])


def test_each_epoch_visits_every_row_in_an_order_of_its_own(load):
    def epoch(number, seed=0, shuffle=True):
        tasks = load(asking(*"abcdefghijkl"), f"trainer.seed={seed}", f"data.shuffle={shuffle}")
        return [tasks.get(draw).id for draw in range(12 * number, 12 * number + 12)]

    assert sorted(epoch(0)) == sorted(epoch(1)) == epoch(1, shuffle=False) == list(range(12))
    assert epoch(0) != epoch(1) != epoch(1, seed=1)
