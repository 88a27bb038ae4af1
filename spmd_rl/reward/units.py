"""Splits a unit from its value, and converts between units."""

import functools
import re
from decimal import Decimal
from typing import Any

from spmd_rl.reward.notation import PROSE, QUANTITY, TERM, UNIT, UPRIGHT

_TRAILING = re.compile(rf"(?:(?<=[\d}})\]])|(?<=\\pi)|(?<=[a-z])(?={UPRIGHT}))(\s?)\(?({UNIT})\)?\.?$")
_CHANGES_VALUE = r"or|not|but|maybe|perhaps|at (?:least|most)|and (?:above|below|up)|to the (?:\w+ )?power"
_CHANGES_VALUE += r"|to the (?:third|fourth|fifth)"
_REMARK = re.compile(rf"\s(?!{_CHANGES_VALUE}){PROSE}[A-Za-z\s.]{{0,60}}$")
# Outside \text{}, other words may be part of the answer.
_PLAIN_REMARK = r"\s(?:left(?: over)?|remaining|(?:in )?total|in all|altogether)\.?"
_CURRENCIES = {"$": "dollar", "€": "euro", "£": "pound", "¥": "yuan", "₹": "rupee"}
# Other short runs of letters are variables, though pint reads 2ab as attobarns.
_SYMBOL = (
    r"[kcdmnMG]?(?:[mgslLNJWVAKCFT]|Hz|Pa|eV|mol)|[hM]|ft|in|mi|yds?|lbs?|oz|[hy]rs?|[mk]ph|rpm|[KMGT]B|[ap]m|[AP]M"
)
_DIRECTION = r"north|south|east|west|leftward|\bright|\bup|down|increase|decrease|gain|profit|loss"
_DIRECTION += r"|counter(?=-?clock)|clockwise|higher|lower|above|below|absorbed|released"
# These words change the number before them, so it cannot stand without them.
_OPERATORS = r"squared|cubed|factorial|dozen|hal(?:f|ves)|(?:third|quarter|fourth|fifth|tenth)s?|k|bn"
_OPERATORS += r"|mil|mille|tausend|[Mm]io|тыс\w*|[千百]"
_DEFINITIONS = """
dollar = [dollars] = USD = 美元
cent = dollar / 100
euro = [euros] = EUR
yuan = [yuans] = 元 = 块 = yen
rupee = [rupees]
@alias meter = 米 = м = metro = mètre
@alias second = 秒 = segundo = seconde = sekunden
@alias minute = 分钟 = мин = minuto = minuten
@alias hour = 小时 = ч = hora = heure = stunde = stunden
@alias day = 天
@alias gram = 克 = gramo = gramm = gramme
@alias liter = 升 = litro
@alias degree = 度
@alias degree_Celsius = 摄氏度
@alias kilometer_per_hour = kmph
公里 = km = 千米 = км
厘米 = cm = см
公斤 = kg = 千克 = кг
"""


@functools.cache
def _registry() -> Any:
    import pint  # takes a second, which most data sets never need

    registry: Any = pint.UnitRegistry(on_redefinition="ignore")
    registry.load_definitions(_DEFINITIONS.splitlines())
    return registry


def split_unit(answer: str) -> tuple[str, str]:
    """The value and its unit, which is empty if there is none."""
    text = _REMARK.sub("", answer) if UPRIGHT in answer else re.sub(rf"^({QUANTITY}){_PLAIN_REMARK}$", r"\1", answer)
    if price := re.fullmatch(rf"(-?)\\?([$€£¥₹])\s?({TERM})(?:\s?/?{UNIT})?", text):
        return price[1] + price[3], _CURRENCIES[price[2]]
    match = _TRAILING.search(text)
    if not match or not _is_unit(text[: match.start()], match[1], match[2]):
        return (text if re.fullmatch(TERM, text) else answer), ""
    return text[: match.start()].strip(), match[2].removeprefix("\\").replace(UPRIGHT, " ")


def may_be_variables(answer: str) -> bool:
    """Whether its unit reads as well as algebra: 3m and 2mg do, and 3 m and 3cm do not."""
    return bool(re.search(r"(?:\d(?:[A-Za-z]|mg)|[\d}] (?:mg[hlLR]|kT))$", answer))


