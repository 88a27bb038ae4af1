"""`sft` and tool calls under the real chat templates that the trl package ships."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from spmd_rl.config.schema import DataConfig, ModelConfig
from spmd_rl.data.conversations import ConversationReader, ConversationTokeniser
from spmd_rl.data.limits import RowError
from spmd_rl.data.rows import TaskReader, Tokeniser
from spmd_rl.errors import UsageError
from spmd_rl.models.chat import ChatFormat
from spmd_rl.models.source import ModelSource
from spmd_rl.models.turns import write_turn, written_call
from spmd_rl.rollout.agent.codec import Codec
from spmd_rl.rollout.agent.parsers import PROBE_ARGUMENTS, Parser, choose_format
from tests.support.chat_models import make_chat_model

if not (TRL := find_spec("trl")):
    pytest.skip("the environments of the other suites lack trl", allow_module_level=True)
FOLDER = Path(TRL.origin).with_name("chat_templates")
# The others are TRL's edits of these, for its own masks.
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
STOPS = [
    *("<|im_end|>", "<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<turn|>", "<|tool_response>", "<end_of_turn>"),  # noqa: RUF001
    *("<|return|>", "<|call|>", "<end_of_utterance>", "<|content_model_end_sampling|>", "</assistant>", "<|eot_id|>"),
    *("<|eot|>", "<|user|>", "<|observation|>", "</s>"),
]
TOOL = {
    "name": "add",
    "description": "Adds.",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer", "description": "A."}}},
}


def user(text, **more):
    return {"role": "user", "content": text, **more}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.fixture(scope="module")
def chat_of(tmp_path_factory):
    folder = make_chat_model(tmp_path_factory.mktemp("chat"), "qwen3")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    tokenizer.add_tokens([*STOPS, "<|end|>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    source = ModelSource(ModelConfig(path=folder))
    tokenizer = source.tokenizer

    def chat_of(name):
        tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text()
        stops = [*STOPS, "<|end|>"] if name.startswith("phi") else STOPS
        source.eos_token_ids = frozenset(tokenizer.convert_tokens_to_ids(stops))
        return ChatFormat(source, {})

    return chat_of


def written(chat, row):
    """The row's whole text, and each run of text that is trained on."""
    task = ConversationReader(DataConfig(), needs_prompt=True, needs_truth=False).read(0, row)
    ids, mask = ConversationTokeniser(chat, DataConfig(), 100_000).tokens_and_mask(task)
    runs = re.finditer("1+", "".join(map(str, mask)))
    return chat.source.decode(ids), [chat.source.decode(ids[run.start() : run.end()]) for run in runs]


def own_render(chat, messages, **options):
    if re.search(r"\['content'\]\[0\]|selectattr\('type', 'equalto', 'image", chat.source.tokenizer.chat_template):
        messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    return chat.source.tokenizer.apply_chat_template(messages, tokenize=False, **options)


