"""Images as people store them, and whole jobs on them."""

import base64
import io
import json
from contextlib import nullcontext

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoImageProcessor, AutoModelForImageTextToText

import spmd_rl
from spmd_rl.config.schema import DataConfig, ModelConfig
from spmd_rl.data.limits import RowError
from spmd_rl.data.rows import TaskReader
from spmd_rl.errors import UsageError
from spmd_rl.images import Image
from spmd_rl.models.lora import adapters_off, add_adapters
from spmd_rl.run.export_checkpoint import export
from tests.support.engines import HYBRID_KERNELS, SGLANG_ON_CPU, SGLANG_ON_GPU
from tests.support.jobs import largest_difference, read_jsonl, run, small_run, weights, write_jsonl
from tests.support.models import GPU_HYBRID_SHAPE
from tests.support.vision import Plain, encoded, make_seeing_model, picture
from tests.test_dpo import said

A, B = picture(0), picture(1, (16, 32))
URL = f"data:image/png;base64,{base64.b64encode(encoded(A)).decode()}"
ROOM = ["data.max_prompt_length=60", "data.max_response_length=5", "rollout.n=3", "trainer.total_training_steps=2"]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return make_seeing_model(tmp_path_factory.mktemp("seeing"), "qwen3_vl")


@pytest.fixture
def pictures(tmp_path):
    """Two rows with equal ids and different images, one with two images, and one with none."""
    for name, image in {"a": A, "b": B, "c": picture(2)}.items():
        image.save(tmp_path / f"{name}.png")
    rows = [("<image>it", ["a.png"]), ("<image>it", ["c.png"]), ("<image>or<image>", ["b.png", "a.png"]), ("no", [])]
    return write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": text, "images": files, "answer": "1"} for text, files in rows]
    )


