"""Finds a row's fields, whatever the letter case or spacing of its column names."""

import ast
import json
import math
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from spmd_rl.config.schema import DataConfig
from spmd_rl.data.limits import TOO_DEEP, RowError, check_depth

MISSING: Any = object()
_MEDIA_COLUMN = re.compile(
    r"((de|en)coded_|input_|raw_)?(image|img|picture|photo|video|audio)s?"
    r"(_?(?P<number>\d+)|_(url|path|file|byte|data|base64|b64)s?)?|pixel_values|multi_modal_data"
)


@lru_cache(maxsize=4096)
def normal_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def prompt_keys(config: DataConfig) -> tuple[str, ...]:
    if config.prompt_key != "prompt":
        return (config.prompt_key,)
    return "prompt", "question", "problem", "messages", "conversations"


def answer_keys(config: DataConfig) -> tuple[str, ...]:
    if config.answer_key != "answer":
        return (config.answer_key,)
    return "reward_model.ground_truth", "answer", "ground_truth"


def expected_names(config: DataConfig) -> frozenset[str]:
    keys = (*prompt_keys(config), *answer_keys(config), "responses", "reward_model", "data_source")
    return frozenset(map(normal_name, keys))


def first_present(row: dict[str, Any], keys: Iterable[str]) -> tuple[str, Any]:
    """The first (key, value) that is not null. Failing that, the value is None if a column exists, else MISSING."""
    fallback = "", MISSING
    for key in keys:
        value = lookup(row, key)
        if value is not MISSING and value is not None:
            return key, value
        if value is None and fallback[1] is MISSING:
            fallback = key, None
    return fallback


def lookup(row: dict[str, Any], key: str) -> Any:
    """The field's value, or MISSING. A dot reaches into a struct, unless a column has that very name."""
    if key in row:
        return row[key]
    wanted = normal_name(key)
    matches = [name for name in row if normal_name(str(name)) == wanted]
    if len(matches) > 1:
        raise RowError(f"the columns {matches} could each be {key!r}; rename one")
    if matches:
        return row[matches[0]]
    outer, dot, inner = key.partition(".")
    if dot and isinstance(struct := structured(lookup(row, outer), outer), dict):
        return lookup(struct, inner)
    return MISSING


def structured(value: Any, key: str) -> Any:
    """Parses a list or struct that a spreadsheet holds as text, in JSON or as Python prints it. It runs no code."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        try:
            parsed = json.loads(value, strict=False)
        except ValueError:
            parsed = ast.literal_eval(value.strip())
    except (RecursionError, MemoryError):
        raise RowError(f"field {key}: {TOO_DEEP}") from None
    except (ValueError, SyntaxError, TypeError):
        raise RowError(f"field {key} starts like JSON, but is not valid JSON: {value[:80]!r}") from None
    check_depth([parsed])
    return parsed


def is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)  # an empty cell, as pandas has it
    return value is MISSING or value is None or (isinstance(value, str | list | dict) and value in ("", "[]", [], {}))


def as_flag(value: Any, key: str) -> bool:
    """True or false, also as a spreadsheet or a weight spells them."""
    spelled = str(value).strip().lower().removesuffix(".0")
    if spelled not in ("true", "false", "1", "0"):
        raise RowError(f"field {key} must be true or false, or 1 or 0, not {value!r:.80}")
    return spelled in ("true", "1")


def refuse_media(row: dict[str, Any], has_images: bool, image_key: str) -> None:
    """Refuses what the model would not get. Beside the images that it does get, other such columns describe those."""
    for name, value in row.items():
        if not is_blank(value) and (match := _MEDIA_COLUMN.fullmatch(kind := normal_name(str(name)))):
            if "video" in kind or "audio" in kind:
                raise RowError(f"column {name!r} holds video or audio, and only text and images are supported")
            if not has_images:
                raise RowError(f"column {name!r} holds images that the model would not see. Set data.image_key")
            if match["number"] and image_key != "images" and kind != normal_name(image_key):  # as in MMMU
                raise RowError(
                    f"column {name!r} holds an image that the model would not see. Put a row's images in one list, "
                    "for instance with data.transform"
                )
