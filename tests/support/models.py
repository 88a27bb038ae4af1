"""Tiny models with random weights, saved as Hugging Face folders."""

import json
import re
import string
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

SYMBOLS = ["<unk>", "<s>", "</s>", "<u>", "<a>", *string.digits, *string.ascii_lowercase, *" +=?#.,\n"]
VOCAB_SIZE = 64  # padded: the tokenizer lacks the last ids
BOS, EOS = 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<u>{{ m.content }}{% endfor %}{% if add_generation_prompt %}<a>{% endif %}"
)
TURNS_TEMPLATE = (
    "<s>{% for m in messages %}{{ '<a>' if m.role == 'assistant' else '<u>' }}{{ m.content }}</s>{% endfor %}"
    "{{ '<a>' if add_generation_prompt }}"
)
_SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID_EXPERTS = _HYBRID | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
_ROUTED = _EXPERTS | {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_ROUTED["first_k_dense_replace"] = 1
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
_LATENT["num_key_value_heads"] = 4
_GEMMA4 = {"head_dim": 16, "global_head_dim": 512, "vocab_size_per_layer_input": VOCAB_SIZE, **_WINDOWED}
_GEMMA4 |= {"hidden_size_per_layer_input": 8, "pad_token_id": 0, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
_GEMMA4["layer_types"] = _WINDOWED["layer_types"] * 2
# Small enough for Triton's interpreter, and a shape that our kernels take.
INTERPRETED_SHAPE = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
INTERPRETED_SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1}
# Large enough for GPU kernels.
GPU_SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
GPU_HYBRID_SHAPE = GPU_SHAPE | {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
ARCHITECTURES = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-window": ("qwen2", {"use_sliding_window": True, **_WINDOWED}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "gemma2": (
        "gemma2",
        {
            "head_dim": 16,
            "query_pre_attn_scalar": 4,
            "attn_logit_softcapping": 1.5,
            "final_logit_softcapping": 2.0,
            **_WINDOWED,
        },
    ),
    "granite": ("granite", {"logits_scaling": 3.0, "attention_multiplier": 0.2, "embedding_multiplier": 2.0}),
    "hyperclovax": ("hyperclovax", {"logits_scaling": 0.4}),
    "gpt2": ("gpt2", {}),
    "gpt2-untied": ("gpt2", {"tie_word_embeddings": False}),
    "qwen3.5": ("qwen3_5_text", _HYBRID),
    "qwen3-moe": (
        "qwen3_moe",
        {"head_dim": 16, "num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "gpt-oss": ("gpt_oss", {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 2, **_WINDOWED}),
}

# Those that only some tests go through.
FAMILIES = ARCHITECTURES | {
    "qwen3.5-moe": ("qwen3_5_moe_text", _HYBRID_EXPERTS),
    "qwen3-next": ("qwen3_next", _HYBRID_EXPERTS),
    "llama4": ("llama4_text", {"head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 48}),
    "mistral": ("mistral", {"sliding_window": 6}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "gemma3": ("gemma3_text", {"head_dim": 16, **_WINDOWED}),
    "gemma4": ("gemma4_text", _GEMMA4),
    "olmo3": ("olmo3", _WINDOWED),
    "phi3": ("phi3", {}),
    "glm4": ("glm4", {"head_dim": 16}),
    "glm4-moe": ("glm4_moe", {"head_dim": 16, **_ROUTED}),
    "glm4-moe-lite": ("glm4_moe_lite", _ROUTED | _LATENT | {"v_head_dim": 16}),
    "deepseek-v2": ("deepseek_v2", _ROUTED | _LATENT | {"q_lora_rank": None}),
    "deepseek-v3": ("deepseek_v3", _ROUTED | _LATENT),
    "lfm2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    "recurrent-gemma": ("recurrent_gemma", {"block_types": ["recurrent", "attention"], "lru_width": 32}),
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_SMALL_IMAGES = {"image_size": 28, "patch_size": 14}
_LLAMA_TOWER = {"vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16}
# The model type and vision tower of a family's whole model.
TOWERS = {
    "qwen3.5": ("qwen3_5", _QWEN_TOWER),
    "qwen3.5-moe": ("qwen3_5_moe", _QWEN_TOWER),
    "llama4": ("llama4", _TOWER | _SMALL_IMAGES | _LLAMA_TOWER),
    "gemma3": ("gemma3", _TOWER | _SMALL_IMAGES),
    "gemma4": ("gemma4", _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}),
}


def make_tokenizer(template=TEMPLATE):
    """One token per character. It adds a BOS of its own, as Llama's does."""
    core = Tokenizer(models.WordLevel({symbol: n for n, symbol in enumerate(SYMBOLS)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    core.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<u>", "<a>"]})
    tokenizer.chat_template = template
    return tokenizer


def _with_slow_decay(model):
    """As transformers draws a hybrid's weights, it forgets its recurrent state within a token or two."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-5, -1)
    return model


def make_model(folder, architecture="llama", seed=0, dtype=torch.float32, template=TEMPLATE, **changes):
    model_type, own = FAMILIES[architecture]
    settings = _SHAPE | own | changes
    if model_type == "gpt2":
        del settings["intermediate_size"], settings["num_key_value_heads"]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    _with_slow_decay(model).to(dtype).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return str(folder)


def save_as_published(model, folder):
    """transformers reads two families' checkpoints, and saves a new model of them in another layout."""
    model.save_pretrained(folder)
    tensors = load_file(file := Path(folder, "model.safetensors"))
    if model.config.model_type == "gemma3":
        tensors = {re.sub(r"tower\.(?!vision_)", "tower.vision_model.", name): each for name, each in tensors.items()}
    if model.config.model_type == "qwen3_vl_moe":
        tensors |= {name: each.mT.contiguous() for name, each in model.state_dict().items() if ".experts." in name}
    save_file(tensors, file, {"format": "pt"})


def make_model_with_tower(folder, architecture, **changes):
    """A model for images and text, with the files of a processor."""
    model_type, tower = TOWERS[architecture]
    text = _SHAPE | FAMILIES[architecture][1] | changes
    torch.manual_seed(0)
    tower = tower | {"out_hidden_size": text["hidden_size"]} if "out_hidden_size" in tower else tower
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=tower)
    save_as_published(_with_slow_decay(AutoModelForImageTextToText.from_config(config)), folder)
    make_tokenizer().save_pretrained(folder)
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        Path(folder, name).write_text(json.dumps({"patch_size": 16}))
    return str(folder)


def make_classifier(folder, model_type="llama", template=TEMPLATE, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_SHAPE | {"num_labels": 1} | changes)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return str(folder)


def plain_model(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for module in model.modules():
        if hasattr(module, "chunk_gated_delta_rule"):
            _leave_fla(module)
    return model.eval()


def _leave_fla(layer):
    """Beside a GPU and fla, transformers 5.12 gives a gated delta layer fla's kernels, which fail on the CPU."""
    from transformers.models.qwen3_next import modeling_qwen3_next

    layer.chunk_gated_delta_rule = modeling_qwen3_next.torch_chunk_gated_delta_rule
    layer.recurrent_gated_delta_rule = modeling_qwen3_next.torch_recurrent_gated_delta_rule
    norm = modeling_qwen3_next.Qwen3NextRMSNormGated(layer.head_v_dim, eps=layer.layer_norm_epsilon)
    norm.weight = layer.norm.weight
    layer.norm = norm


def plain_log_probs(model, prompt, response, temperature=1.0):
    """All log-probs at each response position, from transformers on one unpacked sequence."""
    logits = model(torch.tensor([[*prompt, *response]], device=model.device)).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1)


def plain_greedy(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(ids, max_new_tokens=count, do_sample=False, eos_token_id=VOCAB_SIZE, pad_token_id=0)
    return output[0, len(prompt) :].tolist()