def asked(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_every_stored_form_gives_the_same_message(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    A.save(path := tmp_path / "a.png")
    text = {"type": "text", "text": "it"}
    stored = [A, encoded(A), str(path), {"bytes": encoded(A), "path": None}, {"bytes": None, "path": str(path)}, URL]
    rows = [{"prompt": "<image>it", "images": [each]} for each in stored]
    rows += [{"prompt": "it", "Image": str(path)}, {"prompt": "<image>it", "images": json.dumps([str(path)])}]
    for name in ("[1] a.png", "~a.png"):
        A.save(name)
        rows += [{"prompt": "it", "image": name}]
    rows += [{"prompt": "it", "image": base64.b64encode(encoded(A, kind)).decode()} for kind in ("PNG", "BMP", "TIFF")]
    rows += [{"prompt": asked({"type": "image"}, text), "images": [A]}]
    parts = [{"type": "image", "image": str(path)}, {"type": "image_url", "image_url": {"url": URL}}]
    rows += [{"prompt": asked(part, text)} for part in parts]
    for row in rows:
        [message] = TaskReader(DataConfig(), True, False).read(0, row).messages
        assert message["content"] == "<image>it" and np.array_equal(message["images"][0].pixels(), A), row
    [message] = TaskReader(DataConfig(), True, False).read(0, {"prompt": "it", "image": float("nan")}).messages
    assert message == {"role": "user", "content": "it"}


def test_a_second_numbered_column_is_not_dropped():
    reader = TaskReader(DataConfig(image_key="image_1"), True, False)
    assert reader.read(0, {"prompt": "it", "Image 1": A, "image_2": None, "image_path": "a.png"}).messages[0]["images"]
    with pytest.raises(RowError, match="'image_2' holds an image that the model would not see"):
        reader.read(0, {"prompt": "it", "image_1": A, "image_2": B})
    with pytest.raises(RowError, match="'image_2' holds an image that the model would not see"):
        TaskReader(DataConfig(), True, False).read(0, {"prompt": "it", "image": A, "image_2": B})


def test_what_would_lose_an_image_is_refused_or_noted(seeing, tmp_path, capfd):
    line = [f"model.path={seeing}", f"trainer.default_local_dir={tmp_path}", "data.max_response_length=2"]
    cut = ["data.max_prompt_length=8", "data.truncation=right"]
    with pytest.raises(UsageError, match="tokens with its images"):
        spmd_rl.sft(*line, *cut, data=[{"messages": said("a", "b", "<image>", "c"), "images": [B]}])
    pair = {"prompt": asked({"type": "image", "image": A}), "chosen": said("it", "a"), "rejected": said("it", "b")}
    with pytest.raises(UsageError, match="repeat the prompt without it"):
        spmd_rl.dpo(*line, data=[pair])
    with pytest.raises(UsageError, match="give this model min_pixels"):
        spmd_rl.generate(
            *line, "data.mm_processor_kwargs={size: {longest_edge: 9}}", data=[{"prompt": "a", "image": A}]
        )
    spmd_rl.generate(*line, data=[{"prompt": "<image>it", "file_name": "a.png"}])
    assert "mark and no image" in capfd.readouterr().err


@pytest.mark.parametrize("first", ["pictures", "digits"])
def test_an_adapter_trains_on_with_images_whatever_it_was_trained_on(pictures, tmp_path, here, request, first):
    start = make_seeing_model(tmp_path / "start", "qwen3_5")
    steps = [*ROOM, "trainer.total_training_steps=1"]
    here("train", *small_run(start, request.getfixturevalue(first), tmp_path / "a"), *steps, "model.lora_rank=2")
    adapter = f"model.lora_adapter_path={tmp_path}/a/model/lora_adapter"
    here("train", *small_run(start, pictures, tmp_path / "b"), *steps, adapter)
    assert largest_difference(tmp_path / "a/model", tmp_path / "b/model") > 0


def test_stored_responses_are_scored_without_reading_their_images():
    row = {"prompt": asked({"type": "image", "image": "gone.png"}), "answer": "1", "responses": ["1"]}
    assert spmd_rl.evaluate("reward.num_workers=1", data=[row])["test_score/default"] == 1


def test_pixels_are_what_a_viewer_shows():
    def shown(image, kind="PNG", **options):
        return np.array(Image.read(encoded(image, kind, **options)).pixels()).astype(int)

    (exif := PIL.Image.Exif())[0x0112] = 6  # to be turned clockwise
    assert np.array_equal(shown(A, exif=exif), np.rot90(np.array(A), -1))
    assert shown(PIL.Image.new("RGBA", (2, 2), (0, 0, 0, 0)))[0, 0].tolist() == [255, 255, 255]
    assert shown(PIL.Image.new("LA", (2, 2), (0, 51)))[0, 0].tolist() == [204, 204, 204]
    assert shown(PIL.Image.new("I;16", (2, 2), 257 * 100))[0, 0].tolist() == [100, 100, 100]
    assert shown(PIL.Image.new("I", (2, 2), 100), "TIFF")[0, 0].tolist() == [100, 100, 100]
    assert shown(PIL.Image.new("F", (2, 2), 1), "TIFF")[0, 0].tolist() == [255, 255, 255]
    Image.read(own := PIL.Image.open(io.BytesIO(encoded(B, exif=exif))))
    assert own.size == B.size  # the caller's own is left as it was
    exif[0x010F] = "abc"  # as the resolution, which should be a fraction
    malformed = encoded(B, "JPEG", exif=exif).replace(b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02", 1)
    assert Image.read(malformed).size == B.size[::-1]
    assert abs(shown(PIL.Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG")[0, 0] - [0, 255, 255]).max() < 3


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (["nowhere.png"], r"image 1 \(nowhere.png\): there is no such file"),
        ([encoded(A)[:-200]], "image 1: it is broken"),
        ([b"text"], "it is no image"),
        ([], "the prompt has 1 <image> marks, and the column 'images' has 0"),
        (["http://127.0.0.1:9/a.png"], "never fetched"),
        ([encoded(PIL.Image.new("1", (9000, 9000)))], "9000 x 9000 pixels, and the limit is 64,000,000"),
        ([PIL.Image.new("1", (9000, 9000))], "9000 x 9000 pixels"),
    ],
    ids=range(7),
)
def test_a_bad_image_names_its_row(seeing, images, message):
    rows = [{"prompt": "<image>", "images": each} for each in ([A], images)]
    with pytest.raises(UsageError, match=f"row 1: .*{message}"):
        spmd_rl.generate(f"model.path={seeing}", data=rows)


@pytest.mark.sglang
def test_prompts_in_chunks_are_refused_where_an_image_attends_both_ways(pictures, tmp_path, here):
    line = [*small_run(make_seeing_model(tmp_path / "start", "gemma3"), pictures, tmp_path / "run"), *ROOM]
    with pytest.raises(UsageError, match="must read each image whole"):
        here("check", *line, "rollout.name=sglang", "rollout.engine_kwargs.chunked_prefill_size=32")


def test_a_text_model_refuses_images(model, pictures):
    with pytest.raises(UsageError, match=r"row 0.*cannot be shown images"):
        spmd_rl.generate(f"model.path={model}", data=pictures)


@pytest.mark.parametrize(
    "engine",
    [
        pytest.param([], id="hf"),
        pytest.param(SGLANG_ON_CPU, id="sglang", marks=pytest.mark.sglang),
        pytest.param(SGLANG_ON_GPU, id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_engine_and_trainer_agree_while_the_tower_trains(pictures, tmp_path, engine):
    is_gpu = engine is SGLANG_ON_GPU
    env = HYBRID_KERNELS if engine is SGLANG_ON_CPU else None
    shape = {"hidden_size": 256, "head_dim": 128, "initializer_range": 0.04} if is_gpu else {}
    start = make_seeing_model(tmp_path / "start", "qwen3_vl", {"hidden_size": 128} if is_gpu else {}, **shape)
    run("train", *small_run(start, pictures, tmp_path / "run"), *ROOM, *engine, ranks=1 if engine else 2, env=env)
    gaps = [row["rollout/logprob_gap"] for row in read_jsonl(tmp_path / "run/metrics.jsonl")]
    assert len(gaps) == 2 and max(gaps) < (0.05 if is_gpu else 1e-4)
    before, after = weights(start), weights(tmp_path / "run/model")
    assert before.keys() == after.keys()
    assert any(not torch.equal(before[name], after[name].float()) for name in before if "visual" in name)
    assert Plain(tmp_path / "run/model").prompt("it", A)["pixel_values"].shape[0] == 24
    assert any(row.get("images") for row in read_jsonl(tmp_path / "run/samples/1.jsonl"))


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize(
    "engine",
    [pytest.param([], id="cpu", marks=pytest.mark.chaos), pytest.param(SGLANG_ON_GPU, id="gpu", marks=pytest.mark.gpu)],
)
def test_a_model_learns_to_name_a_pictures_colour(tmp_path, engine, kind):
    """All prompts have the same ids, so without the image no more than a third of the answers can be right."""
    shape = GPU_HYBRID_SHAPE if kind == "qwen3_5" else {"hidden_size": 256, "head_dim": 128}
    tower = {"hidden_size": 128, "initializer_range": 0.02}
    start = make_seeing_model(tmp_path / "start", kind, tower, **shape, initializer_range=0.02)
    files = [
        tinted_rows(tmp_path / f"{name}.parquet", seeds) for name, seeds in (("a", range(60)), ("b", range(60, 90)))
    ]
    own = [f"data.val_files={files[1]}", "reward.custom_reward_function.name=is_the_answer", "data.train_batch_size=6"]
    own += ["data.max_response_length=1", "rollout.n=32", "actor.optim.lr=1e-4", "actor.entropy_coeff=0.1"]
    run("train", *small_run(start, files[0], tmp_path / "run"), *own, "trainer.total_training_steps=40", *engine)
    first, *steps = read_jsonl(tmp_path / "run/metrics.jsonl")
    scores = [value for row in (first, steps[-1]) for name, value in row.items() if name.startswith("val-core")]
    gap = max(row["rollout/logprob_gap"] for row in steps)
    print(f"held-out: {scores}; largest gap {gap:.3g}", [round(row["critic/score/mean"], 2) for row in steps[::4]])
    assert scores[0] < 0.4 and scores[-1] > 0.9 and gap < 0.05


def tinted_rows(path, seeds):
    """Noise in which one of red, green and blue is strong. Its number is the answer."""
    images = [PIL.Image.fromarray(np.array(picture(n)) // 2 + 127 * np.eye(3, dtype=np.uint8)[n % 3]) for n in seeds]
    rows = [
        {"prompt": "<image>it", "images": [encoded(a)], "answer": str(n % 3)}
        for n, a in zip(seeds, images, strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


@pytest.mark.parametrize("setting", ["actor.freeze_vision_tower=true", "model.lora_rank=2", "rollout.max_staleness=1"])
def test_a_run_resumes_and_its_checkpoint_exports(seeing, pictures, tmp_path, here, setting):
    line = [*small_run(seeing, pictures, tmp_path / "run"), *ROOM, setting, "actor.use_kl_loss=true"]
    here("train", *line, "trainer.total_training_steps=1")
    assert "goes on after step 1" in here("train", *line).err
    export(str(tmp_path / "run"), str(tmp_path / "export"), "auto", False, None)
    assert largest_difference(tmp_path / "export", tmp_path / "run/model") < 1e-6
    assert AutoImageProcessor.from_pretrained(tmp_path / "export", backend="pil").patch_size == 4
    before, after = weights(seeing), weights(tmp_path / "export")
    is_same = all(torch.equal(before[name], after[name]) for name in before if "visual" in name)
    assert is_same == ("freeze" in setting)
    if is_same:
        line += [f"trainer.resume_from_path={tmp_path}/run", f"trainer.default_local_dir={tmp_path}/whole"]
        with pytest.raises(UsageError, match="To train the tower"):
            here("train", *line, "actor.freeze_vision_tower=false", "trainer.total_training_steps=3")


def test_the_reference_pass_leaves_a_frozen_towers_adapters_frozen(seeing):
    model = add_adapters(AutoModelForImageTextToText.from_pretrained(seeing), ModelConfig(seeing, lora_rank=2))
    model.model.visual.requires_grad_(False)
    before = [each.requires_grad for each in model.parameters()]
    with adapters_off(model):
        pass
    assert [each.requires_grad for each in model.parameters()] == before and any(before)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl_moe", "gemma3", "idefics3"])
def test_a_checkpoint_exports_in_the_published_layout(pictures, tmp_path, here, kind, lora_rank):
    start = make_seeing_model(tmp_path / "start", kind)
    line = [*small_run(start, pictures, tmp_path / "run"), *ROOM, f"model.lora_rank={lora_rank}"]
    here("train", *line, "data.max_prompt_length=90", "trainer.total_training_steps=1")
    export(str(tmp_path / "run"), str(tmp_path / "export"), "auto", False, None)
    assert largest_difference(tmp_path / "export", tmp_path / "run/model") < 1e-6
    assert 0 < largest_difference(tmp_path / "export", start) < 0.1  # which also compares names and shapes


def test_sft_dpo_generate_and_eval_equal_plain_transformers(seeing, tmp_path):
    rows = [{"prompt": "<image>it", "images": [{"bytes": encoded(image)}], "answer": "7"} for image in (A, B)]
    pq.write_table(pa.Table.from_pylist(rows), data := tmp_path / "rows.parquet")
    plain = Plain(seeing)
    prompts = [plain.prompt(image, "it")["input_ids"][0].tolist() for image in (A, B)]

    def log_probs(row, response):
        return plain.log_probs(prompts[row] + response, [(A, B)[row]], len(prompts[row]))

    settings = [f"model.path={seeing}", "data.max_response_length=4"]
    trained = spmd_rl.sft(*settings, f"trainer.default_local_dir={tmp_path}/run", "data.train_batch_size=2", data=data)
    answer = plain.processor.tokenizer.convert_tokens_to_ids(["7", "</s>"])
    expected = -torch.cat([log_probs(row, answer) for row in (0, 1)]).mean().item()
    assert trained.metrics[0]["train/loss"] == pytest.approx(expected, abs=1e-4)
    pairs = [row | {"chosen": "7", "rejected": "8"} for row in rows]
    preferred = spmd_rl.dpo(
        *settings, f"trainer.default_local_dir={tmp_path}/dpo", "data.train_batch_size=2", data=pairs
    )
    assert preferred.metrics[0]["perf/computed_tokens"] >= sum(map(len, prompts))  # with the images' places
    table = spmd_rl.generate(*settings, "data.output_fields=[token_ids,log_probs]", data=data)
    for row, found in enumerate(table.to_pylist()):
        assert found["log_probs"][0] == pytest.approx(log_probs(row, found["token_ids"][0]).tolist(), abs=1e-4)
    assert spmd_rl.evaluate(*settings, "reward.num_workers=1", data=data)["rows/default"] == 2


TOOL = """
import itertools
import spmd_rl
from tests.support.vision import picture

as_in_trl = [{"type": "image", "image": picture(5)}, {"type": "text", "text": "here"}]
replies = itertools.cycle([["here", picture(5)], spmd_rl.ToolResponse("here", [picture(5)]), as_in_trl])

def look():
    "Takes a photo."
    return next(replies)
"""
PARSER = "def parse(text, tools=None): return [{'name': 'look', 'arguments': {}}]"


def test_a_tools_image_reaches_the_model(seeing, digits, tmp_path, here):
    (tmp_path / "tool.py").write_text(TOOL)
    (tmp_path / "parser.py").write_text(PARSER)
    own = ["enable=true", f"function_tool_path={tmp_path}/tool.py", f"format={tmp_path}/parser.py:parse"]
    own = [f"rollout.multi_turn.{each}" for each in (*own, "max_assistant_turns=2")]
    own += [
        f"rollout.stop_token_ids={list(range(5, 30))}",
        "data.max_response_length=80",
        "model.use_vision_tower=true",
    ]
    here("train", *small_run(seeing, digits, tmp_path / "run"), *ROOM, *own)
    for row in read_jsonl(tmp_path / "run/metrics.jsonl"):
        assert row["rollout/logprob_gap"] < 1e-4 and (row["tools/calls"], row["tools/errors"]) == (1, 0)
    [shown] = {image for sample in read_jsonl(tmp_path / "run/samples/1.jsonl") for [image] in [sample["images"]]}
    assert PIL.Image.open(io.BytesIO(base64.b64decode(shown.partition(",")[2]))).size == (24, 16)


def test_a_run_with_nothing_left_to_train_is_refused(seeing, pictures, tmp_path, here):
    own = ["model.lora_rank=2", "model.target_modules=[qkv]", "actor.freeze_vision_tower=true"]
    with pytest.raises(UsageError, match="leaves nothing to train"):
        here("train", *small_run(seeing, pictures, tmp_path / "run"), *ROOM, *own)


@pytest.mark.parametrize("lengths", [(1, 1), (4, 2)])
def test_calls_that_differ_only_in_their_images_are_branches_of_a_sample(seeing, digits, tmp_path, lengths):
    async def agent(episode):
        for seed, length in enumerate(lengths):
            await episode.chat(asked({"type": "image", "image": picture(seed)}), max_tokens=length)
        return episode.index

    line = [*small_run(seeing, digits, tmp_path), *ROOM, "model.use_vision_tower=true", "data.train_batch_size=1"]
    spmd_rl.train(*line, "trainer.total_training_steps=1", "reward.num_workers=1", episode=agent)
    for sample in read_jsonl(tmp_path / "samples/1.jsonl"):
        assert sum(node["sampled"] for node in sample["branches"]) == 2


@pytest.mark.parametrize("shows_more", [False, True])
def test_sft_takes_a_transcript_with_its_rows_images_and_refuses_one_with_others(seeing, tmp_path, shows_more):
    pandas = pytest.importorskip("pandas")

    async def episode(episode):
        await episode.generate(2)
        episode.add_messages(*asked({"type": "image", "image": B} if shows_more else {"type": "text", "text": "it"}))
        await episode.generate(2)
        episode.finish_reason = "stop"
        return 1

    rows = pandas.DataFrame([{"prompt": "<image>it", "image": A, "answer": "1"}])
    common = [f"model.path={seeing}", *ROOM, "data.max_response_length=80", "reward.num_workers=1"]
    spmd_rl.evaluate(*common, f"data.output_path={tmp_path}/out.parquet", data=rows, episode=episode)
    [[transcript, *_]] = pq.read_table(tmp_path / "out.parquet")["transcripts"].to_pylist()
    assert [message["content"].count("<image>") for message in transcript] == [1, 0, shows_more, 0]
    assert rows["image"][0] is A
    own = [f"data.train_files={tmp_path}/out.parquet", "data.min_score=1", f"trainer.default_local_dir={tmp_path}/run"]
    with pytest.raises(UsageError, match="did not store") if shows_more else nullcontext():
        [row] = spmd_rl.sft(*common, *own, "data.train_batch_size=1", "trainer.total_training_steps=1").metrics
        assert row["train/grad_norm"] > 0


def test_real_clients_send_images_and_no_address_is_fetched(seeing, digits, tmp_path):
    anthropic, openai = pytest.importorskip("anthropic"), pytest.importorskip("openai")
    counts = []

    async def agent(episode):
        def content(url):
            return asked({"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "it"})

        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
            reply = await client.chat.completions.create(model="m", messages=content(URL), max_tokens=2)
            with pytest.raises(openai.BadRequestError, match="never fetched"):
                await client.chat.completions.create(model="m", messages=content("http://127.0.0.1:9/a.png"))
        source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(encoded(B)).decode()}
        async with anthropic.AsyncAnthropic(base_url=episode.anthropic_base_url, api_key=episode.api_key) as client:
            await client.messages.create(model="m", messages=asked({"type": "image", "source": source}), max_tokens=2)
        counts.append(reply.usage.prompt_tokens)
        return len(counts) % 2

    line = [*small_run(seeing, digits, tmp_path), *ROOM, "model.use_vision_tower=true", "data.train_batch_size=1"]
    [row] = spmd_rl.train(*line, "trainer.total_training_steps=1", "reward.num_workers=1", episode=agent).metrics
    assert counts == [Plain(seeing).prompt(A, "it")["input_ids"].shape[1]] * 3
    assert row["rollout/logprob_gap"] < 1e-4 and row["actor/grad_norm"] > 0
