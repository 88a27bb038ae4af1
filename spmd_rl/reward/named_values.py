"""Reads the names before values, as in `E_1 = 3` and `a=2, b=3`."""

import re

NAME = r"\s?\\?[^\W\d]+(?:_\{?\s?\w+\}?)?\s?"
# Such as P(X=2), \Delta H or v_{\max}.
LONG_NAME = r"(?:m?\\(?:Delta|angle|bar|hat|overline)\b\s?)?\{?\s?[A-Za-z]{1,3}\}?(?:_\{[^{}]*\}|_\w)?(?:\([^()]*\))?"
_DERIVATIVE = r"\\frac\{d\w\}\{d\w\}"
_SEPARATOR = r"[,;]\s?(?:and\b)?|\band\b"


def with_plain_name(text: str) -> str:
    """Renames one named value. math-verify takes some names, such as E_1, I and e, for constants."""
    name, _, value = text.partition("=")
    is_name = re.fullmatch(rf"(?:{NAME}|{LONG_NAME}|{_DERIVATIVE})\s?", name) and not re.search(r"\(.*[-+]", name)
    return f"w_{{0}}={value}" if is_name and text.count("=") == 1 else text


def paired_by_place(truth: str, answer: str) -> list[tuple[str, str]]:
    """The values in pairs, if one side names several and the other gives them in order. Else there are none."""
    if "=" not in answer:
        truths, answers = _named(truth), _in_order(answer)
    elif "=" not in truth and truth.startswith(("(", "\\left(")):
        truths, answers = _in_order(truth), _named(answer)
    else:
        return []
    return list(zip(truths, answers, strict=True)) if len(truths) == len(answers) else []


def _named(text: str) -> list[str]:
    """The values of different names. x_1 and x_2 are solutions, which have no order."""
    parts = [re.fullmatch(rf"({NAME})=([^=]+)", part.strip()) for part in re.split(_SEPARATOR, text.replace("$", ""))]
    values = {part[1].strip().partition("_")[0]: part[2].strip() for part in parts if part}
    if not 1 < len(values) == len(parts):
        return []
    has_usual_order = values.keys() <= set("xyz") or values.keys() <= set("abcd")
    return [values[name] for name in (sorted(values) if has_usual_order else values)]


def _in_order(text: str) -> list[str]:
    inside = re.fullmatch(r"(?:\\left)?\((.*?)(?:\\right)?\)", text)
    return [part.strip() for part in re.split(_SEPARATOR, inside[1] if inside else text)]
