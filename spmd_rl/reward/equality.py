"""Decides whether two answers are the same."""

import functools
import re
from dataclasses import replace
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from typing import Any

import math_verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from spmd_rl.reward import lookalikes
from spmd_rl.reward.named_values import LONG_NAME, NAME, paired_by_place, with_plain_name
from spmd_rl.reward.notation import QUANTITY, as_number, canonical, decimal_point
from spmd_rl.reward.number_words import NUMBER_IN_WORDS, in_digits
from spmd_rl.reward.units import convert, is_opposed, is_same_unit, may_be_variables, split_unit

_LONGEST = 1000  # characters; the LaTeX parser needs seconds for more
_ROUNDED_DIGITS = 5  # fewest significant digits that may stand for a value such as 1/3
_FLOAT_DIGITS = 15
_ARITHMETIC = Context(prec=40, Emax=MAX_EMAX, Emin=MIN_EMIN, traps=[])
# math-verify would divide all of its parts.
_RATIO = re.compile(r"(?!.*\b(?:or|and)\b)(?:[^=,]*+=)?+[^=,;:]++(?::[^=,;:]++){2,}")
_SET_BUILDER = re.compile(r"^(?:\\left)?\\\{\s?[a-z]\s?(?:\||:|\\mid\b)\s?([^=]*?)(?:\\right)?\\\}$")
_NO_VARIABLES = r"\\[A-Za-z]+|\d[eE][-+]?\d"
_LABEL = re.compile(r"^\s?(?:\([A-E]\)|[A-E][.)]\s)\s{0,2}(?=[-\d\\])")  # of a choice, before its value
_SOLUTIONS = re.compile(r"(\b([a-z])(?:_\{?\d\}?)?\s?=[^=,;]*?[\d}])(?:\s|\\\\|\\lor|\\vee)++(?=\2(?:_\{?\d\}?)?\s?=)")
_DECIMAL = r"(?<![\w.])\d+(?:\.\d+)?[eE][-+]?\d{1,3}(?![\d.])|(?<![\d.])\d*\.\d+"


def is_equal(truth: str, answer: str) -> bool:
    """Compares two answers in normal notation. A unit counts only where both give one."""
    if max(len(truth), len(answer)) > _LONGEST:
        return _bare(truth) == _bare(answer)
    truth, answer = (_SET_BUILDER.sub(r"\1", _with_solutions_listed(_undelimited(each))) for each in (truth, answer))
    if not _LABEL.match(truth):
        answer = _LABEL.sub("", answer)
    if re.fullmatch(NUMBER_IN_WORDS, truth):
        truth = in_digits(truth)
    if re.fullmatch(QUANTITY, truth):  # not against a title such as "One Piece"
        answer = in_digits(answer)
    if "\\approx" in answer and "\\approx" not in truth:
        return any(is_equal(truth, side) for side in _approximations(answer))
    if pairs := paired_by_place(truth, answer):
        return all(_is_same_quantity(*pair) for pair in pairs)
    truths, answers = map(_items, (truth, answer))
    if len(truths) == len(answers) > 1 and any(split_unit(item)[1] for item in truths + answers):
        return _is_same_list(truths, answers)
    return _is_same_quantity(truth, answer)


def is_rounding(exact: str, rounded: str) -> bool:
    """Whether the second is the first, to as many places as it has: 0.33 or 33% for 1/3."""
    if max(len(exact), len(rounded)) > _LONGEST:
        return False
    (value, unit), (short, short_unit) = split_unit(exact), split_unit(rounded)
    size = _size(value)
    number = as_number(short)
    if size and unit and short_unit and not is_same_unit(unit, short_unit):
        size = convert(size, unit, short_unit)
    elif size and short_unit == "%" and not unit:
        size = size.scaleb(2, _ARITHMETIC)
    if not (size and number) or len(number.as_tuple().digits) < 2:  # 2 is too far from 1.5
        return False
    return _ARITHMETIC.quantize(size, number) == number


def is_same_value(truth: str, answer: str, drop_units: bool = False) -> bool:
    """Compares numbers by relative size, words as words, and other maths by math-verify."""
    if not drop_units and lookalikes.differ(truth, answer):
        return False
    if _bare(truth) == _bare(answer):
        return True
    if re.fullmatch(r"[Nn]o|[^\W\d]{3}[\w ]*", truth):  # as a product of letters, a word would equal its anagrams
        return _bare(truth).casefold() == _bare(answer).casefold()
    if not drop_units and any(_RATIO.fullmatch(each) for each in (truth, answer)):
        return _is_same_ratio(truth, answer)
    numbers = as_number(truth), as_number(answer)
    if None not in numbers:
        return numbers[0] == numbers[1] or (_has_fraction(numbers) and _is_close(*numbers))
    sizes = _size(truth, drop_units), _size(answer, drop_units)
    if None not in sizes and ("=" not in truth or "=" not in answer):
        if not _is_close(*sizes):
            return False
        if re.search(_DECIMAL, f"{truth} {answer}"):
            return True
    return _verify(truth, answer, drop_units)


