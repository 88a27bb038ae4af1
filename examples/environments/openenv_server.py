"""An OpenEnv environment: TextArena's Guess The Number. It runs in OpenEnv's virtual environment."""

import threading
from typing import Any

import textarena
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

HINT = "\nAnswer like this: [10]"  # a small model seldom makes a valid move without it
_seeding = threading.Lock()  # TextArena seeds Python's global generator, and each session has a thread


class Move(Action):
    message: str


class Reply(Observation):
    prompt: str


class GuessTheNumber(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self) -> None:
        super().__init__()
        self._game = textarena.make("GuessTheNumber-v0-raw")
        self._state = State()

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Reply:
        with _seeding:
            self._game.reset(num_players=1, seed=seed)
        self._state = State(episode_id=episode_id)
        return Reply(prompt=self._news() + HINT)

    def step(self, action: Move, **kwargs: Any) -> Reply:
        done, _ = self._game.step(action.message)
        self._state.step_count += 1
        return Reply(prompt=self._news(), done=done, reward=self._game.state.rewards[0] if done else 0.0)

    @property
    def state(self) -> State:
        return self._state

    def _news(self) -> str:
        _, messages = self._game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender == textarena.GAME_ID)


app = create_fastapi_app(GuessTheNumber, Move, Reply, max_concurrent_envs=1024)
