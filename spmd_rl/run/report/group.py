"""A group of samples as the page holds it."""

import json
import re
from typing import Any

from spmd_rl.run.sample_table import as_text

_MOST_CHARACTERS = 20_000  # of one text
_FIELDS = ("score", "advantage", "reward_failure", "finish_reason")
_THUMBNAIL = re.compile(r"data:image/(png|jpeg|webp|gif);base64,")
_PLACEHOLDERS = re.compile(r"(<[^<>\s]{1,30}>)\1{3,}")  # an image's, in a prompt


def shown_group(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first sample also has `group`: what they all share, such as the turns that they begin with."""
    first = rows[0]
    turns = list(map(_turns, rows))
    shared = 0
    while all(shared < len(own) and own[shared] == turns[0][shared] for own in turns):
        if turns[0][shared]["role"] == "assistant":
            break
        shared += 1
    images = [image for image in _images(first) if all(image in (row.get("images") or [image]) for row in rows)]
    samples = [_sample(row, own[shared:], images) for row, own in zip(rows, turns, strict=True)]
    samples[0]["group"] = {
        **{name: first.get(name) for name in ("uid", "row", "data_source")},
        "kept": first.get("kept") or [],
        "gts": _text(first.get("gts")),
        "prompt": turns[0][:shared],
        "images": images,
    }
    return samples


def _images(row: dict[str, Any]) -> list[str]:
    return [image for image in row.get("images") or () if _THUMBNAIL.match(str(image))]


def _sample(row: dict[str, Any], turns: list[dict[str, Any]], shared_images: list[str]) -> dict[str, Any]:
    return {name: row.get(name) for name in _FIELDS} | {
        "turns": turns,
        "images": [image for image in _images(row) if image not in shared_images],
        "answer": _text(row.get("extracted_answer")),
        "tokens": _tokens(row),
        "rewards": [
            {"name": name, "score": details.get("score"), "text": _details(details)}
            for name, details in (row.get("reward_details") or {}).items()
        ],
        "branches": [
            node | {"text": _text(node["text"] if node["sampled"] else _folded(node["text"]))}
            for node in row.get("branches") or ()
        ],
    }


def _tokens(row: dict[str, Any]) -> int:
    """Of several sequences, the tokens sampled in all of them: `response_ids` is only the first's."""
    sampled = sum(sum(sequence.get("mask") or ()) for sequence in row.get("sequences") or ())
    return sampled or len(row.get("response_ids") or ())


def _details(details: dict[str, Any]) -> str:
    if "Traceback" in (failure := str(details.get("failure"))):  # its last line says most, and would be out of sight
        details = {"error": failure.strip().splitlines()[-1]} | details
    return _text("\n".join(f"{name}: {_text(value)}" for name, value in details.items() if name != "score"))


def _turns(row: dict[str, Any]) -> list[dict[str, Any]]:
    messages = row.get("messages") or [
        {"role": "prompt", "content": _folded(row.get("input") or "")},
        {"role": "assistant", "content": row.get("output")},
    ]
    return [{"role": str(m.get("role")), "name": m.get("name"), "text": _text(_said(m))} for m in messages]


def _said(message: dict[str, Any]) -> str:
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(str(p.get("text", f"[{p.get('type')}]") if isinstance(p, dict) else p) for p in content)
    calls = message.get("tool_calls") and json.dumps(message["tool_calls"], ensure_ascii=False)
    return "\n".join(str(part) for part in (message.get("reasoning_content"), content, calls) if part)


def _folded(prompt: str) -> str:
    return _PLACEHOLDERS.sub(lambda found: f"[{len(found[0]) // len(found[1])} x {found[1]}]", prompt)


def _text(value: Any) -> str:
    return as_text(value, _MOST_CHARACTERS)
