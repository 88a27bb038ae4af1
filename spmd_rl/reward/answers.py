"""Finds the final answer in a response."""

import functools
import itertools
import re
from typing import NamedTuple

from spmd_rl.reward.notation import ASIDE, OR, QUANTITY, TERM, UNIT, canonical, normalize
from spmd_rl.reward.number_words import NUMBER_IN_WORDS, in_digits
from spmd_rl.thoughts import THOUGHT_END, THOUGHT_START

_LAST_CHARACTERS = 20_000
# Every reward worker imports this, so the long patterns are compiled only when an answer needs them.
_MARKER = re.compile(
    r"####|^(?-i:A):|<answer>|^[^\w\n]{0,8}(?:final )?answer\**$"
    r"|\b(?:answer|antwort|réponse|respuesta|resposta|risposta|ответ|jawaban|उत्तर|الإجابة|الجواب)"
    r"(?: (?:finale?|corre[ct]{2}[ae]))?\**+\s?(?::|(?:is|ist|lautet|est|es|é|è)\b\s?:?)"
    r"|(?:答案|答え|정답)\**+(?:[是为為は은]:?|\s?:)|答:",
    re.IGNORECASE | re.MULTILINE,
)
# Markdown's, with more text under it.
_HEADING = re.compile(
    r"^#### \*{0,3}+(\d\d?\. )?\*{0,3}+(?![^\n]{0,80}(?:(?i:answer)|:\W{0,4}\d))"
    r"[A-Z][a-z][^\n]{0,80}(?<!\.)\n(?=\s?[^\s#])",
    re.MULTILINE,
)
_JSON_ANSWER = re.compile(r'"(?:final_)?answer":\s?(?:"([^"\n]*+)"|(-?[\d.]++(?:e[-+]?\d++)?)(?=\s?(?:\}|,\s?")))')
_CHECKING = re.compile(r"\b(?:check|verify|confirm|test)(?:ing)? (?:our|the|my|this) $", re.IGNORECASE)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?=\{)|\\boxed\s+(\.*+[^\s$]+)")
_DISPLAY = re.compile(r"\\\[(?:(?!\\\[).)*?\\\]|\$\$[^$]*+\$\$", re.DOTALL)
# Two prices are no formula, so a closing dollar has no digit after it.
_FORMULA = re.compile(r"(?<!\\)\$\$?((?:\\.|[^$\\\n])++)\$\$?(?!\d)|\\[([]((?:(?!\\[([]).)+?)\\[])]")
# Digits in a name, an index or an exponent are no answer.
_QUANTITY = re.compile(rf"(?<![A-Za-z\d_.^])(?<![_^]\{{)(?<!\^\{{-)(?:\d++:(?=\d)){{0,7}}{QUANTITY}")
# A line that holds one value and nothing else.
_ITEM = rf"(?:[-*•] )?\$?((?:\w\s?=\s?)?{QUANTITY})\$?[,.;]?"
_UNIT_AFTER = rf"(?:\$|\\\)|\*\*)?([^\S\n]?{UNIT})"
_SENTENCE_GOES_ON = re.compile(r"$|[.!;:](?:\s|$)|,?\s?\(?[^\W\d]{2}|\s[(a]|\s?[-—]\s?[^\W\d]{3}")
_AND = r"(?:\b(?:and|o)\b|和)"  # the Spanish "or" is Portuguese for "the", so no aside may follow it
_OPENING = r"\s?(?:\\\(|\$(?=\D))?"
_GAP = r"(?:[\s,;$*]|\\[][()])*+"
_SEPARATOR = re.compile(rf"{_GAP}(?:{_AND}{_GAP})?|[\s,;$*.(\\)]{{0,8}}?(?:but (?:it )?)?{OR}{ASIDE}{_GAP}|[-:]")
# "2 hours 30 minutes", "12 to 13" and "5 or more" are not their first number.
_ADJOINING = rf"^(?:\s(?:to )?|;\s(?={QUANTITY}(?:;|\.?$)))({QUANTITY}|or (?:more|less|fewer))"
_ALTERNATIVE = rf"(?:{OR}{ASIDE}|{_AND}(?! one\b)){_OPENING}({QUANTITY}|{NUMBER_IN_WORDS})"
# A sentence that does nothing but offer another answer.
_AFTERTHOUGHT = rf"[^\n.]{{0,40}}[.\n]\s{{0,3}}{OR}{ASIDE}{_OPENING}({QUANTITY})[$\\)*]{{0,3}}(?:[.?!\n]|$)"
_CALCULATION = rf"{TERM}\s(?:times|plus|minus|(?:divided|multiplied) by)\b[^=,]{{0,80}}=\s?({QUANTITY})\D*"
# After these words a number is not the answer itself.
_DENIAL = re.compile(
    r"(?:\b(?:not|than|least|most|over|under|above|below|(?:anything|all) but|except|twice|double|triple"
    r"|(?:half|third|quarter|root|square|cube) of|nicht|pas|не)|n't|不是)(?: be| equal to)?\s?\$?$"
)
_WORDS = re.compile(r"(?<![\\A-Za-z{])[^\W\d_]{3,}")