def ends_turn(text):
    return text.endswith((*STOPS, "<|end|>"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template_trains_answers_and_reasoning(chat_of, name):
    chat = chat_of(name)
    plain = [user("Query?"), assistant("Reply.")]
    text, [trained] = written(chat, {"messages": plain})
    expected = own_render(chat, plain)
    assert expected.startswith(text) or text.removesuffix("<|user|>").removesuffix("</s>") == expected
    assert "Query?" in text.removesuffix(trained)
    assert "Reply." in trained
    assert ends_turn(trained)
    for message in (
        assistant("<think>\nMusing.\n</think>\n\nReply."),
        assistant("Reply.", reasoning_content="Musing."),
    ):
        text, [trained] = written(chat, {"messages": [user("Query?"), message]})
        assert re.fullmatch(r"[^?]*Musing\.[^?]+Reply\.[^?]+", trained)
        assert text.partition("Query?")[2].count("</think>") == text.partition("Query?")[2].count("<think>") <= 1
        expected = own_render(chat, [user("Query?"), message])
        if "Musing." in expected and expected.partition("Query?")[2].count("</think>") < 2:
            assert expected.startswith(text.removesuffix("<|user|>").removesuffix("</s>"))
    text, [first, second] = written(chat, {"messages": [*plain, user("Again?"), assistant("Twice.")]})
    assert re.search(r"Query\?.*Reply\..*Again\?.*Twice\.", text, re.DOTALL)
    assert second == first.replace("Reply.", "Twice.")


@pytest.mark.parametrize(
    ("name", "thought", "ending"),
    [
        ("deepseek_r1_distill", "<think>\nA\n</think>\n\n", ("<think>\n", "A\n</think>\n\nB" + STOPS[2])),
        ("deepseekv3_v5", "<think>A</think>", ("Assistant｜>", "<think>A</think>B" + STOPS[2])),  # noqa: RUF001
        ("glm4_7", "", ("<|assistant|>", "</think>B<|user|>")),
        ("gemma4", "<|channel>thought\nA\n<channel|>", ("model\n", "<|channel>thought\nA\n<channel|>B<turn|>")),
        ("qwen2_5", "End with <|im_end|> or ", ("assistant\n", "End with <|im_end|> or B<|im_end|>")),
    ],
)
def test_where_the_loss_begins(chat_of, name, thought, ending):
    text, [trained] = written(chat_of(name), {"messages": [user("Query?"), assistant(thought + "B")]})
    assert trained == ending[1]
    assert text.endswith("".join(ending))


@pytest.mark.parametrize("flag", [{"loss": False}, {"weight": 0}, {"weight": 0.0}, {"train": "false"}])
def test_a_turn_can_be_left_out_of_the_loss(chat_of, flag):
    chat = chat_of("qwen2_5")
    messages = [user("1?"), assistant("Wrong.", **flag), user("2?"), assistant("Right.", weight=1)]
    text, trained = written(chat, {"messages": messages})
    assert text + "\n" == own_render(chat, messages)
    assert trained == ["Right.<|im_end|>"]
    with pytest.raises(RowError, match="not to be trained on"):
        written(chat, {"messages": messages[:2]})
    with pytest.raises(RowError, match=r"weight of a message must be .* not 0\.5"):
        written(chat, {"messages": [user("1?"), assistant("Half.", weight=0.5)]})


@pytest.mark.parametrize("column", [{"enable_thinking": "False"}, {"chat_template_kwargs": {"enable_thinking": False}}])
def test_columns_reach_the_template(chat_of, column):
    chat = chat_of("qwen3")
    messages = [user("1?"), assistant("One.")]
    text, trained = written(chat, {"messages": messages, "system": "Be brief.", **column})
    assert text + "\n" == own_render(chat, [{"role": "system", "content": "Be brief."}, *messages])
    assert trained == ["One.<|im_end|>"]
    assert written(chat, {"messages": messages})[1] == ["<think>\n\n</think>\n\nOne.<|im_end|>"]


def test_only_the_completion_is_trained_on(chat_of):
    for completion in ("Two.", [assistant("Two.")]):
        row = {"prompt": [user("1?"), assistant("One."), user("2?")], "completion": completion}
        assert written(chat_of("qwen2_5"), row)[1] == ["Two.<|im_end|>"]


def test_a_prompt_beside_its_whole_conversation(chat_of):
    row = {"prompt": "1?", "messages": [user("1?"), assistant("One.")]}
    assert written(chat_of("qwen2_5"), row)[1] == ["One.<|im_end|>"]


@pytest.mark.parametrize(
    "reply",
    [{"completion": "So 1."}, {"completion": [assistant("So 1.")]}, {"messages": [user("1?"), assistant("So 1.")]}],
)
def test_a_written_out_reply_that_the_bare_answer_hides_is_noted(chat_of, reply):
    def read(row, **keys):
        task = ConversationReader(DataConfig(**keys), needs_prompt=True, needs_truth=False).read(0, row)
        return task.messages[-1]["content"], ConversationTokeniser(chat_of("qwen2_5"), DataConfig(), 99).doubts(task)

    row = {"problem": "1?", "answer": "1", **reply}
    trained, [note] = read(row)
    key, column = re.search(r"data\.(\w+)=(\w+)", note).groups()
    assert trained == "1" and read(row, **{key: column}) == ("So 1.", [])
    assert read({"problem": "1?", "answer": "1", "messages": 2}) == ("1", [])


def test_a_greeting_and_a_prompts_last_turn_are_only_context(chat_of):
    rest = [user("1?"), assistant("One.")]
    for row in ({"messages": [assistant("Hi."), *rest]}, {"prompt": [user("a"), assistant("Hi.")], "completion": rest}):
        text, trained = written(chat_of("qwen2_5"), row)
        assert "Hi." in text and trained == ["One.<|im_end|>"]


def test_a_text_and_its_completion_can_go_without_the_template(chat_of):
    chat, config = chat_of("qwen2_5"), DataConfig(apply_chat_template=False)
    task = ConversationReader(config, needs_prompt=True, needs_truth=False).read(
        0, {"prompt": "1+1", "completion": "=2"}
    )
    ids, mask = ConversationTokeniser(chat, config, 99).tokens_and_mask(task)
    tokenizer = chat.source.tokenizer
    assert ids == tokenizer("1+1=2" + tokenizer.eos_token)["input_ids"]
    assert tokenizer.decode(ids[mask.index(1) :]) == "=2" + tokenizer.eos_token


def test_a_prompt_template_that_was_applied_is_not_called_missing():
    reader = ConversationReader(DataConfig(prompt_template="Say: {prompt}"), needs_prompt=True, needs_truth=False)
    assert not reader.lacks_template(reader.read(0, {"prompt": "1?", "answer": "One."}))


def test_what_a_prompt_leaves_out_is_noted(chat_of):
    row = {"prompt": [{"role": "developer", "content": "Be brief."}, user("1?"), assistant("1")], "system": "Hm."}
    task = TaskReader(DataConfig(), needs_prompt=True, needs_truth=False).read(0, row)
    assert Tokeniser(chat_of("qwen2_5"), DataConfig(), 99).doubts(task) == [
        "with a developer message that the chat template leaves out",
        "whose prompt ends with an assistant's message, which the model will see",
        "with a column 'system' that only sft reads",
    ]


def test_a_template_that_takes_arguments_as_text(chat_of):
    calling = assistant("", tool_calls=[{"name": "add", "arguments": {"a": 7}}])
    messages = [user("Sum?"), calling, {"role": "tool", "content": "4242"}, assistant("Done.")]
    text, trained = written(chat_of("deepseekv3_v2"), {"messages": messages})
    calling["tool_calls"] = [{"type": "function", "function": {"name": "add", "arguments": '{"a": 7}'}}]
    assert text == own_render(chat_of("deepseekv3_v2"), messages)
    assert '{"a": 7}' in trained[0]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "glm4moe", "gemma4", "gptoss", "mistral_large_4"])
