"""Tiny random models that see, each with its family's real processor, and plain transformers' results for them."""

import io
import json
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from tests.support.models import (
    _HYBRID,
    _HYBRID_EXPERTS,
    _SHAPE,
    _leave_fla,
    _with_slow_decay,
    make_tokenizer,
    save_as_published,
)

_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_QWEN_TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 4}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 16, "patch_size": 4}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GEMMA = {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
# model type: the text model's settings, and the tower's
SEEING = {
    "qwen2_5_vl": ({}, _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]}),
    "qwen3_vl": ({"head_dim": 16}, _QWEN3_TOWER),
    "qwen3_vl_moe": ({"head_dim": 16, **_EXPERTS, "moe_intermediate_size": 24}, _QWEN3_TOWER),
    "qwen3_5": (_HYBRID, _QWEN3_TOWER | {"deepstack_visual_indexes": []}),
    "qwen3_5_moe": (_HYBRID_EXPERTS, _QWEN3_TOWER | {"deepstack_visual_indexes": []}),
    "gemma3": (_GEMMA, _SIGLIP | {"vision_use_head": False}),
    "idefics3": ({"model_type": "llama", "pad_token_id": 0}, _SIGLIP),
}
IMAGE_ID = 49  # the first after the tokenizer's own


def _template(placeholder):
    parts = f"{{% for p in m.content %}}{{{{ '{placeholder}' if p.type == 'image' else p.text }}}}{{% endfor %}}"
    content = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
    turn = f"{{{{ '<a>' if m.role == 'assistant' else '<u>' }}}}{content}{{{{ '</s>' if m.role == 'assistant' }}}}"
    tools = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    return f"<s>{tools}{{% for m in messages %}}{turn}{{% endfor %}}{{{{ '<a>' if add_generation_prompt }}}}"


def _qwen(kind, text, tower):
    tokenizer = make_tokenizer(_template("<|vision_start|><|image_pad|><|vision_end|>"))
    tokenizer.add_tokens(_QWEN_TOKENS, special_tokens=True)
    names = "image_token_id", "vision_start_token_id", "vision_end_token_id", "video_token_id"
    settings = dict(zip(names, tokenizer.convert_tokens_to_ids(_QWEN_TOKENS), strict=True))
    pairs = text.get("head_dim", text["hidden_size"] // text["num_attention_heads"]) // 2
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [pairs // 2, pairs // 4, pairs // 4]}
    rope |= {} if kind == "qwen2_5_vl" else {"mrope_interleaved": True, "partial_rotary_factor": 1.0}
    text |= {"rope_parameters": rope} | ({"partial_rotary_factor": 1.0} if "qwen3_5" in kind else {})
    tower["out_hidden_size"] = text["hidden_size"]
    images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": tower["patch_size"]}
    area = tower["patch_size"] ** 2
    return tokenizer, settings, images | {"size": {"shortest_edge": 4 * area, "longest_edge": 64 * area}}, {}


def _gemma(kind, text, tower):
    tokenizer = make_tokenizer(_template("<start_of_image>"))
    names = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer.add_tokens(list(names.values()), special_tokens=True)
    tokenizer.init_kwargs["extra_special_tokens"] = names
    settings = {f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in names.items()}
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}}
    return tokenizer, settings | {"mm_tokens_per_image": 4}, images, {"image_seq_length": 4}


def _idefics(kind, text, tower):
    tokenizer = make_tokenizer(_template("<image>"))
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *tiles]
    tokenizer.add_tokens(marks, special_tokens=True)
    images = {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 32}}
    images["max_image_size"] = {"longest_edge": 16}
    return tokenizer, {"image_token_id": IMAGE_ID, "scale_factor": 2}, images, {"image_seq_len": 4}


def make_seeing_model(folder, kind, tower_changes=None, seed=0, **changes):
    text = _SHAPE | SEEING[kind][0] | changes
    tower = SEEING[kind][1] | {"initializer_range": 0.15} | (tower_changes or {})
    tokenizer, settings, images, processor = {"gemma3": _gemma, "idefics3": _idefics}.get(kind, _qwen)(
        kind, text, tower
    )
    torch.manual_seed(seed)
    settings["tie_word_embeddings"] = kind == "gemma3"  # as published; SGLang's Gemma has no other head
    config = AutoConfig.for_model(kind, text_config=text, vision_config=tower, **settings)
    model = _with_slow_decay(AutoModelForImageTextToText.from_config(config))
    for name, parameter in model.named_parameters():
        if name.endswith("mm_input_projection_weight"):  # it starts at 0, and so would hide the image
            parameter.data.normal_(0, 0.3)
    save_as_published(model, folder)
    tokenizer.save_pretrained(folder)
    if names := tokenizer.init_kwargs.get("extra_special_tokens") if kind == "gemma3" else None:
        file = Path(folder, "tokenizer_config.json")
        file.write_text(json.dumps(json.loads(file.read_text()) | names | {"extra_special_tokens": names}))
    name = {"processor_class": transformers.PROCESSOR_MAPPING[type(config)].__name__}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(images | name))
    Path(folder, "processor_config.json").write_text(json.dumps(processor | name))
    return str(folder)


def picture(seed, size=(24, 16)):
    return PIL.Image.fromarray(np.random.RandomState(seed).randint(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


class Plain:
    """transformers' own processor and forward, on one conversation at a time."""

    def __init__(self, folder):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
        for module in self.model.modules():
            if hasattr(module, "chunk_gated_delta_rule"):
                _leave_fla(module)

        class WithoutVideo(transformers.PROCESSOR_MAPPING[type(self.model.config)]):  # which would need torchvision
            get_attributes = classmethod(lambda _: ["image_processor", "tokenizer"])

        self.processor = WithoutVideo.from_pretrained(folder)
        self.processor.image_processor = AutoImageProcessor.from_pretrained(folder, backend="pil")

    def prompt(self, *parts):
        """The model's inputs for a user's message of texts and PIL images."""
        content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
        messages = [{"role": "user", "content": content}]
        text = self.processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        images = [part for part in parts if not isinstance(part, str)]
        inputs = {"text": [text], "images": [images] if images else None}
        return dict(self.processor(**inputs, add_special_tokens=False, return_tensors="pt"))

    def log_probs(self, ids, images, start, temperature=1.0, is_image=None):
        """Of the tokens from `start` on. `is_image` tells an image's places from the same id as text."""
        ids = torch.tensor([list(map(int, ids))])
        places = ids == IMAGE_ID if is_image is None else torch.tensor([is_image])
        inputs = {name: value for name, value in self.prompt("?", *images).items() if "pixel" in name or "grid" in name}
        kind = self.model.config.model_type
        if kind != "idefics3":
            inputs["token_type_ids" if kind == "gemma3" else "mm_token_type_ids"] = places.long()
        with self.model.get_input_embeddings().register_forward_pre_hook(lambda *_: (ids,)):
            logits = self.model(ids.masked_fill((ids == IMAGE_ID) & ~places, 0), **inputs, use_cache=False).logits
        everything = (logits[0, start - 1 : -1] / temperature).log_softmax(-1)
        return everything[range(len(everything)), ids[0, start:]]
