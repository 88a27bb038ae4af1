"""Workloads on models of Qwen's shapes, with random weights and forced response lengths."""

import json
import math
import random
import string
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

SAMPLES = 8
LETTERS = string.ascii_letters  # the first ids
VOCAB_SIZE = 151_936
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
_ROWS = {"0.5b": (24, 896, 4864, 14, 2), "1.5b": (28, 1536, 8960, 12, 2), "7b": (28, 3584, 18944, 28, 4)}
_ROWS["tiny"] = (2, 64, 128, 2, 1)  # for a CPU
SHAPES: dict[str, dict[str, Any]] = {
    name: {"vocab_size": VOCAB_SIZE, "tie_word_embeddings": name != "7b", **dict(zip(_SIZES, sizes, strict=True))}
    for name, sizes in _ROWS.items()
}
SHAPES["tiny"]["vocab_size"] = 256
SHAPES["hybrid"] = dict(zip(_SIZES, (24, 2048, 6144, 8, 2), strict=True))  # Qwen3.5-2B
SHAPES["hybrid"] |= {"model_type": "qwen3_5_text", "vocab_size": 248_320, "tie_word_embeddings": True, "head_dim": 256}
SHAPES["hybrid"] |= {"linear_num_key_heads": 16, "linear_num_value_heads": 16}
SHAPES["moe"] = dict(zip(_SIZES, (4, 2048, 6144, 32, 4), strict=True))  # 4 of Qwen3-30B-A3B's 48 layers
SHAPES["moe"] |= {"model_type": "qwen3_moe", "vocab_size": VOCAB_SIZE, "head_dim": 128}
SHAPES["moe"] |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
SHAPES["moe-offload"] = SHAPES["moe"] | {"num_hidden_layers": 6}


@dataclass(frozen=True)
class Workload:
    prompts: int
    prompt_length: int
    median: int
    sigma: float
    cap: int
    warms_up: bool = True  # with a first step whose responses are an eighth as long

    def response_length(self, draw: int, index: int) -> int:
        """Seeded log-normal."""
        length = random.Random(draw * SAMPLES + index).lognormvariate(math.log(self.median), self.sigma)
        return max(8, min(self.cap, round(length)) // (8 if self.warms_up and draw < self.prompts else 1))

    def lengths(self, step: int) -> list[int]:
        """Of a step's responses. Steps count from 0."""
        draws = range(step * self.prompts, (step + 1) * self.prompts)
        return [self.response_length(draw, index) for draw in draws for index in range(SAMPLES)]

    def trial_micro_batches(self, size: int) -> list[tuple[int, float]]:
        """For a trainer that sorts a step by length and pads: four widths, and how many micro-batches each stands for.

        The last is the widest possible, so that a size which passes the trial never runs out of memory.
        """
        widths = sorted(self.lengths(1))[size - 1 : -1 : size]  # step 0 is the short warm-up
        return [*((widths[len(widths) * sixth // 6], len(widths) / 3) for sixth in (1, 3, 5)), (self.cap, 1)]

    def prompt_ids(self) -> list[list[int]]:
        rng = random.Random(0)
        return [[rng.randrange(len(LETTERS)) for _ in range(self.prompt_length)] for _ in range(self.prompts)]

    def write_prompts(self, path: Path) -> None:
        rows = ({"prompt": "".join(LETTERS[token] for token in ids)} for ids in self.prompt_ids())
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def settings(self) -> list[str]:
        lengths = [f"data.max_prompt_length={self.prompt_length}", f"data.max_response_length={self.cap}"]
        return [*lengths, f"rollout.n={SAMPLES}", "rollout.ignore_eos=true", "rollout.name=sglang"]

    async def episode(self, episode: Any) -> None:
        await episode.generate(self.response_length(episode.draw, episode.index))


WORKLOADS = {
    "short": Workload(prompts=128, prompt_length=128, median=256, sigma=0.5, cap=1024),
    "context": Workload(prompts=32, prompt_length=2048, median=128, sigma=0.5, cap=512),
    "tail": Workload(prompts=32, prompt_length=128, median=512, sigma=0.9, cap=4096),
    "reason": Workload(prompts=16, prompt_length=256, median=2048, sigma=0.7, cap=8192),
}


@dataclass(frozen=True)
class Case:
    workload: Workload
    settings: tuple[str, ...] = ()
    shape: str = "1.5b"
    unsteady_steps: int = 0  # at the end, not measured
    is_inspected: bool = False  # those steps lie between two checkpoints, and the first of them is profiled


_SMALL = replace(WORKLOADS["short"], prompts=16)
_BUDGET = "actor.ppo_max_token_len_per_gpu"
_OFFLOAD = "actor.fsdp_config.optimizer_offload=true"
_RECOMPUTE = "model.enable_gradient_checkpointing=true"
_LORA = "model.lora_rank=32", "actor.use_kl_loss=true", "actor.optim.lr=1e-5"
_LONG = Case(Workload(1, 32768 - 256, 256, 0, 256), (_RECOMPUTE,))
CASES = {name: Case(workload) for name, workload in WORKLOADS.items()} | {
    "partial": Case(WORKLOADS["tail"], ("rollout.max_staleness=3",), unsteady_steps=1),
    "short": Case(WORKLOADS["short"], unsteady_steps=2, is_inspected=True),
    "few": Case(Workload(prompts=1, prompt_length=128, median=1000, sigma=0, cap=1000)),  # seconds are ms a token
    "long": _LONG,
    "0.5b-long": replace(_LONG, shape="0.5b"),
    "0.5b": Case(_SMALL, (f"{_BUDGET}=8192",), shape="0.5b"),
    "7b": Case(_SMALL, (_OFFLOAD,), shape="7b"),
    "7b-80gb": Case(_SMALL, (_OFFLOAD, _RECOMPUTE, f"{_BUDGET}=8192"), shape="7b"),
    "7b-lora": Case(_SMALL, _LORA, shape="7b"),
    "7b-reason": Case(WORKLOADS["reason"], _LORA, shape="7b"),
    "hybrid": Case(replace(WORKLOADS["short"], prompts=32), shape="hybrid"),
    "moe": Case(WORKLOADS["short"], (f"{_BUDGET}=16384",), shape="moe"),
    "moe-offload": Case(WORKLOADS["short"], (_OFFLOAD, _RECOMPUTE), shape="moe-offload"),
    "generate": Case(replace(WORKLOADS["short"], warms_up=False)),
}


def model_config(shape: str) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**{"model_type": "qwen2"} | SHAPES[shape])


def write_model(parent: Path, shape: str) -> None:
    """With a tokenizer that has no merges, so that a prompt's length is exact."""
    import torch
    from transformers import AutoModelForCausalLM, Qwen2Tokenizer

    folder = parent / shape
    words = [
        *LETTERS,
        *(f"t{token}" for token in range(len(LETTERS), SHAPES[shape]["vocab_size"] - 1)),
        "<|endoftext|>",
    ]
    Qwen2Tokenizer(vocab={word: token for token, word in enumerate(words)}, merges=[]).save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(model_config(shape), dtype=torch.bfloat16)
    model.save_pretrained(folder)
