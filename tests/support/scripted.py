"""Custom episodes on real chat templates. The engine says what a script gives it, so that each case can be provoked.

PYTEST_DONT_REWRITE
"""

import asyncio
from contextlib import closing

import pytest

from spmd_rl.config.schema import ModelConfig, RolloutConfig
from spmd_rl.in_memory import InMemory
from spmd_rl.models.source import ModelSource
from spmd_rl.rollout.agent.setup import EpisodeSetup
from spmd_rl.rollout.backends.protocol import Completion, SamplingParams
from spmd_rl.rollout.gate import Gate
from spmd_rl.rollout.pool import EpisodeRunner
from spmd_rl.rollout.settings import SamplingSettings
from spmd_rl.runtime.event_loop import BackgroundLoop
from spmd_rl.types import Group, Task
from tests.support.chat_models import FAMILIES, make_chat_model

ASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the weather?"}]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "number"}}}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": PARAMETERS}}
# In a spelling that no client would send back.
CALL = '<tool_call>\n{"name":"weather",  "arguments":{"days":2.0,"city":"K\\u00f6ln"}}\n</tool_call>'


class Scripted:
    def __init__(self, folder, ranks, loop):
        self.source = ModelSource(ModelConfig(folder))
        self.tokenizer = self.source.tokenizer
        self.gate = Gate(self, ranks.status)
        self.requests, self.prefills, self.delay = [], [], 0
        self._ranks, self._loop = ranks, loop

    def play(self, function, *turns, n=1, room=2000, context=4000, timeout=None):
        """The trajectory of `function`, or those of a group of `n`. The engine says `turns`, and then "ok"."""
        self._turns = iter(turns)
        config = RolloutConfig()
        config.custom_episode.path = InMemory("episode", function)
        config.custom_episode.timeout = timeout
        settings = SamplingSettings(n, SamplingParams(), room, context, 0)
        self.group = Group.new(0, Task([]), [], n)

        async def run(runner):
            await self.gate.open(0)
            self.returned = await asyncio.gather(*(runner.run(self.group, index) for index in range(n)))

        with closing(EpisodeSetup(config, self.source, {}, self._ranks)) as episodes:
            self._loop.run(run(EpisodeRunner(self.gate, episodes.chat, settings, episodes.function, False)))
        return self.group.trajectories if n > 1 else self.group.trajectories[0]

    def check(self, *arguments, **options):
        """As `play`, for a function whose assertions must hold."""
        played = self.play(*arguments, **options)
        for trajectory in self.group.trajectories:
            assert not trajectory.score.failure, trajectory.score.detail
        return played

    async def generate(self, request):
        self.requests.append(request)
        turn = next(self._turns, "ok")
        if isinstance(turn, Exception):
            raise turn
        await asyncio.sleep(self.delay)
        stops = [stop for stop in request.sampling.stop if stop in turn]
        ids = self.ids(turn.partition(stops[0])[0] + stops[0]) if stops else self.letters(turn)
        kept = ids[: request.max_tokens]
        return Completion.of(kept, "stop" if kept == ids else "length", 0, log_probs=[-1.0] * len(kept))

    async def prefill(self, prompt_ids):
        self.prefills.append(prompt_ids)
        await asyncio.sleep(0.01)

    async def abort(self):
        """Its requests end by themselves."""

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def letters(self, turn):
        """A whole turn. "the" comes letter by letter, so encoding its text again would give other ids."""
        pieces = turn.replace("the", "t\0h\0e").split("\0")
        return [*(token for piece in pieces for token in self.ids(piece)), self.tokenizer.eos_token_id]

    def rendered(self, messages, tools=None):
        return self.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)


def trained_ids(sequence):
    return [token for token, mask in zip(sequence.token_ids, sequence.loss_mask, strict=True) if mask]


@pytest.fixture(scope="module")
def chat_models(tmp_path_factory):
    return {family: make_chat_model(tmp_path_factory.mktemp(family), family) for family in FAMILIES}


@pytest.fixture
def scripted(chat_models, ranks):
    with closing(BackgroundLoop(ranks.device)) as loop:
        yield lambda family="qwen3": Scripted(chat_models[family], ranks, loop)
