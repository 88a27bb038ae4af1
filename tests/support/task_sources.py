"""Task sources as a user writes them, for data.source."""

import random
import threading

import spmd_rl


class Source(spmd_rl.TaskSource):
    """Its digits depend on every score so far."""

    def __init__(self, name="own"):
        self.name = name
        self.total = 0

    def get(self, draw):
        digit = str(random.Random(draw + self.total).randrange(10))
        return spmd_rl.Task([{"role": "user", "content": digit}], digit, id=self.total, data_source=self.name)

    def update(self, results):
        self.total += round(100 * sum(score for result in results for score in result.scores))

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Locking(Source):
    def state_dict(self):
        return {"lock": threading.Lock()}


class Forgetful(Source):
    load_state_dict = spmd_rl.TaskSource.load_state_dict


def a_list():
    return [1]


def broken():
    raise KeyError("level")
