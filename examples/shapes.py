"""A small task with pictures: name the shape and its colour. Run this file to write its data."""

import json
import random
import sys
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow")
CORNERS = {"triangle": 3, "square": 4, "circle": 64}
QUESTION = "<image>Name the colour and the shape."


def compute_score(solution_str: str, ground_truth: str, extra_info: dict[str, Any], **others: Any) -> Any:
    """A third each for the right colour alone, for the right shape alone, and for ending in time."""
    colour, shape = ground_truth.split()
    said = solution_str.lower()
    colours = [each for each in COLOURS if each in said]
    shapes = [each for each in CORNERS if each in said]
    points = (colours == [colour]) + (shapes == [shape]) + (extra_info["finish_reason"] == "stop")
    return {"score": points / 3, "pred": " ".join(colours + shapes)}


def write_data(folder: Path) -> None:
    draw = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in (("train", 64), ("held_out", 24)):
        rows = [_row(folder / f"{split}_{number}.png", draw) for number in range(count)]
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def _row(file: Path, draw: random.Random) -> dict[str, Any]:
    colour = draw.choice(COLOURS)
    shape = draw.choice(list(CORNERS))
    picture = Image.new("RGB", (128, 128), "white")
    bounds = draw.randint(50, 78), draw.randint(50, 78), draw.randint(30, 48)
    ImageDraw.Draw(picture).regular_polygon(bounds, CORNERS[shape], fill=colour)
    picture.save(file)
    return {"prompt": QUESTION, "images": [file.name], "answer": f"{colour} {shape}"}


if __name__ == "__main__":
    write_data(Path(sys.argv[1]))
