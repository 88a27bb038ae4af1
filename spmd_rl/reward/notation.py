"""Rewrites the many ways to type maths as plain LaTeX, and reads numbers and the units after them."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

# Stands where `\text{` stood: letters after it are upright, so they are a unit rather than variables.
UPRIGHT = "\N{THIN SPACE}"

_DIGITS = r"(?:[1-9]\d{0,2}(?:(?:,\d{3}){1,20}|(?: \d{3}){1,7})(?!\d)|\d++)(?:\.\d++)?|\.\d++"
_NUMBER = rf"(?:-\\?\$?|\\?\$-?)?(?:{_DIGITS})(?:[eE][-+]?\d{{1,3}}(?!\d))?"
_BRACED = r"\{(?:[^{}]|\{[^{}]{0,80}\}){0,80}+\}"
_SYMBOLIC = rf"\\[dt]?frac(?:\d\d|{_BRACED}{_BRACED})|\\sqrt(?:\[\d\])?(?:\d|{_BRACED})|\\pi\b"
# One term without variables, such as 1,250, 1 3/4 or 2\sqrt{3}.
TERM = (
    rf"(?>(?:[€£¥₹] ?)?(?:\d++,\d\d?(?![\d,])|0,\d++|{_NUMBER}|-?(?:{_SYMBOLIC}))"
    rf"(?: ?(?:{_SYMBOLIC})|(?: \d++| )?/ ?(?:\d++(?:\.\d++)?|{_SYMBOLIC})|\^(?:-?\d++|{_BRACED})){{0,6}})"
)
# Words that follow a number and are no unit.
PROSE = (
    r"(?:is|are|was|were|will|in(?=\s+\w)|of|the|to|for|and|or|but|not|so|as|at|on|by|with|from|an?(?=\s+\w)|if"
    r"|because|since|which|that|when|after|each|every|total|left|remain\w*|altogether|overall|maybe|perhaps|[a-z]+ly)\b"
)
_GAP = r"[^\S\n]{0,3}"
_UNIT_WORD = rf"(?!{PROSE})(?:\\?%|[°€]|[^\W\d_或和ぁ-ん]{{1,20}}+)(?:\s?\^(?:-?\d|\{{-?\d\}}))?"
# What may be a unit. Whether it is one, or is variables, is decided in `units`.
UNIT = rf"(?>{_UNIT_WORD}(?:{_GAP}(?:(?:[/*-]|\\cdot){_GAP}\(?)?{_UNIT_WORD}){{0,5}})"
QUANTITY = rf"{TERM}(?:{_GAP}{UNIT})?+"
# What offers another answer, and the few words that may stand before that: "or, if they round up, 13".
OR = (
    r"(?i:\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|if not|(?:could|might|may)(?: also| well)? be"
    r"|oder|ou|или)\b|(?<=[,(])\s?probably\b|或者?是?|または)"
)
ASIDE = r"(?:[ ,(*]|\\approx\b|[^\W\d]++){0,14}?"

_SYMBOLS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "-")
    | dict.fromkeys("\N{FRACTION SLASH}\N{DIVISION SLASH}", "/")
    | dict.fromkeys("\N{MULTIPLICATION SIGN}✕", r"\times ")
    | dict.fromkeys("·⋅∙", r"\cdot ")
    | {"\N{ARABIC DECIMAL SEPARATOR}": ".", "\N{ARABIC THOUSANDS SEPARATOR}": ",", "٪": "%", "。": ". ", "、": ", "}
    | {"÷": r"\div ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∈": r"\in "}
    | {"π": r"\pi ", "∞": r"\infty ", "\N{UNION}": r"\cup ", "∩": r"\cap ", "∅": r"\emptyset "}
    | {"√": r"\sqrt ", "∛": r"\sqrt[3] ", "∜": r"\sqrt[4] "}
)
_MAGNITUDES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8}
_MAGNITUDES |= {"millions": 6, "millionen": 6, "millones": 6, "млн": 6, "萬": 4, "億": 8}
_MAGNITUDES |= {"billions": 9, "milliarden": 9, "milliards": 9, "млрд": 9, "millón": 6, "百万": 6, "千万": 7}
_MAGNITUDES |= {"lakh": 5, "lakhs": 5, "crore": 7, "crores": 7}
_TIMES_TEN = r"\s?(?:\\times|\\cdot|[x*])\s?10\s?\^\s?(?:[{(]\s?([-+]?\d{1,3})\s?[})]|([-+]?\d{1,3})(?!\d))"
_MEASURE = r"(\d\s?[^\s\d.,][^\s.,]{0,11}\s)"  # a number's end, and its unit
_ALONE = r"(?<![A-Za-z\d.,/^_])"


def _compatible(text: str) -> str:
    return unicodedata.normalize("NFKC", text)


def _scaled(match: re.Match[str]) -> str:
    number = Decimal(re.sub(r"[, ]", "", decimal_point(match[1])))
    return f"{number.scaleb(_MAGNITUDES[match[2].casefold()]):f}"


def _repeating(match: re.Match[str]) -> str:
    whole, fixed, period = match.groups()
    return rf"\frac{{{int(whole + fixed + period) - int(whole + fixed)}}}{{{'9' * len(period)}{'0' * len(fixed)}}}"


# NFKC would turn x² into x2 and 1½ into 11/2, so these come before it.
_BEFORE_NFKC: list[Any] = [
    (r"[⁰¹²³⁴-⁹⁺⁻ⁿ]+", lambda m: f"^{{{_compatible(m[0])}}}"),
    (r"[₀-₉]+", lambda m: f"_{{{_compatible(m[0])}}}"),
    (r"[¼-¾⅐-⅞]", lambda m: r"\frac{{{}}}{{{}}}".format(*_compatible(m[0]).split("\N{FRACTION SLASH}"))),
    (r"[º˚]", "°"),
    (r"\N{FULLWIDTH COMMA}(?!\d{3}(?!\d))", ", "),
]
_AFTER_NFKC: list[Any] = [
    # Digits and their separators.
    (r"(?![0-9])\d", lambda m: str(int(m[0]))),
    (r"(?<=\d)(?:\{,\}|,\\!\s?|\\,)(?=\d{3}(?!\d))", ","),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?<![\d.,])(\d{1,3}(?:\.\d{3}){1,5}),(\d\d?)(?!\d)", lambda m: f"{m[1].replace('.', '')}.{m[2]}"),
    (r"(?<![\d.,])[1-9]\d{0,2}(?:\.\d{3}){2,5}(?!\.?\d)", lambda m: m[0].replace(".", "")),
    (r"(?<![\d.])(\d{1,20})\.(\d{0,20})\\overline\{(\d{1,20})\}", _repeating),
    # LaTeX's spaces, fonts and layout, and the symbols of units.
    (r"\\\\|\\(?:[,;: !]|q?quad\b|displaystyle\b|rm\b)|~", lambda m: m[0] if m[0] == "\\\\" else " "),
    (r"\^\s?(?:\\circ|\{\\circ\})|\\(?:text)?degree\b", "°"),
    (r"\\(?:text)?color\{\w+\}(?=\{)", r"\\bm"),
    (r"\\color\{\w+\}\s?", ""),
    (r"\\(?:boldsymbol|bm)\s?\{((?:[^{}]|\{[^{}]*+\})*+)\}", r"\1"),
    (r"\\(?:text(?:bf|rm|it|normal)?|math(?:rm|bf)|mbox|ce)\s?\{((?:[^{}]|\{[^{}]*+\})*+)\}", rf"{UPRIGHT}\1"),
    (r"(?i)(?<=\\boxed\{)\s?(?:(?:final )?answer:|approximately\b)\s*+", ""),
    (r"(?<=\\boxed\{)\*\*([^*{}]++)\*\*", r"\1"),
    (r"\s{0,2}\(approx(?:imately|\.)?\)", ""),
    (r"\\Omega\b", "Ω"),
    (r"\\varnothing\b", r"\\emptyset"),
    (r"\^\{(?:\s?\\prime){1,3}\}|\^\\prime\b", lambda m: "'" * m[0].count("prime")),
    (r"\\AA\b", "Å"),
    (r"([MLR])_\{?\\odot\b\}?", rf"{UPRIGHT}\1sun"),
    (r"(?<=[a-z]s) an hour\b", " per hour"),
    (r"\\(?:begin|end)\{align(?:ed|\*)?\}|(?:\\\\\s*+)?&(?==)", ""),
    (r"\b(sq|cu)\. ?", r"\1 "),
    (r"(?i)\b([ap])\.m\b\.?", r"\1m"),
    (r"\\mu\b\s*+(?=[mgsLlFCAVWJHT]\b|mol\b)", "μ"),
    (r"\s{2,}", lambda m: "\n" * min(m[0].count("\n"), 2) or max(m[0])),
    (r"(?<=\d)(?:\s?(?:st|nd|rd|th)\b|\^\{\s?(?:st|nd|rd|th)\})", ""),
    # Maths as it is typed in plain text.
    (r"(?<![\\A-Za-z])(?:(?:sqrt|sin|cos|tan|log|ln)(?=\s?[(\d]|\s[a-z]\b)|pi\b)", r"\\\g<0>"),
    (r"(\\sqrt(?:\[\d\])?)(?: (\d++(?:\.\d++)?|[a-z]\b)| ?\(((?:[^()]|\([^()]*+\))*+)\))", r"\1{\2\3}"),
    (r"(?<=[\da-z)])\*\*(?=\d|-\d|\()(?![^*\n]{0,40}\*\*(?![\d(-]))", "^"),
    (rf"{_ALONE}(\d++(?:[.,]\d++)?){_TIMES_TEN}", lambda m: f"{decimal_point(m[1])}e{m[2] or m[3]}"),
    # Words that change a number.
    (rf"(?i){_ALONE}(\d++,\d\d?(?!\d)|{_DIGITS})\s?(?a:({'|'.join(_MAGNITUDES)})(?![a-z]))", _scaled),
    (r"(?<=\d)\s?(?:per ?cent|Prozent|por ciento|pour cent)\b", "%"),
    (r"百分之(\d++(?:\.\d++)?)", r"\1%"),
    (r"(?:\b(?:negative|minus(?:(?<=is minus)|(?<=[:#] minus))) |负)(?=\d)", "-"),
    (rf"{_ALONE}(\d++(?:\.\d++)?(?: degrees|°[CF]?)?) below zero\b", r"-\1"),
    (r"(?<=\d) and a half\b", " 1/2"),
    # A direction becomes one word of the unit. A bare "left" usually means what remains.
    (rf"{_MEASURE}(?:to|towards?) the (left|right)\b", r"\1\2ward"),
    (rf"{_MEASURE}(?:to|towards?) the (?=north|south|east|west)", r"\1"),
    (r"(\d\s?(?:k?N|m/s(?:\^\{?2\}?)?)\s)left\b", r"\1leftward"),
]


def normalize(text: str) -> str:
    """The text with Unicode maths as LaTeX, ASCII digits, powers of ten as 1.5e3, and no font commands."""
    text = _compatible(_rewrite(text, _BEFORE_NFKC)).translate(_SYMBOLS)
    return _rewrite(text, _AFTER_NFKC)


def _rewrite(text: str, rules: list[Any]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def decimal_point(text: str) -> str:
    """3,5 as 3.5. Any other text stays as it is, and so does 3,500."""
    return text.replace(",", ".") if re.fullmatch(r"-?(?:\d+,(?:\d\d?|\d{4,})|0,\d+)", text) else text


def as_number(text: str) -> Decimal | None:
    bare = re.sub(r"\\[!,]|\\?%$|\.$", "", text.strip().replace("{,}", ",")).removeprefix("+")
    bare = re.sub(r"\s", " ", bare)
    return Decimal(re.sub(r"[\\$, ]", "", bare)) or Decimal(0) if re.fullmatch(_NUMBER, bare) else None


def canonical(answer: str) -> str:
    """One spelling for a plain number, so that $1,250.00 and 1250 are the same vote."""
    number = as_number(answer)
    if number is None:
        return answer.replace(UPRIGHT, " ").strip()
    digits = f"{number:f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits
