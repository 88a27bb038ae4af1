"""Whether a slow tool holds up other episodes: 256 episodes of 3 turns, with a tool that takes 0.1 to 1 s.

    python -m benchmarks.episodes [CONFIG.yaml key=value ...]

It runs `generate` on a tiny model: to warm up, with an instant tool for the engine's share, and with the slow one.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

EPISODES, TURNS = 256, 3
TEMPLATE = "wait{% for m in messages %}<u>{{ m.content }}</s>{% endfor %}<a>"


class Waiting:
    """It blocks, which is the hard case."""

    def __init__(self, config: dict[str, Any], tool_schema: dict[str, Any]) -> None:
        self._scale = config["scale"]

    def create(self, seconds: list[float]) -> tuple[Any, None]:
        return iter(seconds), None

    def execute(self, instance_id: Any, parameters: dict[str, Any]) -> tuple[str, float, dict[str, float]]:
        time.sleep(seconds := next(instance_id) * self._scale)
        return "ok", 0, {"seconds": seconds}

    def release(self, instance_id: Any) -> None:
        """It holds nothing."""


def always_calls(text: str, schemas: list[Any]) -> list[dict[str, Any]]:
    return [{"name": "wait"}]


def main(settings: list[str]) -> None:
    from tests.support.models import make_model

    rng = random.Random(0)
    waits = [[rng.uniform(0.1, 1) for _ in range(TURNS - 1)] for _ in range(EPISODES)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = (
            {"prompt": "a", "extra_info": {"tools_kwargs": {"wait": {"create_kwargs": {"seconds": w}}}}} for w in waits
        )
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        make_model(folder / "model", template=TEMPLATE)
        _, engine, total = (_rollout_seconds(folder, scale, settings) for scale in (0, 0, 1))
    longest = max(map(sum, waits))
    print(f"rollout {total:.2f} s; engine {engine:.2f} s; longest episode's tools {longest:.2f} s")
    print(f"rollout / (engine + longest) = {total / (engine + longest):.2f}")


def _rollout_seconds(folder: Path, scale: int, settings: list[str]) -> float:
    from spmd_rl.jobs.launch import launch

    tool = {
        "class_name": f"{__spec__.name}.Waiting",
        "config": {"scale": scale},
        "tool_schema": {"function": {"name": "wait"}},
    }
    (folder / "tools.yaml").write_text(json.dumps({"tools": [tool]}))
    turns = f"enable: true, tool_config_path: {folder}/tools.yaml, format: '{__file__}:always_calls'"
    own = [f"model.path={folder}/model", f"data.path={folder}/rows.jsonl", f"data.output_path={folder}/{scale}.jsonl"]
    own += [f"rollout.multi_turn={{{turns}, max_assistant_turns: {TURNS}, tokenization_sanity_check_mode: disable}}"]
    own += ["data.overwrite=true", f"rollout.max_num_seqs={EPISODES}", f"rollout.stop_token_ids={list(range(5, 25))}"]
    return launch("generate", [*own, *settings], job=_timed_generate)


def _timed_generate(config: Any, ranks: Any, loop: Any) -> float:
    from spmd_rl.jobs.offline import generate

    generate(config, ranks, loop)
    return ranks.status.take_timings()["timing_s/gen"]


if __name__ == "__main__":
    main(sys.argv[1:])
