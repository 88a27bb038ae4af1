"""Finds the final answer in a response."""

import re
from decimal import Decimal
from typing import NamedTuple

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = rf"(?:-\\?\$?|\\?\$-?)?(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}(?!\d))?"
_PLAIN = re.compile(rf"(?<![\w.])(?:{_NUMBER})(?:/\d+)?")
_NUMBER_THEN_WORDS = re.compile(
    rf"({_NUMBER}(?:/\d+)?)(?:\\?%)?(?=$|[.!;:](?:\s|$)|,?\s+\(?[^\W\d]{{2}}|\s+\(|/[^\W\d])"
)
_MARKER = re.compile(r"####|\banswer\**\s*(?::|is\b:?)|^(?-i:A):|<answer>", re.IGNORECASE | re.MULTILINE)
_CHECKING = re.compile(r"\b(?:check|verify|confirm|test)(?:ing)? (?:our|the|my|this) $", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?=\{)|\\boxed\s+([^\s$]+)")
_DELIMITED = re.compile(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_SEPARATOR = re.compile(r"(?:[\s,;$*]|\b(?:or|and|maybe)\b|\\q?quad|\\[][(), ])*")
_ALTERNATIVE = re.compile(rf"\b(?:or|and|maybe|perhaps)\s+(?:(?:maybe|perhaps|possibly|even|it|is)\s+)*({_NUMBER})")
_CALCULATION = re.compile(rf"\s+(?:times|plus|minus|(?:divided|multiplied) by)\b[^=,]*=\s*({_NUMBER})\D*")
_MAGNITUDES = {"thousand": 3, "million": 6, "billion": 9}
_SPELLED_SIZE = re.compile(rf"(?<![\w.,/])({_DIGITS}) ?({'|'.join(_MAGNITUDES)})\b")
_WORDS = re.compile(r"(?<![\\\w])[^\W\d]{3,}")
_LAST_CHARACTERS = 20_000


class _Found(NamedTuple):
    start: int
    end: int
    text: str


def final_answer(response: str) -> str | None:
    """The last marked answer, else the last number. Several answers side by side count as one list."""
    text = _after_thinking(response).replace("\u2212", "-")
    text = _SPELLED_SIZE.sub(lambda m: f"{Decimal(m[1].replace(',', '')).scaleb(_MAGNITUDES[m[2]]):f}", text)
    text = re.sub(r"(?<=\d) ?pi\b", r"\\pi", text)
    found = _marked(text) or [_Found(*match.span(), match[0]) for match in _PLAIN.finditer(text)]
    if not found:
        return None
    listed = [found.pop()]
    while found and _SEPARATOR.fullmatch(text, found[-1].end, max(found[-1].end, listed[-1].start)):
        listed.append(found.pop())
    return ", ".join(dict.fromkeys(canonical(answer.text) for answer in reversed(listed))) or None


def literal_answer(response: str) -> str:
    """All that follows the only marker, or the whole response: an answer in words need not hold a number."""
    parts = _MARKER.split(_after_thinking(response))
    return parts[-1].strip().strip("* ").rstrip(".") if len(parts) <= 2 else ""


def last_box(text: str) -> str | None:
    return boxes[-1].text.strip() if (boxes := _boxes(text)) else None


def expected_answer(truth: str) -> str:
    """A ground truth may be a whole solution that ends in a marked answer."""
    return (final_answer(truth) or "") if _marked(truth) else canonical(truth)


def canonical(answer: str) -> str:
    """One spelling for a plain number, so that $1,250.00 equals 1250."""
    answer = answer.strip()
    number = as_number(answer)
    if number is None:
        return answer
    digits = f"{number:f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def as_number(answer: str) -> Decimal | None:
    bare = re.sub(r"\\[!,]|\\?%$|\.$", "", answer.replace("{,}", ",")).removeprefix("+")
    if re.fullmatch(r"-?\d{1,3}(?:\s\d{3})+(?:\.\d+)?", bare):  # a spreadsheet's 1 250
        bare = re.sub(r"\s", "", bare)
    return Decimal(re.sub(r"[\\$,]", "", bare)) or Decimal(0) if re.fullmatch(_NUMBER, bare) else None


def _after_thinking(response: str) -> str:
    return response.rpartition("</think>")[2][-_LAST_CHARACTERS:]


def _marked(text: str) -> list[_Found]:
    boxes = _boxes(text)
    markers = [m for m in _MARKER.finditer(text) if not _CHECKING.search(text, max(0, m.start() - 30), m.start())]
    lines = []
    for marker, following in zip(markers, [*markers[1:], None], strict=False):
        rest = text[marker.end() : following.start() if following else None]
        line = rest.lstrip(" \t\r\n*").split("\n")[0]
        end = marker.end() + rest.index(line) + len(line)
        if not _BOX.search(line) and (answer := _answer_in(line)):
            lines.append(_Found(marker.start(), end, answer))
    # Words after a marker are often a heading or the start of a remark, and must not hide a real answer.
    definite = [line for line in lines if not _WORDS.search(line.text) and line.text not in ("\\[", "$$")]
    return sorted(boxes + definite) or lines


def _answer_in(line: str) -> str:
    line = re.sub(r"</answer>.*|<\|.*|\*\*|`", "", line).strip()
    if leading := _NUMBER_THEN_WORDS.match(line):
        if not re.match(r"\d+\.\s+[A-Z][^.]*:$", line):  # "#### 2. Add them up:" is a heading
            return _with_rivals(leading[1], line[leading.end() :].split(". ")[0])
        return ""
    if delimited := [next(filter(None, parts)) for parts in _DELIMITED.findall(line)]:
        return ", ".join(delimited)
    numbers = _PLAIN.findall(line)
    if len(numbers) == 1 and _WORDS.search(line) and "\\" not in line and not re.match(r"step\b", line, re.I):
        return numbers[0]  # "Answer: she makes $18 a day"
    return line.rstrip(".")


def _with_rivals(number: str, rest: str) -> str:
    """A number and those that the rest of its sentence offers instead: after "or", or in the same unit."""
    if result := _CALCULATION.fullmatch(rest):
        return result[1]
    unit = re.match(r"\s+([^\W\d]+)[,;]", rest)
    in_same_unit = re.findall(rf"[,;]\s+({_NUMBER})\s+{unit[1]}(?=[,;.]|$)", rest) if unit else []
    return ", ".join([number, *in_same_unit, *_ALTERNATIVE.findall(rest)])


def _boxes(text: str) -> list[_Found]:
    boxes: list[_Found] = []
    for match in _BOX.finditer(text):
        if boxes and match.start() < boxes[-1].end:
            continue
        if match[1]:
            boxes.append(_Found(*match.span(), match[1].rstrip(".")))
        elif (end := _closing_brace(text, match.end())) and text[match.end() + 1 : end].strip():
            boxes.append(_Found(match.start(), end + 1, text[match.end() + 1 : end]))
    return boxes


def _closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for match in re.compile(r"\\.|[{}]").finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return None
