"""Tiny models with the real chat templates that the trl package ships, over a byte-level tokenizer."""

from importlib import metadata

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.support.models import make_model

_QWEN = (None, ["<|im_end|>", "<|im_start|>"], ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"])
_LLAMA = ["<|eot_id|>", "<|eom_id|>", "<|start_header_id|>", "<|end_header_id|>", "<|python_tag|>"]
# The BOS; special tokens, of which the first ends a turn; other added tokens.
FAMILIES = {
    "qwen2_5": _QWEN,
    "qwen3": (*_QWEN[:2], [*_QWEN[2], "<think>", "</think>"]),
    "llama3_1": ("<|begin_of_text|>", _LLAMA, []),
    "gemma": ("<bos>", ["<end_of_turn>", "<start_of_turn>"], []),
}


def make_chat_model(folder, family):
    bos, special, added = FAMILIES[family]
    merges = [("t", "h"), ("th", "e"), ("Ċ", "Ċ"), (".", "Ċ")]
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, merges))
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        decoders.ByteLevel(),
    )
    core.add_special_tokens([*special, *filter(None, [bos])])
    core.add_tokens(added)
    if bos:
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token=bos, eos_token=special[0])
    tokenizer.chat_template = metadata.distribution("trl").locate_file(f"trl/chat_templates/{family}.jinja").read_text()
    stops = [core.token_to_id(token) for token in special[: 2 if family == "llama3_1" else 1]]
    make_model(folder, vocab_size=288, eos_token_id=stops, bos_token_id=None, max_position_embeddings=4096)
    tokenizer.save_pretrained(folder)
    return str(folder)
