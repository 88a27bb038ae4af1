"""Reads whole numbers that are written in English words."""

import re

_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_UNITS += " seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = dict(zip(f"{_UNITS} {_TENS}".split(), [*range(20), *range(20, 100, 10)], strict=True))
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}

_BELOW_100 = (
    rf"(?:(?:{_TENS.replace(' ', '|')})(?:[- ](?:{'|'.join(_UNITS.split()[1:10])})\b)?|{_UNITS.replace(' ', '|')})\b"
)
_GROUP = rf"{_BELOW_100}(?: hundred\b(?: (?:and )?{_BELOW_100})?)?"
_SCALE = rf" (?:{'|'.join(_SCALES)})\b"
NUMBER_IN_WORDS = rf"(?i:\b(?>(?:minus |negative )?{_GROUP}(?:{_SCALE},? (?:and )?{_GROUP}){{0,3}}(?:{_SCALE})?))"


def in_digits(text: str) -> str:
    """The text with the number that it begins with in digits: `twenty-one days` as `21 days`."""
    if not (match := re.match(NUMBER_IN_WORDS, text)):
        return text
    words = re.findall(r"[a-z]+", match[0].lower())
    total = 0
    group = 0
    for word in words:
        if word in _SCALES:
            total += group * _SCALES[word]
            group = 0
        else:
            group = group * 100 if word == "hundred" else group + _VALUES.get(word, 0)
    sign = "-" if words[0] in ("minus", "negative") else ""
    return f"{sign}{total + group}{text[match.end() :]}"