def _is_unit(value: str, gap: str, letters: str) -> bool:
    """Tells a unit from variables: 2 m is a length, but x + 2m and 2 m v are not."""
    words = re.findall(r"[^\W\d]+|[%°€]", letters.replace("\\cdot", " "))
    if "Ω" in letters or re.match(r"μ.", letters):
        return True
    if re.fullmatch(rf"{_OPERATORS}|[\u03b1-\u03c9].?", words[0]) or (words == ["M"] and not gap):
        return False
    if words[0] == "%" or not words[0].isascii():
        return True
    if gap == UPRIGHT:
        return len(words[0]) > 1 or bool(re.fullmatch(_SYMBOL, words[0]))
    if len(words[0]) > 2 and re.search(r"(?i)[aeiou]", words[0]) and (gap or _known(letters)):
        return True
    if gap and re.fullmatch(r"[-\d.,e:]+", value) and re.fullmatch(r"(?![a-cx-z]+$|[A-F]+$)\w{2,}", letters):
        return True
    is_after_number = re.fullmatch(rf"(?:.*=\s?)?(?:{TERM}\s|[-\d.,e]+)", value + gap)
    symbols = [word for index, word in enumerate(words) if index == 0 or len(word) < 3]
    return bool(is_after_number) and all(re.fullmatch(f"{_SYMBOL}|sq|cu", word) for word in symbols)


@functools.lru_cache(maxsize=1024)
def _known(unit: str) -> Any:
    """Pint's unit for the longest run of words that it knows, or None."""
    text = re.sub(r"[{}().]|\b(?:more|extra|full|whole)\b", "", unit.replace("€", "euro"))
    text = re.sub(r"\\cdot|\*|(?<=[a-z])-|(?<=\bN)(?=m\b)", " ", text)
    text = re.sub(r"(?:°|\bdeg(?:rees?)?)\s*+(?i:([CF])(?:elsius|ahrenheit)?)\b", lambda m: f"deg{m[1].upper()}", text)
    text = re.sub(r"[A-Z][a-z]{3,}|\b(?:[AP]M|K[mMgG]|CM)\b", lambda m: m[0].lower(), text)
    text = re.sub(r"(?<=μ)\s|\s(?=\^)|(?<=^[kM])\s(?=Ω)", "", text)
    words = re.sub(r"/|\bper\b|每", " / ", text).split()
    while words:
        # Everything after a slash divides, as in J/mol K.
        above, _, below = " ".join(words).partition("/")
        try:
            return _registry().parse_units(f"({above})/({below.replace('/', ' ')})" if below else above)
        except Exception:  # pint reports bad syntax by many types, its tokenizer's among them
            if len(words.pop()) == 1:
                break
    return None


def is_same_unit(first: str, second: str) -> bool:
    """Words that pint does not know, such as apples, are the same if they share a stem."""
    if first == second:
        return True
    units = _known(first), _known(second)
    if None in units:
        parts = zip(*(re.split(r"/|\bper\b", unit.casefold()) for unit in (first, second)), strict=False)
        return all(ours.strip() == theirs.strip() or _stems(ours) & _stems(theirs) for ours, theirs in parts)
    shorter, longer = sorted(map(str, units))
    # People say degrees for degrees Celsius, and dollars for dollars a day.
    return shorter == longer or (shorter in ("degree", *_CURRENCIES.values()) and longer.startswith(shorter))


def is_opposed(first: str, second: str) -> bool:
    """Whether the words after the two units point different ways, as in km north and km south."""
    ways = [re.findall(_DIRECTION, unit.casefold().replace("anti", "counter")) for unit in (first, second)]
    return all(ways) and ways[0] != ways[1]


def _stems(unit: str) -> set[str]:
    return {word.rstrip("es")[:4] for word in re.findall(r"[A-Za-z]{3,}|[^\x00-\x7f]{1,4}", unit)}


def convert(value: Decimal, unit: str, target: str) -> Decimal | None:
    """The value in the target unit, or None if that measures something else."""
    units = _known(unit), _known(target)
    try:
        # To pint an angle has no dimension, which would make 5 Hz equal 5 rad/s.
        if None in units or len({_registry().get_root_units(each)[1] for each in units}) > 1:
            return None
        return Decimal(repr(_registry().convert(float(value), *units)))
    except (TypeError, ValueError, ArithmeticError):
        return None