class _Found(NamedTuple):
    start: int
    end: int
    parts: list[str]


def visible_text(response: str, starts_in_thought: bool = False) -> str:
    """What follows the last thought, in normal notation. A thought that never ends leaves nothing."""
    *thoughts, text = THOUGHT_END.split(response)
    if THOUGHT_START.search(text) or (starts_in_thought and not thoughts):
        return ""
    text = text[-_LAST_CHARACTERS:].replace("<|begin_of_box|>", "<answer>").replace("<|end_of_box|>", "</answer>")
    text = normalize(re.sub(r"<\|\w+\|>|```\w*|`|\r", "", text))
    return _DISPLAY.sub(lambda match: match[0].replace("\n", " "), text)


def with_json_marked(text: str) -> str:
    return _JSON_ANSWER.sub(r"<answer>\1\2</answer>", text)


def final_answer(response: str, starts_in_thought: bool = False) -> str | None:
    """The last marked answer, else the last number, spelled for a majority vote."""
    return as_vote(stated_answers(with_json_marked(visible_text(response, starts_in_thought))))


def as_vote(answers: list[str]) -> str | None:
    """One text for the answers, without the words after a number, which vary between equal answers."""
    terms = [re.sub(rf"^({TERM})(?:\s(?![a-ft-z]\b)|(?=°|[^\0-\u03ff])){UNIT}$", r"\1", answer) for answer in answers]
    terms = [in_digits(term) if re.fullmatch(NUMBER_IN_WORDS, term) else term for term in terms]
    return ", ".join(dict.fromkeys(map(canonical, terms))) or None


def stated_answers(text: str) -> list[str]:
    """The final answer with its unit, and those that stand beside it: a list, or a hedge."""
    return _last_run(text, _marked(text) or _unmarked(text))


@functools.lru_cache(maxsize=64)  # a group shares its ground truth
def expected_answer(truth: str, as_written: bool = False) -> str:
    """A ground truth, by default in normal notation. It may be a whole solution that ends in a marked answer."""
    text = truth[-_LAST_CHARACTERS:] if as_written else visible_text(truth)
    return ", ".join(_last_run(text, _marked(text))) or text.strip()


def literal_answer(text: str) -> str:
    """All that follows the only marker, or the whole text: an answer in words need not hold a number."""
    parts = _MARKER.split(text)
    return parts[-1].partition("</answer>")[0].strip().strip("* ").rstrip(".") if len(parts) <= 2 else ""


def stated_verdict(text: str) -> str | None:
    """The yes or no that opens the one sentence after a marker: `Answer: No, because 7 is prime`."""
    found = re.fullmatch(rf"(?i)(yes|no),(?!.*(?:{OR}|\b(?:yes|no|actually|wait)\b))[^.\n]*", literal_answer(text))
    return found[1] if found and _markers(text) and not _BOX.search(text) else None


def last_box(text: str) -> str | None:
    return boxes[-1].parts[0].strip() if (boxes := _boxes(text)) else None


def marker_ends(text: str) -> list[int]:
    """Where each answer that a marker announces begins."""
    return [marker.end() for marker in _markers(text)]


def _markers(text: str) -> list[re.Match[str]]:
    headings = {heading.start(): heading[1] for heading in _HEADING.finditer(text)}
    # A lone one without a number, as in `#### Paris`, may be the answer.
    skipped = {start for start, number in headings.items() if number or len(headings) > 1}
    markers = (marker for marker in _MARKER.finditer(text) if marker.start() not in skipped)
    return [m for m in markers if not _CHECKING.search(text, max(0, m.start() - 30), m.start())]


