"""A verifiers taskset: TextArena's Guess The Number, played by verifiers' own TextArena environment.

The word games of that environment's own taskset download their dictionaries. This game needs nothing.
"""

import itertools
from collections.abc import Iterator

import textarena
import verifiers.v1 as vf
from verifiers.v1.tasksets.textarena import TextArenaData, TextArenaEnv, TextArenaTask

__all__ = ["GuessTheNumber", "TextArenaEnv"]  # where verifiers looks for a taskset and its environment
GAME = "GuessTheNumber-v0"
HINT = "\nAnswer like this: [10]"  # a small model seldom makes a valid move without it


class GuessTheNumber(vf.Taskset[TextArenaTask, vf.TasksetConfig]):
    INFINITE = True

    def load(self) -> Iterator[TextArenaTask]:
        game = textarena.make(GAME)
        game.reset(num_players=1)
        prompt = game.get_observation()[1].strip().removeprefix("[GAME] ") + HINT
        for seed in itertools.count():
            data = TextArenaData(prompt=prompt, info={"game": GAME, "seed": seed})
            yield TextArenaTask(data, self.config.task)