def _verify(truth: str, answer: str, drop_units: bool) -> bool:
    # math-verify takes a difference below 10^-precision for none.
    options = {"float_rounding": _decimal_places(f"{truth} {answer}"), "numeric_precision": 200}
    if not drop_units:
        options["allow_set_relation_comp"] = truth.startswith(("(", "[", "\\left"))  # (1, \infty) is x > 1
        truth, answer = _with_cases_apart(truth if "=" in answer else with_plain_name(truth), answer)
    return math_verify.verify(_parse(truth, drop_units), _parse(answer, drop_units), **options)


def _is_same_ratio(truth: str, answer: str) -> bool:
    truths, answers = (re.sub(r".*=|^\(([^()]*)\)$", r"\1", each).split(":") for each in (truth, answer))
    shares = ([rf"\frac{{{part}}}{{{parts[0]}}}" for part in parts[1:]] for parts in (truths, answers))
    return len(truths) == len(answers) <= 8 and all(map(is_same_value, *shares))


def _with_cases_apart(truth: str, answer: str) -> list[str]:
    """math-verify takes R for r. Where that would matter, the capital becomes a letter that neither has."""
    letters = [set(re.sub(_NO_VARIABLES, "", text)) for text in (truth, answer)]
    both = letters[0] | letters[1]
    twins = {each for own in letters for each in own if each.isupper() and each.lower() in own}
    twins |= {each for each in "MR" if {each, each.lower()} <= both and "=" not in truth}  # as physics has them
    unused = [each for each in "QWZUJKYPS" if not {each, each.lower()} & both]
    renamed = dict(zip(sorted(twins), unused, strict=False))
    return [re.sub(rf"{_NO_VARIABLES}|[A-Z]", lambda m: renamed.get(m[0], m[0]), text) for text in (truth, answer)]


def _with_solutions_listed(text: str) -> str:
    """x=1 x=2 is a list, and not a chain that ends in 2. If all are equal, they are the steps to one."""
    *steps, last = _SOLUTIONS.sub("\\1\0", text).split("\0")
    return last if len(steps) < 5 and all(is_same_value(last, step) for step in steps) else ", ".join([*steps, last])


def _has_fraction(numbers: tuple[Decimal | None, ...]) -> bool:
    return any(number and number != number.to_integral() for number in numbers)


def _undelimited(answer: str) -> str:
    return re.sub(r"^(?:\$+|\\[([])(.*?)(?:\$\$?|\\[])])$", r"\1", answer.strip()).strip().removesuffix(".")


