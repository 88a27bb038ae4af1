"""The `agent` workload: a long system prompt, and 10 turns whose reasoning is dropped from the history.

    python -m benchmarks.agents [--small] [CONFIG.yaml key=value ...]

It trains with and without shared prefixes, and counts what SGLang prefills. Then it samples 1,024 episodes at once,
through `episode.chat` and through the `openai` client. --small is for a CPU: a tiny model, and 1/16 of each size.
"""

import json
import random
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.workloads import LETTERS, SAMPLES, write_model

TURNS, TASKS, STEPS = 10, 8, 3
TEMPLATE = "{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"


@dataclass(frozen=True)
class Agent:
    """Its lengths are in tokens."""

    system: int = 4096
    task: int = 128
    reasoning: int = 256
    answer: int = 64
    reply: int = 128
    open_episodes: int = 1024

    async def by_chat(self, episode: Any) -> float:
        return await self._converse(episode, episode.chat)

    async def by_http(self, episode: Any) -> float:
        import openai

        http = openai.DefaultAsyncHttpxClient(verify=False)  # loopback needs no certificates, which are slow to load
        async with openai.AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key, http_client=http) as client:
            return await self._converse(episode, lambda **request: client.chat.completions.create(model="m", **request))

    def settings(self) -> list[str]:
        turn = self.reasoning + self.answer
        context = self.system + self.task + TURNS * (self.answer + self.reply + 2) + turn
        own = [f"data.max_response_length={TURNS * turn}", f"rollout.max_model_len={context}", f"rollout.n={SAMPLES}"]
        return [*own, "rollout.ignore_eos=true", "rollout.name=sglang"]

    def distinct_prompt_tokens(self) -> int:
        """In one training step. Each message ends with one more token."""
        return self.system + 1 + TASKS * (self.task + 1 + SAMPLES * (TURNS - 1) * (self.answer + self.reply + 2))

    async def _converse(self, episode: Any, ask: Any) -> float:
        """Random weights say nothing that could be kept, so the history gets other text of an answer's length."""
        messages = [_message("system", self.system), _message("user", self.task, episode.draw)]
        for turn in range(TURNS):
            await ask(messages=messages, max_tokens=self.reasoning + self.answer)
            seed = episode.draw, episode.index, turn
            messages += [_message("assistant", self.answer, *seed), _message("user", self.reply, *seed)]
        return float(episode.index)


def _message(role: str, length: int, *seed: int) -> dict[str, str]:
    return {"role": role, "content": "".join(random.Random(f"{role}{seed}").choices(LETTERS, k=length))}


def _launch(command: str, episode: Any, settings: list[str], job: Any = None) -> Any:
    from spmd_rl.in_memory import InMemory
    from spmd_rl.jobs.launch import launch

    given = {"rollout.custom_episode.path": InMemory("agent", episode), "model.custom_chat_template": TEMPLATE}
    return launch(command, settings, given, job)


def _train(agent: Agent, folder: Path, settings: list[str]) -> dict[str, float]:
    from spmd_rl.runtime.environment import prepare_environment

    prepare_environment()  # before torch is imported
    from spmd_rl.rollout.backends.sglang.engine import SGLangEngine
    from spmd_rl.run.state import RunState

    prefilled = []
    generate = SGLangEngine._generate

    async def counting(engine: Any, **request: Any) -> Any:
        output = await generate(engine, **request)
        prefilled.append(output["meta_info"]["prompt_tokens"] - output["meta_info"]["cached_tokens"])
        return output

    (rows := folder / "tasks.jsonl").write_text('{"task": 0}\n' * TASKS)
    own = [f"data.train_files={rows}", f"data.train_batch_size={TASKS}", f"trainer.total_training_steps={STEPS}"]
    own += [f"trainer.default_local_dir={folder}/run", "trainer.resume_mode=disable", "trainer.save_freq=-1"]
    with mock.patch.object(SGLangEngine, "_generate", counting), mock.patch.object(RunState, "export"):
        _launch("train", agent.by_chat, [*own, *settings])
    steps = list(map(json.loads, (folder / "run/metrics.jsonl").read_text().splitlines()))[1:]  # the first warms up
    names = {"update_s": "timing_s/update_actor", "rollout_s": "timing_s/gen", "tokens": "perf/computed_tokens"}
    figures = {short: statistics.median(step[name] for step in steps) for short, name in names.items()}
    return figures | {"prefilled": sum(prefilled) / STEPS}


def _rollout_seconds(episode: Any, tasks: int, folder: Path, settings: list[str]) -> float:
    def job(config: Any, ranks: Any, loop: Any) -> float:
        from spmd_rl.jobs.offline import generate

        generate(config, ranks, loop)
        return ranks.status.take_timings()["timing_s/gen"]

    (rows := folder / "tasks.jsonl").write_text('{"task": 0}\n' * tasks)
    own = [f"data.path={rows}", f"data.output_path={folder}/{episode.__name__}.jsonl"]
    return _launch("generate", episode, [*own, *settings], job)


def main(arguments: list[str]) -> None:
    is_small = "--small" in arguments
    agent = Agent(*(size // 16 for size in astuple(Agent()))) if is_small else Agent()
    shape = "tiny" if is_small else "1.5b"
    with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, max_tasks_per_child=1) as processes:
        folder = Path(name)
        settings = [f"model.path={folder / shape}", *agent.settings(), *(a for a in arguments if a != "--small")]
        processes.submit(write_model, folder, shape).result()
        shared, apart = (
            processes.submit(_train, agent, folder, [*settings, f"actor.share_prefix={shares}"]).result()
            for shares in (True, False)
        )
        print(f"shared: {shared}\nnot shared: {apart}")
        print(f"update, not shared / shared = {apart['update_s'] / shared['update_s']:.2f}")
        print(f"tokens prefilled / distinct = {shared['prefilled'] / agent.distinct_prompt_tokens():.2f}", flush=True)
        chat, http = (
            processes.submit(_rollout_seconds, episode, agent.open_episodes // SAMPLES, folder, settings).result()
            for episode in (agent.by_chat, agent.by_http)
        )
        print(
            f"rollout of {agent.open_episodes} episodes, HTTP / chat = {http:.1f} s / {chat:.1f} s = {http / chat:.2f}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
