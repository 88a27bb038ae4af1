"""The `agent` workload: a long system prompt, and 10 turns whose reasoning is dropped from the history.

    python -m benchmarks.agents [--small] [CONFIG.yaml key=value ...]

One run warms up, then takes a step with shared prefixes and one without. After each of those two it samples the first
4 turns of 1,024 episodes at once: through `episode.chat`, then through the `openai` client. All 10 turns of so many
would not fit the cache of an 80 GB card. --small is for a CPU: a tiny model, and 1/16 of each size.
"""

import json
import random
import sys
import tempfile
from collections import Counter
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import openai

from benchmarks.workloads import LETTERS, SAMPLES, write_model
from spmd_rl.in_memory import InMemory
from spmd_rl.jobs.launch import launch
from spmd_rl.runtime.environment import prepare_environment

TURNS, CROWD_TURNS, TASKS, LAST_STEP = 10, 4, 2, 3
_UPDATE = "timing_s/update_actor"
TEMPLATE = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"


@dataclass
class Agent:
    """Its lengths are in tokens."""

    system: int = 4096
    task: int = 128
    reasoning: int = 256
    answer: int = 64
    reply: int = 128
    open_episodes: int = 1024
    step: int = 0

    async def act(self, episode: Any) -> float:
        if self.step != (LAST_STEP if episode.row["is_crowd"] else 1):  # the first step warms the client up too
            return await self._converse(episode, episode.chat)
        http = openai.DefaultAsyncHttpxClient(verify=False)  # loopback needs no certificates, which are slow to load
        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key, http_client=http) as client:
            return await self._converse(episode, lambda **request: client.chat.completions.create(model="m", **request))

    def settings(self) -> list[str]:
        turn = self.reasoning + self.answer
        context = self.system + self.task + TURNS * (self.answer + self.reply + 2) + turn
        own = [f"data.max_response_length={TURNS * turn}", f"rollout.max_model_len={context}", f"rollout.n={SAMPLES}"]
        own += [f"data.train_batch_size={TASKS}", f"trainer.total_training_steps={LAST_STEP}", "trainer.save_freq=-1"]
        own += [f"rollout.val_kwargs.n={SAMPLES}", "rollout.val_kwargs.temperature=1", "trainer.test_freq=2"]
        own += ["trainer.val_before_train=false", "rollout.gpu_memory_utilization=0.8"]
        return [*own, "rollout.ignore_eos=true", "rollout.name=sglang"]

    def distinct_prompt_tokens(self) -> int:
        """In one training step. Each message ends with one more token."""
        return self.system + 1 + TASKS * (self.task + 1 + SAMPLES * (TURNS - 1) * (self.answer + self.reply + 2))

    async def _converse(self, episode: Any, ask: Any) -> float:
        """Random weights say nothing that could be kept, so the history gets other text of an answer's length."""
        messages = [_message("system", self.system), _message("user", self.task, episode.draw)]
        for turn in range(CROWD_TURNS if episode.row["is_crowd"] else TURNS if self.step > 1 else 1):
            await ask(messages=messages, max_tokens=self.reasoning + self.answer)
            seed = episode.draw, episode.index, turn
            messages += [_message("assistant", self.answer, *seed), _message("user", self.reply, *seed)]
        return float(episode.index)


def _message(role: str, length: int, *seed: int) -> dict[str, str]:
    return {"role": role, "content": "".join(random.Random(f"{role}{seed}").choices(LETTERS, k=length))}


def run(agent: Agent, config: Any, ranks: Any, loop: Any) -> list[dict[str, float]]:
    """Returns the metrics of the three steps, with the tokens that each prefilled."""
    from spmd_rl.jobs.train import Trainer
    from spmd_rl.rollout.backends.sglang.engine import SGLangEngine
    from spmd_rl.run.state import RunState

    prefilled: Counter[int] = Counter()
    generate = SGLangEngine._generate

    async def counting(engine: Any, **request: Any) -> Any:
        output = await generate(engine, **request)
        if ranks.status.phase_name == "gen":
            prefilled[agent.step] += output["meta_info"]["prompt_tokens"] - output["meta_info"]["cached_tokens"]
        return output

    class Alternating(Trainer):
        def step(self, step: int) -> dict[str, float]:
            agent.step = step
            config.actor.share_prefix = step == 2  # the first step compiles the attention that the last needs
            self.balancer = replace(self.balancer, share_prefix=config.actor.share_prefix)
            return super().step(step) | {"prefilled": prefilled[step]}

    trainer = Alternating(config, ranks, loop)
    patches = mock.patch.object(SGLangEngine, "_generate", counting), mock.patch.object(RunState, "export")
    with patches[0], patches[1], trainer.worker.ending_episodes():
        return list(map(json.loads, trainer.run().metrics.read_text().splitlines()))


def main(arguments: list[str]) -> None:
    prepare_environment()  # before torch is imported
    is_small = "--small" in arguments
    agent = Agent(*(size // 16 for size in astuple(Agent()))) if is_small else Agent()
    shape = "tiny" if is_small else "1.5b"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder, shape)
        (folder / "few.jsonl").write_text('{"is_crowd": false}\n' * TASKS)
        (folder / "crowd.jsonl").write_text('{"is_crowd": true}\n' * (agent.open_episodes // SAMPLES))
        own = [f"model.path={folder / shape}", f"trainer.default_local_dir={folder}/run"]
        own += [f"data.train_files={folder}/few.jsonl", f"data.val_files={folder}/crowd.jsonl"]
        given = {"rollout.custom_episode.path": InMemory("agent", agent.act), "model.custom_chat_template": TEMPLATE}
        settings = [*own, *agent.settings(), *(each for each in arguments if each != "--small")]
        *_, shared, apart = launch("train", settings, given, partial(run, agent))
    for label, step in {"shared": shared, "not shared": apart}.items():
        print(f"{label}: update {step[_UPDATE]:.2f} s, {step['perf/computed_tokens']:,} tokens computed")
    print(f"update, not shared / shared = {apart[_UPDATE] / shared[_UPDATE]:.2f}")
    print(f"tokens prefilled / distinct = {shared['prefilled'] / agent.distinct_prompt_tokens():.2f}")
    chat, http = shared["timing_s/testing"], apart["timing_s/testing"]
    print(f"rollout of {agent.open_episodes} episodes, HTTP / chat = {http:.1f} s / {chat:.1f} s = {http / chat:.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
