"""An interaction for GSM8K: after a wrong answer, the model is asked to try again."""

import re
from typing import Any


class TryAgainInteraction:
    def __init__(self, config: dict[str, Any]) -> None:
        self._feedback = config["feedback"]

    async def start_interaction(self, instance_id: str | None = None, **kwargs: Any) -> str | None:
        return instance_id

    async def generate_response(
        self, instance_id: str, messages: list[dict[str, Any]], ground_truth: str, **kwargs: Any
    ) -> tuple[bool, str, float, dict[str, Any]]:
        is_right = _last_number(messages[-1]["content"]) == _last_number(ground_truth)
        return is_right, self._feedback, float(is_right), {}

    async def finalize_interaction(self, instance_id: str) -> None:
        """It keeps nothing per episode."""


def transform(row: dict[str, Any]) -> dict[str, Any]:
    """Gives the interaction each row's answer."""
    return row | {"extra_info": {"interaction_kwargs": {"name": "try_again", "ground_truth": row["answer"]}}}


def _last_number(text: str) -> list[str]:
    return re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))[-1:]
