"""A task on which a tiny model shows learning in seconds: say the digit after the prompt's, and stop."""

import torch

from tests.support.jobs import ROOT, digit_rows, read_jsonl, write_jsonl
from tests.support.models import BOS, EOS, SYMBOLS, make_model, plain_model

EXAMPLES = ("grpo", "dr_grpo", "dapo", "gspo", "rloo", "ppo", "lora", "distillation")


class NextDigit:
    """The start model is taught to be right a quarter of the time, and the teacher always."""

    def __init__(self, folder, **shape):
        rows = [row | {"answer": str((int(row["answer"]) + 1) % 10)} for row in digit_rows(10)]
        right, guesses = [(a, (a + 1) % 10) for a in range(10)], [(a, b) for a in range(10) for b in range(10)]
        self.start = _taught(folder / "start", 2 * right + guesses, shape)
        self.teacher = _taught(folder / "teacher", right, shape)
        self.data = write_jsonl(folder / "digits.jsonl", rows)

    def settings(self, example, folder, steps, lr=1e-3):
        """The example's file, with sizes and learning rates for this task."""
        own = {
            "dapo": ["actor.ppo_mini_batch_size=5", "reward.overlong_buffer.len=1"],
            "gspo": ["actor.ppo_mini_batch_size=5"],
            "ppo": ["actor.ppo_mini_batch_size=5", f"critic.optim.lr={lr}", "trainer.critic_warmup=3"],
            "lora": ["model.lora_rank=8", "model.lora_alpha=16", f"actor.optim.lr={3 * lr}"],
            "distillation": [f"distillation.teacher_path={self.teacher}"],
        }
        common = [f"model.path={self.start}", f"data.train_files={self.data}", f"trainer.default_local_dir={folder}"]
        common += ["data.train_batch_size=10", "data.max_prompt_length=8", "data.max_response_length=3", "rollout.n=8"]
        common += [f"trainer.total_training_steps={steps}", f"actor.optim.lr={lr}", "rollout.max_num_seqs=80"]
        return [str(ROOT / "examples" / f"{example}.yaml"), *common, *own.get(example, ())]


def rewards(folder):
    """Per step, of all that was sampled."""
    return [row.get("filter/score", row["critic/score/mean"]) for row in read_jsonl(folder / "metrics.jsonl")]


def _taught(folder, pairs, shape):
    model = plain_model(make_model(folder, "qwen2", initializer_range=0.1, tie_word_embeddings=False, **shape))
    user, assistant, zero = map(SYMBOLS.index, ("<u>", "<a>", "0"))
    ids = torch.tensor([[BOS, user, zero + a, assistant, zero + b, EOS] for a, b in pairs])
    labels = ids.masked_fill(torch.arange(6) < 4, -100)
    optimizer = torch.optim.Adam(model.parameters(), 0.15 / model.config.hidden_size)
    for _ in range(120):
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return str(folder)
