"""Gives a row's messages their images, from a column or from the messages' own parts."""

import posixpath
import re
from typing import Any

from spmd_rl.data.columns import MISSING, first_present, is_blank, structured
from spmd_rl.data.files import DataFile
from spmd_rl.data.limits import RowError
from spmd_rl.images import MARK, Image, from_base64
from spmd_rl.storage import is_url, local_path
from spmd_rl.types import Message

_MOST_FILE_BYTES = 256 << 20
_SOURCE_FIELDS = ("bytes", "base64", "data", "image", "image_url", "source", "url", "path")
# It begins as PNG, JPEG, WebP or GIF does, or is too long for a file's name.
_BASE64 = re.compile(r"iVBORw0KGgo|/9j/|UklGR|R0lGOD|[A-Za-z0-9+/=\r\n]{256,}\Z")


def image_column(row: dict[str, Any], key: str) -> tuple[str, list[Any] | None]:
    """The column's name and its images as they are stored, or None if the row has no such column."""
    name, stored = first_present(row, ("images", "image") if key == "images" else (key,))
    if stored is MISSING:
        return key, None
    is_path = isinstance(stored, str) and re.search(r"\.\w+\Z", stored)  # also "[1] cat.png"
    stored = [] if is_blank(stored) else stored if is_path else structured(stored, name)
    return name, list(stored) if isinstance(stored, list | tuple) else [stored]


def with_images(messages: list[Message], name: str, column: list[Any] | None, file: DataFile | None) -> list[Message]:
    """A mark, or an image part that holds no image, takes the column's next. Without any, the images go first."""
    if column is None and not any("images" in message for message in messages):
        return messages  # here a mark is just text
    column = column or []
    messages = list(map(_with_places, messages))
    places = [source for message in messages for source in message["images"]]
    if column and not places and (first := next((each for each in messages if each["role"] == "user"), None)):
        places = [None] * len(column)
        first |= {"content": MARK * len(column) + first["content"], "images": places}
    if (wanted := sum(source_of(each) is None for each in places)) != len(column):
        raise RowError(f"the prompt has {wanted} {MARK} marks, and the column {name!r} has {len(column)} images")
    stored = iter(column)
    count = 0
    for message in messages:
        for source in message.pop("images"):
            count += 1
            image = _load(next(stored) if source_of(source) is None else source, count, file)
            message.setdefault("images", []).append(image)
    return messages


def source_of(stored: Any) -> Any:
    """The bytes, path or image inside the structs of `datasets`, verl, Qwen, OpenAI and Anthropic."""
    while isinstance(stored, dict):
        name = next((name for name in _SOURCE_FIELDS if not is_blank(stored.get(name))), "")
        stored = stored.get(name)
        if name in ("bytes", "base64", "data") and isinstance(stored, str) and not stored.startswith("data:"):
            return f"data:;base64,{stored}"
    return stored


def _with_places(message: Message) -> Message:
    """The message with an entry in `images` for each of its marks."""
    own = message.get("images") or []
    own = own if isinstance(own, list) else [own]
    if message["role"] == "assistant":
        if any(source is not None for source in own):
            raise RowError("an assistant's message holds an image, which the model could not have written")
        return message | {"images": []}
    marks = message["content"].count(MARK)
    if own and marks not in (0, len(own)):
        raise RowError(f"a message has {marks} {MARK} marks, and {len(own)} images")
    content = message["content"] if marks else MARK * len(own) + message["content"]
    return message | {"content": content, "images": own or [None] * marks}


def _load(stored: Any, number: int, file: DataFile | None) -> Image:
    source = source_of(stored)
    source = str(source) if hasattr(source, "__fspath__") else source
    where = ""
    try:
        if is_blank(source):
            raise ValueError("it is empty")
        if isinstance(source, str) and _BASE64.match(source):
            source = from_base64(source)
        elif isinstance(source, str) and not source.startswith("data:"):
            where = f" ({source:.200})"
            source = _read_file(source, file)
        return Image.read(source)
    except (ValueError, OSError) as error:
        raise RowError(f"image {number}{where}: {error}") from None


def _read_file(path: str, beside: DataFile | None) -> bytes:
    """A relative path is looked for beside the data file, and then in the working directory."""
    if is_url(path):
        raise ValueError("images are never fetched: download it, and give its path or its bytes")
    local = local_path(path)
    if beside and beside.system and not local.is_absolute():
        near = posixpath.normpath(posixpath.join(posixpath.dirname(beside.path), path))
        if beside.system.isfile(near):
            return beside.system.cat_file(near, 0, min(beside.system.size(near), _MOST_FILE_BYTES))
    if not local.is_file():
        tried = "" if local.is_absolute() else ", beside the data file or in the working directory"
        raise ValueError(f"there is no such file{tried}")
    with local.open("rb") as file:
        return file.read(min(local.stat().st_size, _MOST_FILE_BYTES))
