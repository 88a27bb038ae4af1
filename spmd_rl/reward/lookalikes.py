"""Tells apart answers that math-verify would read as equal algebra: dates, times, chemical formulas and the like."""

import re

from spmd_rl.reward.notation import as_number

_CLOCK = re.compile(r"\d\d?(?::[0-5]\d){1,2}")
_FINITE_SET = re.compile(r"(?:\\left)?\\\{[^|:<>(),]++(?:,[^|:<>(),]++)++(?<=\\\})")
_POINT_OR_RANGE = re.compile(r"(?:\\left)?\([^()]*+\)|[^{}<]*+<.*")
_PRIMED = re.compile(r"(?<![A-Za-z]{2})(?<!')[A-Za-z]'++(?![a-z]\b|[A-Za-z]{3})")  # and no apostrophe
_INEQUALITY = r"[<>]|\\[lg]eq?\b"
# Such as H2O, e4, 0x1F, IV or Ca(OH)2.
_CODE = re.compile(r"(?=.*[A-Za-z]\d)[A-Za-z\d]+|[IVX]{2,}|(?=.*\)\d)(?:[A-Z][a-z]?|[\d()])+")
# Numbers with no arithmetic between them, such as 2024-03-05, 3/5/2024, 1 2 3, 7 remainder 2 or 30°15'.
_SERIES = re.compile(r"""\d++([-/.])\d++(?:\1\d++)++|\d++-\d++|\d++(?:(?:[\s°'"]|[^\W\d_])++\d++)++['"]?""")


def differ(truth: str, answer: str) -> bool:
    """Whether their notation alone shows that they are not the same. False decides nothing."""
    rules = [_in_base, _as_set_and_point, _as_times, _as_codes, _as_series]
    rules += [_in_repeats, _in_order, _in_conjunction, _in_primes]
    return any(rule(truth.strip(), answer.strip()) for rule in rules)


def are_left_and_right(truth: str, answer: str) -> bool:
    """Only beside "right" is "left" surely a direction, and not what remains."""
    sides = [set(re.findall(r"\s(left|right)(?:ward)?\b", text)) for text in (truth, answer)]
    return sides in ([{"left"}, {"right"}], [{"right"}, {"left"}])


def _in_base(truth: str, answer: str) -> bool:
    """As 40_8 and 40_9 do."""
    both = f"{truth} {answer}"
    bases = set(re.findall(r"(?<=\d)_\{?(\d+)\}?(?= |$)", both))
    return len(bases) > 1 and bool(re.fullmatch(r"[\d_{} ]+", both))


def _as_set_and_point(truth: str, answer: str) -> bool:
    return any(_FINITE_SET.fullmatch(a) and _POINT_OR_RANGE.fullmatch(b) for a, b in ((truth, answer), (answer, truth)))


def _as_times(truth: str, answer: str) -> bool:
    """As ratios, 4:30 and 2:15 would be equal."""
    truth, answer = ("".join(text.rpartition("=")[2].split()) for text in (truth, answer))
    is_time = _CLOCK.fullmatch(truth) and (_CLOCK.fullmatch(answer) or ":0" in truth)
    return bool(is_time) and truth.lstrip("0") != answer.lstrip("0")


def _as_codes(truth: str, answer: str) -> bool:
    if not _CODE.fullmatch(truth) or _is_number_or_list(truth):
        return False
    ours, theirs = (re.sub(r"[\s_{}()]", "", text.rpartition("=")[2]).casefold() for text in (truth, answer))
    return ours != theirs


def _as_series(truth: str, answer: str) -> bool:
    if not _SERIES.fullmatch(truth) or _is_number_or_list(truth):
        return False
    ours, theirs = ([number.lstrip("0") for number in re.findall(r"\d+", text)] for text in (truth, answer))
    return ours != theirs


def _is_number_or_list(truth: str) -> bool:
    return as_number(truth) is not None or bool(re.search(r"(?<![a-z])(?:and|or)(?![a-z])", truth))


def _in_repeats(truth: str, answer: str) -> bool:
    """As sets, 1,2,2 and 1,1,2 would be equal."""
    ours, theirs = (sorted(map(str.strip, text.split(","))) for text in (truth, answer))
    return len(ours) == len(theirs) and set(ours) == set(theirs) and ours != theirs


def _in_order(truth: str, answer: str) -> bool:
    """Letters that a ground truth lists out of the alphabet's order are a ranking, and no set."""
    ours, theirs = (re.findall("[A-Z]", text) for text in (truth, answer))
    return bool(re.fullmatch(r"[A-Z](?:,\s?[A-Z]){2,}", truth)) and sorted(ours) != ours != theirs


def _in_conjunction(truth: str, answer: str) -> bool:
    """As x<1 or x>3 and x<1 and x>3 do. math-verify reads both as a list."""
    words = [set(re.findall(r"\b(?:and|or)\b", text)) for text in (truth, answer) if re.search(_INEQUALITY, text)]
    return words in ([{"or"}, {"and"}], [{"and"}, {"or"}])


def _in_primes(truth: str, answer: str) -> bool:
    """math-verify drops the marks of a derivative. Those of a name, as in v'=2, do not count, but for y's."""
    name = r"^(?!y)\w'*\s?=" if "=" in truth and "=" in answer else "^.*="
    ours, theirs = (set(_PRIMED.findall(re.sub(name, "", text))) for text in (truth, answer))
    return ours != theirs
