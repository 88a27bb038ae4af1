"""A run of two steps on a random model, with the user's engine and layout."""

import math
import string
from dataclasses import replace
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from spmd_rl.config.load import load_config
from spmd_rl.config.schema import Config

_SYMBOLS = ["<unk>", "</s>", *string.digits, *string.ascii_letters]
_HEAD_SIZE = 128
_REWARD = "def compute_score(solution_str, **others):\n    return sum(map(ord, solution_str)) % 7 / 6\n"
_KEPT_ROLLOUT_KEYS = (
    *("dtype", "quantization", "gpu_memory_utilization", "enforce_eager", "free_cache_engine"),
    *("ranks", "tensor_model_parallel_size", "enable_rollout_routing_replay"),
)
_KEPT_ACTOR_KEYS = "fsdp_config", "ulysses_sequence_parallel_size", "expert_parallel_size", "use_torch_compile", "fp8"


def write_inputs(user: Config, folder: Path, prompts: int) -> None:
    """Writes the model, the prompts and the reward function."""
    kv_heads = math.lcm(user.rollout.tensor_model_parallel_size, user.actor.ulysses_sequence_parallel_size)
    parts = user.actor.expert_parallel_size
    has_experts = parts > 1 or user.rollout.enable_rollout_routing_replay
    experts = {"num_experts": 4 * parts, "num_experts_per_tok": 2, "moe_intermediate_size": 4 * kv_heads * _HEAD_SIZE}
    shape = AutoConfig.for_model(
        "qwen3_moe" if has_experts else "llama",
        head_dim=_HEAD_SIZE,
        vocab_size=len(_SYMBOLS),
        hidden_size=2 * kv_heads * _HEAD_SIZE,
        intermediate_size=4 * kv_heads * _HEAD_SIZE,
        num_hidden_layers=2,
        num_attention_heads=2 * kv_heads,
        num_key_value_heads=kv_heads,
        initializer_range=0.05 / kv_heads**0.5,  # far enough from uniform that other weights show in the log-probs
        bos_token_id=None,
        eos_token_id=1,
        **experts if has_experts else {},
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(shape).save_pretrained(folder / "model")
    letters = Tokenizer(models.WordLevel({symbol: n for n, symbol in enumerate(_SYMBOLS)}, unk_token="<unk>"))
    letters.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, unk_token="<unk>", eos_token="</s>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    tokenizer.save_pretrained(folder / "model")
    (folder / "reward.py").write_text(_REWARD)
    (folder / "prompts.csv").write_text("question,answer\n" + "".join(f"say{n},{n}\n" for n in range(prompts)))


def tiny_config(user: Config, folder: Path, engine: str, prompts: int) -> Config:
    """Takes from the user's config only what concerns the machines: none of its files, loggers or plug-ins."""
    sizes = {"data.train_batch_size": prompts, "data.max_prompt_length": 16, "data.max_response_length": 16}
    sizes |= {"rollout.n": 4, "rollout.max_num_seqs": 16, "actor.ppo_max_token_len_per_gpu": 512}
    config = load_config(["model.path=model", "data.train_files=prompts", "trainer.total_training_steps=2", sizes])
    config.model.path = str(folder / "model")
    config.data.train_files = [str(folder / "prompts.csv")]
    config.reward.custom_reward_function.path = str(folder / "reward.py")
    config.reward.num_workers = 1
    config.trainer.default_local_dir = str(folder / "run")
    config.trainer.logger = []
    kept = {name: getattr(user.rollout, name) for name in _KEPT_ROLLOUT_KEYS}
    config.rollout = replace(config.rollout, name=engine, **kept)
    arguments = user.rollout.engine_kwargs.items()  # a draft belongs to the user's model
    config.rollout.engine_kwargs = {name: value for name, value in arguments if not name.startswith("speculative_")}
    config.actor.optim.lr = 2e-3  # so that the second step's log-probs show a sync that did nothing
    config.actor.optim.optimizer = user.actor.optim.optimizer
    config.actor = replace(config.actor, **{name: getattr(user.actor, name) for name in _KEPT_ACTOR_KEYS})
    return config