def _bare(answer: str) -> str:
    answer = re.sub(r"(?<=[A-Za-z)])(?<!log)_(?:(\d)|\{(\d+)\})", r"\1\2", answer)  # H_2O is H2O
    answer = re.sub(r"^0(?=\d\s?:\s?\d\d)", "", answer)  # 05:00 is 5:00
    return re.sub(r"\s", "", re.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", answer)).strip("$")


def _approximations(answer: str) -> list[str]:
    r"""The values of `x \approx 2` or `\sqrt{2} \approx 1.41`. Sides that are far apart would be a hedge."""
    sides = [side.strip() for side in answer.split("\\approx") if side.strip() and not re.fullmatch(NAME, side)]
    if len(sides) > 1 and re.fullmatch(LONG_NAME, sides[0]):
        del sides[0]
    sizes = [_size(split_unit(side)[0]) for side in sides[:3]]
    known = [float(size) for size in sizes if size is not None]
    is_consistent = len(known) == len(sides) and all(abs(size - known[0]) <= 0.05 * abs(size) for size in known)
    return sides if is_consistent else sides[:1]


def _items(answer: str) -> list[str]:
    """The quantities of a plain list, such as `3 m and 4 m`."""
    is_list = re.fullmatch(r"(?:[\s,;]|and|or)*", re.sub(QUANTITY, "", answer))
    return re.findall(QUANTITY, answer)[:20] if is_list else []


def _is_same_list(truths: list[str], answers: list[str]) -> bool:
    """In any order, and each as often."""
    left = list(answers)
    for truth in truths:
        if (match := next((answer for answer in left if _is_same_quantity(truth, answer)), None)) is None:
            return False
        left.remove(match)
    return True


def _is_same_quantity(truth: str, answer: str) -> bool:
    true_value, true_unit = split_unit(truth)
    value, unit = split_unit(answer)
    if is_opposed(true_unit, unit) or lookalikes.are_left_and_right(truth, answer):
        return False
    if true_unit.lower() in ("am", "pm") and ":" in true_value + value:  # a time, and no ratio
        ours, theirs = (_bare(each).removesuffix(":00") for each in (true_value, value))
        return ours == theirs and unit.lower() in ("", true_unit.lower())
    are_lists = all(re.search(r",|\b(?:and|or)\b", each) for each in (true_value, value))  # as 1,2 and 2,1 are
    if not are_lists or true_unit or unit:
        true_value, value = map(decimal_point, (true_value, value))
    if true_unit and unit and not is_same_unit(true_unit, unit):
        size = _size(value)
        return size is not None and _is_close(_size(true_value), convert(size, unit, true_unit))
    if not unit and may_be_variables(truth):
        return is_same_value(truth, answer)
    if is_same_value(true_value, value):
        return True
    if bool(true_unit) == bool(unit):
        return False
    if (true_unit or unit).startswith("%"):
        percent, share = map(_size, (true_value, value) if true_unit else (value, true_value))
        return percent is not None and _is_close(percent.scaleb(-2, _ARITHMETIC), share)
    # What looked like a unit may be variables, as in 2mg and 2gm.
    return as_number(value if true_unit else true_value) is None and is_same_value(truth, answer)


def _is_close(first: Decimal | None, second: Decimal | None) -> bool:
    """Whether the numbers are equal, or one has endless digits and the other is its rounding."""
    if first is None or second is None or not (first.is_finite() and second.is_finite()):
        return False
    short, long = sorted((first, second), key=lambda number: len(number.normalize(_ARITHMETIC).as_tuple().digits))
    if len(long.normalize(_ARITHMETIC).as_tuple().digits) <= _FLOAT_DIGITS:
        return first == second
    digits = len(short.as_tuple().digits)
    places = min(digits, _FLOAT_DIGITS - 2) if digits >= _ROUNDED_DIGITS else _FLOAT_DIGITS - 2
    return _ARITHMETIC.abs(_ARITHMETIC.subtract(first, second)) <= Decimal(5).scaleb(
        long.adjusted() - places, _ARITHMETIC
    )


@functools.lru_cache(maxsize=64)
def _size(text: str, drop_units: bool = False) -> Decimal | None:
    """The value of a real constant, which may be given a name, to 30 digits."""
    text = re.sub(rf"^{NAME}=", "", text) if text.count("=") == 1 else text
    if (number := as_number(text)) is not None:
        return number
    try:
        value = timeout(1)(_parse(text, drop_units)[0].evalf)(30)
        return _ARITHMETIC.create_decimal(str(value)) if value.is_Float and "%" not in text else None
    except (Exception, TimeoutException):  # text, a set, or anything else that sympy cannot evaluate
        return None


def _decimal_places(text: str) -> int:
    """How many places math-verify must compare, so that small numbers inside a formula stay apart."""
    numbers = [Decimal(number) for number in re.findall(_DECIMAL, text)]
    digits = [min(max(len(number.as_tuple().digits), _ROUNDED_DIGITS), _FLOAT_DIGITS - 2) for number in numbers]
    return max([6, *(count - 1 - number.adjusted() for count, number in zip(digits, numbers, strict=True))])


@functools.lru_cache(maxsize=64)  # so that a text that times out does so once
def _parse(text: str, drop_units: bool) -> list[Any]:
    """Only as LaTeX: math-verify's other reader hands text to sympy's eval."""
    latex = re.sub(_DECIMAL, lambda match: canonical(match[0]), text.strip("$"))
    latex = re.sub(r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}", latex)  # 1 3/4
    latex = re.sub(r"\^(-\d+)", r"^{\1}", latex)
    latex = re.sub(r"\s", " ", latex).replace("°", "^\\circ").replace("Ω", "\\Omega ").replace("μ", "\\mu ")
    config = math_verify.LatexExtractionConfig(boxed_match_priority=0)
    config = replace(config, normalization_config=replace(config.normalization_config, units=drop_units))
    return math_verify.parse(f"\\boxed{{{latex}}}", [config], extraction_mode="first_match")