def test_sharegpt_with_calls(chat_of, name):
    chat = chat_of(name)
    call = {"name": "add", "arguments": {"a": 7}}
    turns = {
        "human": [{"type": "text", "value": "Sum?"}],
        "function_call": json.dumps(call),
        "observation": "4242",
        "gpt": "Done.",
    }
    row = {
        "conversations": [{"from": role, "value": value} for role, value in turns.items()],
        "tools": json.dumps([TOOL]),
    }
    text, trained = written(chat, row)
    calling = assistant("", tool_calls=[{"type": "function", "function": call}])
    messages = [user("Sum?"), calling, {"role": "tool", "content": "4242"}, assistant("Done.")]
    expected = own_render(chat, messages, tools=[{"type": "function", "function": TOOL}])
    assert text.removesuffix("<|user|>") == expected.rstrip("\n")
    assert [("add" in each, "4242" in each, "Done." in each) for each in trained] == [
        (True, False, False),
        (False, False, True),
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *[("qwen3", "hermes"), ("llama3_2", "llama3_json"), ("glm4moe", "glm"), ("glm4_7", "glm"), ("laguna", "glm")],
        *[("nemotron_3_nano", "qwen3_coder"), ("mistral_large_4", "mistral")],
        *[("gemma4", None), ("deepseekv3", None), ("lfm2_2_5", None)],
    ],
)
def test_the_format_of_calls_follows_from_the_template(chat_of, name, expected):
    call = written_call(chat_of(name), "add", PROBE_ARGUMENTS)
    if expected:
        assert choose_format("hermes", call) == expected
        assert Parser(expected, [])(call) == [("add", PROBE_ARGUMENTS, "")]
    else:
        with pytest.raises(UsageError, match="no built-in format reads"):
            choose_format("hermes", call)


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "3", 3),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "3", "3"),
        ({"type": ["string", "null"]}, "null", None),
        ({"oneOf": [{"type": "string"}, {"type": "number"}]}, "3", 3),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
        ({}, "3", "3"),
    ],
)
def test_an_arguments_type_follows_from_its_schema(schema, text, expected):
    parameters = {"properties": {"a": schema}, "$defs": {"Point": {"type": "object"}}}
    schemas = [{"function": {"name": "f", "parameters": parameters}}]
    calls = {
        "qwen3_coder": f"<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>",
        "glm": f"<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>{text}</arg_value>\n</tool_call>",
    }
    for kind, call in calls.items():
        assert Parser(kind, schemas)(call) == [("f", {"a": expected}, "")]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_call_goes_on_as_the_template_would_or_is_written_anew(chat_of, name):
    chat = chat_of(name)
    codec = Codec(chat, "hermes")
    history = [user("Query?"), assistant("Reply.")]
    prompt = codec.prompt(history[:1], [], 10**5, codec.new_encoder())
    assert prompt == chat.source.tokenizer.encode(chat.render(history[:1]), add_special_tokens=False)
    turn = write_turn(chat, history, [user("Again?")]).token_ids
    for later in ([user("Again?")], [{"role": "system", "content": "Remind."}, user("Again?")]):
        between = codec.continuation(turn[-1], history[1], later, [], 10**5)
        assert between or len(later) == 2
        try:
            text = chat.source.decode(
                turn + between if between else codec.prompt(history + later, [], 10**5, chat.encode_after)
            )
        except ValueError as refusal:
            assert len(later) == 2 and "cannot write this call" in str(refusal)
            continue
        assert all(message["content"] in text for message in later)
        expected = own_render(chat, history + later, add_generation_prompt=True).partition("Reply.")[2]
        # OLMo and gpt-oss end their last turn with another token than earlier ones, and a sampled token stays.
        found = text.partition("Reply.")[2].replace("<|return|>", "<|end|>")
        assert (found.replace("</s>", "<|im_end|>") if name.startswith("olmo") else found) == expected


def test_a_turn_that_named_the_next_speaker_is_continued_only_by_that_one(chat_of):
    chat = chat_of("glm4moe")
    observation = chat.source.tokenizer.convert_tokens_to_ids("<|observation|>")
    assert chat.can_follow(observation, [{"role": "tool", "content": "3"}])
    assert not chat.can_follow(observation, [user("Again?")])
