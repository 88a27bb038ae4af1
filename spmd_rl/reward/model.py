"""A Hugging Face sequence classifier as a reward. Each rank holds a whole copy on its device."""

import asyncio
from collections import deque
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from spmd_rl.config.schema import ModelConfig
from spmd_rl.errors import UsageError
from spmd_rl.models.chat import ChatFormat
from spmd_rl.models.instantiate import compute_dtype, load_model
from spmd_rl.models.source import ModelSource
from spmd_rl.reward.worker import as_score
from spmd_rl.types import Score, Task, Trajectory

_KEY = "reward.reward_model.model_path"
# One at a time on a CPU: rounding depends on what shares a batch, and a run there must repeat bit for bit.
BATCH_TOKENS = {"cuda": 16384, "cpu": 0}
Request = tuple[dict[str, list[int]], asyncio.Future[float]]


class RewardModel:
    def __init__(self, path: str, trust_remote_code: bool, device: torch.device) -> None:
        self._source = ModelSource(ModelConfig(path, trust_remote_code), _KEY, is_causal=False)
        self._device = device
        config = self._source.config
        if not any("Classification" in name or "Reward" in name for name in config.architectures or ()):
            raise UsageError(f"{_KEY}: {path} is no sequence classifier, but {config.architectures}")
        if config.num_labels != 1:
            raise UsageError(f"{_KEY}: {path} has {config.num_labels} outputs, and a reward is one number")
        self._source.fetch_weights()
        self._chat = ChatFormat(self._source, {})
        self._pad = self._source.text_config.pad_token_id
        self._model: Any = None
        self._waiting: deque[Request] = deque()
        self._turn = asyncio.Lock()

    def load(self) -> None:
        if self._model is None:
            dtype = compute_dtype(self._device)
            self._model = load_model(self._source, dtype, AutoModelForSequenceClassification).to(self._device)
            self._model.config.get_text_config().use_cache = False

    async def score(self, task: Task, trajectory: Trajectory) -> Score:
        """Scores in batches: the trajectories that end while one runs make up the next."""
        try:
            inputs = self._encode(task, trajectory)
        except Exception as error:
            return Score(failure="error", detail=f"the reward model cannot read the conversation: {error}")
        loop = asyncio.get_running_loop()
        self._waiting.append((inputs, result := loop.create_future()))
        async with self._turn:
            while not result.done():
                batch = self._take_batch()
                values = await asyncio.to_thread(self._forward, [inputs for inputs, _ in batch])
                for (_, future), value in zip(batch, values, strict=True):
                    future.set_result(value)
        return as_score(result.result(), trajectory.text, trajectory.starts_in_thought)

    def _encode(self, task: Task, trajectory: Trajectory) -> dict[str, list[int]]:
        """The model's inputs. Without a chat template, the prompt and the response go in as a pair of texts."""
        tokenizer = self._source.tokenizer
        limit = self._source.context_length
        if tokenizer.chat_template:
            inputs = {"input_ids": self._chat.whole_conversation(trajectory.transcript(task))}
        else:
            question = "\n".join(message["content"] for message in trajectory.prompt_and_completion(task)[0])
            pair = tokenizer([question], [trajectory.text], split_special_tokens=True)  # as lists, "" is still a text
            inputs = {name: rows[0] for name, rows in pair.items()}
        if len(ids := inputs["input_ids"]) > min(limit or len(ids), tokenizer.model_max_length):
            raise ValueError(f"its {len(ids)} tokens are too many. Lower data.max_response_length")
        return inputs | {"attention_mask": [1] * len(ids)}

    def _take_batch(self) -> list[Request]:
        batch: list[Request] = []
        width = 0
        while self._waiting:
            width = max(width, len(self._waiting[0][0]["input_ids"]))
            if batch and width * (len(batch) + 1) > BATCH_TOKENS[self._device.type]:
                break
            batch.append(self._waiting.popleft())
        return batch

    @torch.no_grad()
    def _forward(self, rows: list[dict[str, list[int]]]) -> list[float]:
        # A decoder scores the last token that is no padding, so padding must not be what a row ends in.
        endings = {row["input_ids"][-1] for row in rows}
        pad = min(set(range(len(endings) + 1)) - endings) if self._pad is None else self._pad
        self._model.config.get_text_config().pad_token_id = pad
        tensors = {}
        for name in rows[0]:
            values = [torch.tensor(row[name]) for row in rows]
            fill = pad if name == "input_ids" else 0
            tensors[name] = pad_sequence(values, batch_first=True, padding_value=fill).to(self._device)
        with torch.cuda.device(self._device if self._device.type == "cuda" else -1):  # a new thread is on device 0
            return self._model(**tensors).logits[:, 0].tolist()