def _last_run(text: str, found: list[_Found]) -> list[str]:
    run = found[-1:]
    for earlier in reversed(found[:-1]):
        is_range = text[earlier.end : run[-1].start] == " to " and not text.endswith("from ", 0, earlier.start)
        if not (is_range or _SEPARATOR.fullmatch(text, earlier.end, max(earlier.end, run[-1].start))):
            break
        run.append(earlier)
    return list(dict.fromkeys(part.strip() for answer in reversed(run) for part in answer.parts))


def _unmarked(text: str) -> list[_Found]:
    """The numbers, where a formula that holds one counts as a whole."""
    found = []
    position = 0
    for formula in _formulas(text):
        if re.search(r"\d|\\pi", formula.parts[0]):
            found += _quantities(text, position, formula.start)
            found.append(formula._replace(parts=[formula.parts[0].rpartition("=")[2]]))
            position = formula.end
    return found + _quantities(text, position, len(text))


def _quantities(text: str, start: int, end: int) -> list[_Found]:
    matches = _QUANTITY.finditer(text, start, end)
    return [_Found(*m.span(), [m[0]]) for m in matches if not text.endswith(("not ", "n't ", "不是"), 0, m.start())]


def _formulas(text: str) -> list[_Found]:
    found = [_Found(*match.span(), [(match[1] or match[2]).strip().rstrip(".")]) for match in _FORMULA.finditer(text)]
    return [_with_unit(text, formula) for formula in found if not re.search(r"(?<= )[^\W\d]{3,} ", formula.parts[0])]


def _with_unit(text: str, found: _Found) -> _Found:
    """A box or a formula, and the unit that stands outside it."""
    unit = re.compile(_UNIT_AFTER).match(text, found.end)
    if not unit or not re.fullmatch(rf"\s?(?:\w\s?=\s?)?{TERM}\s?", found.parts[0]):
        return found
    return _Found(found.start, unit.end(), [found.parts[0].strip() + unit[1]])


def _marked(text: str) -> list[_Found]:
    boxes = [_with_unit(text, box) for box in _boxes(text)]
    if boxes and (hedge := re.compile(rf"(?:[\s,($*]|\\\)){{0,6}}(?={OR}|but |o )").match(text, boxes[-1].end)):
        boxes[-1].parts.extend(_rivals(boxes[-1].parts[0], text[hedge.start() :]))
    if boxes:
        boxes[-1].parts.extend(_afterthought(text, boxes[-1].end))
    announced = []
    markers = _markers(text)
    for marker, following in itertools.zip_longest(markers, markers[1:]):
        rest = text[marker.end() : following.start() if following else None]
        parts, length = _after_marker(rest)
        if parts:
            parts += _afterthought(rest, len(rest) - len(rest.lstrip()))
            announced.append(_Found(marker.start(), marker.end() + length, parts))
    # Words after a marker are often a heading or the start of a remark, and must not hide a real answer.
    return sorted(boxes + [found for found in announced if _is_definite(found.parts)]) or announced


def _afterthought(text: str, start: int) -> list[str]:
    return [match[1]] if (match := re.compile(_AFTERTHOUGHT).match(text, start)) else []


def _is_definite(parts: list[str]) -> bool:
    parts = [part for part in parts[1:] if not re.fullmatch(NUMBER_IN_WORDS, part)] + parts[:1]
    return bool(parts) and not any(_WORDS.search(_QUANTITY.sub("", part)) or part in ("\\[", "$$") for part in parts)


def _after_marker(rest: str) -> tuple[list[str], int]:
    """The answer that a marker announces, and how far it reaches."""
    block, closing_tag, _ = rest.partition("</answer>")
    lines = [line.replace("**", "").strip() for line in block.lstrip(" \n*").rstrip().split("\n")]
    length = len(block + closing_tag)
    if not closing_tag and (newline := block.find("\n", len(block) - len(block.lstrip(" \n*")))) >= 0:
        length = newline
    if _BOX.search(block, 0, length):
        return [], length
    if closing_tag:
        lines = list(filter(None, lines)) or [""]
    items = [item[1] for item in itertools.takewhile(bool, map(re.compile(_ITEM).fullmatch, lines)) if item]
    if len(items) > 1:
        return items, length
    first = _answer_in(lines[0])
    # Working may come before the result, between tags or under a marker that has a line to itself.
    is_working = closing_tag or (
        re.match(r"[* ]*\n", rest) and re.search(r"\d|:$", lines[0]) and not _is_definite(first)
    )
    if items or len(lines) == 1 or not is_working or _BOX.search(block):
        return first, length
    last = _answer_in(re.sub(r"^=|^\d+\. (?=[A-Z])", "", lines[-1]))
    if not re.fullmatch(_ITEM, lines[-1]) and _is_definite(last):
        return last, length
    return _last_run(block, _unmarked(block)) or last, length


def _answer_in(line: str) -> list[str]:
    line = re.sub(r"<\|.*", "", line).strip()
    if re.match(r"\w\s?=|\$\D|\$[^$]*+\$(?!\d)|\\\(", line):
        line = re.split(r",? (?:because|since|which)\b|(?<!\s)\. (?!Or\b)", line)[0]
    if re.match(r"\d+\.\s[A-Z][^.]*:$|(?i:step) \d", line):  # "#### 2. Add them up:" is a heading
        return []
    found = _formulas(line)
    opens_formula = found and found[0].start == 0  # then a dollar sign is no currency
    if not opens_formula and (leading := _QUANTITY.match(line)) and _stands_alone(leading):
        if result := re.fullmatch(_CALCULATION, line.split(". ")[0]):
            return [result[1]]
        return [leading[0], *_rivals(leading[0], line[leading.end() :])]
    if not found and (_WORDS.search(line) or re.match(r"\(?[A-J][).:] ", line)):
        start = line.rfind("=") + 1
        numbers = _quantities(line, start, len(line))  # "Answer: she makes $18 a day"
        if len(numbers) == 1 and "\\" not in _QUANTITY.sub("", line[start:]):
            found = numbers
    if found and not _DENIAL.search(line[: found[0].start][-30:]):
        return [part for answer in found for part in answer.parts] + _rivals("", line[found[-1].end :])
    return [line.rstrip(".")] if line else []


def _stands_alone(leading: re.Match[str]) -> bool:
    """Whether a number that begins a line is followed by prose, rather than by more of a formula."""
    rest = leading.string[leading.end() :]
    if re.match(r"\s?[-+]\s?(?:\d|\w\b)|\$", rest):
        return False
    return bool(_SENTENCE_GOES_ON.match(rest) or re.search(r"[^\W\d]{2}$", _unit_of(leading[0])))


def _unit_of(quantity: str) -> str:
    return re.sub(rf"^{TERM}", "", quantity).strip() if re.fullmatch(QUANTITY, quantity) else ""


def _rivals(quantity: str, rest: str) -> list[str]:
    """The numbers that the rest of the sentence adds or offers: right beside it, in the same unit, or after "or"."""
    sentence = re.split(r"\n|\. (?!Or\b)|\b(?:because|since)\b", rest, maxsplit=1)[0]
    unit = _unit_of(quantity)
    listed = [other for other in re.findall(rf"[,;]\s({QUANTITY})(?=[,;.]|$)", sentence) if _unit_of(other) == unit]
    doubted = re.findall(rf"[(,]\s?({QUANTITY})\?", sentence)
    offered = re.findall(_ALTERNATIVE, sentence)
    return re.findall(_ADJOINING, sentence) + (listed if unit else []) + doubted + offered


def _boxes(text: str) -> list[_Found]:
    closing = _closing_braces(text)
    boxes: list[_Found] = []
    for match in _BOX.finditer(text):
        if boxes and match.start() < boxes[-1].end:
            continue
        if match[1]:
            boxes.append(_Found(*match.span(), [match[1].rstrip(".")]))
        elif (end := closing.get(match.end())) and text[match.end() + 1 : end].strip():
            boxes.append(_Found(match.start(), end + 1, [text[match.end() + 1 : end]]))
    return boxes


def _closing_braces(text: str) -> dict[int, int]:
    """The position of each closing brace, by that of its opening one."""
    closing = {}
    opened = []
    for match in re.finditer(r"\\.|[{}]", text):
        if match[0] == "{":
            opened.append(match.start())
        elif match[0] == "}" and opened:
            closing[opened.pop()] = match.start()
    return closing
