"""Reads the letters of a multiple-choice answer."""

import re

from spmd_rl.reward.answers import marker_ends
from spmd_rl.reward.notation import ASIDE, OR

# What announces a letter, besides the markers of any answer.
_CUE = re.compile(
    r"\\(?:boxed|fbox)\s?\{|[选選]择?:?|\bso,? it is\b|\banswer(?: -|\s?=| (?:would|must|should) be\b)"
    r"|\b(?:option|choice|letter)(?: is\b:?|:(?= ?\S{1,3}$))"
    r"|\b(?<!not )(?<!n't )(?<!might )(?<!could )(?<!may )(?:choose|pick|select|go with)\b"
    r"|\b(?:corresponds to|matches|which is|so|thus|therefore),?(?= option| choice)"
    r"|(?=(?:\b(?:option|choice) |(?<![\w(]))\(?(?-i:[A-J])\)? is (?:the )?(?:correct|right|best|answer)\b)",
    re.IGNORECASE | re.MULTILINE,
)
# A lone "a", "A" or "I" before a word is English. A letter before an operator is a variable.
_LETTER = re.compile(
    r"\s*+(?i:(?:the |most )?(?:option|choice|letter|likely|clearly|probably|选项)\s?){0,2}"
    r"(?:[(\[]\s?([A-Ja-j])\s?[)\]]"
    r"|([A-Ja-j])(?=\)|[.,:](?!\w| [a-j]\b(?! \w))|\s?$|\s(?:or|and)\b)"
    r"|(?![AI] (?!is\b|because\b|since\b)[a-z])([A-J]{1,5})(?![a-zA-Z\d']|\(\w[,)]|\s?[+=^_]|\s?-\s?\w+$(?<![a-z]{2}))"
    r"(?! is (?!the|correct|right|best)))",
    re.MULTILINE,
)
# Further letters: after "or", right beside the first, or as the label of another option.
_OFFERED = re.compile(rf"(?:{OR}{ASIDE}|\bo\b)\s?\(?(?<![A-Za-z'])(?!I [a-z])([A-J]|[b-h])(?![\w'])")
_LISTED = re.compile(r"(?:[ ,;/&和]|\band\b)*+\(?([A-J])(?![\w']| [a-z]++(?<! and)(?<! or))\)?")
_LABELLED = re.compile(r"(?:(?<![\w°])(?<!\w\()([A-J])\)|^([A-J])(?:[.:] |$))(?! ?is\b)", re.MULTILINE)
# A letter that nothing announces must open or close the response.
_OPENING = re.compile(r"(?=(?:Option )?\(?[A-Ja-j](?:[).,\n]| or |$))")
_CLOSING = re.compile(r"(?:\bis|'s) (?=\(?[A-J]\)?[.!]?$)|\n(?=\(?[A-J](?:[).:]|\n|$))")
_SIDE_BY_SIDE = 20  # characters
_REMARK = re.compile(r"\n\n|\b(?:because|since|not|while|whereas|rather|unlike)\b|\nExpla")

# "B. Paris", but neither "E. coli" nor "B. F. Skinner".
_OPTION = re.compile(r"([A-J])(?::|\.(?! [a-z]| [A-Z]\.)) (.+)")


def expected_choice(truth: str) -> str | None:
    """The letters of a ground truth such as `B`, `(B)`, `B) 12 apples`, `B. Paris` or `A, C`."""
    if option := _OPTION.fullmatch(truth):
        return option[1]
    if match := re.fullmatch(r"(?:Option )?\(?([A-Ja-j])[).]?|\(?([A-J])\)\s.*", truth):
        return (match[1] or match[2]).upper()
    letters = re.sub(r",\s?| and ", "", truth)
    return letters if re.fullmatch(r"A?B?C?D?E?F?G?H?", letters) and letters else None


def names_another(truth: str, text: str) -> bool:
    """Whether the response ends in the truth's letter with other words after it. `J. Doe` is not `J. Smith`."""
    if not (option := _OPTION.fullmatch(truth)):
        return False
    named = re.search(rf"\b{option[1]}[.:] ((?:\S+ ){{0,2}}\S+)$", text.strip())
    return bool(named and re.sub(r"\W", "", option[2]).casefold() not in re.sub(r"\W", "", named[1]).casefold())


def stated_choice(text: str) -> str | None:
    """The letters last chosen, in alphabetical order. A hedge such as "A or C" has a `?` among them."""
    text = re.sub(r'[*$"]|\\[][()]|</answer>', "", text).strip()
    lists_options = "\nB:" in text
    cues = [end for end in marker_ends(text) if not (lists_options and text.endswith("A:", 0, end))]
    chosen = ""
    later = len(text)
    for start in sorted(cues + [cue.end() for cue in _CUE.finditer(text)], reverse=True):
        # Answers side by side are a hedge, while one that follows more reasoning replaces those before.
        if chosen and later - start > _SIDE_BY_SIDE:
            break
        if letters := _letters(text, start):
            chosen += letters
            later = start
    if not chosen and (unmarked := _OPENING.match(text) or _CLOSING.search(text)):
        chosen = _letters(text, unmarked.end()) + "".join(re.findall(r"(?m)^\(?([A-J])[).]", text[unmarked.end() :]))
    return "".join(sorted(set(chosen.upper()))) or None


def _letters(whole: str, start: int) -> str:
    """The letter that stands at `start`, and those offered with it."""
    text = re.sub(r"[{}]", "", whole[start : start + 300])
    if not (first := _LETTER.match(text)):
        return ""
    letters = first[1] or first[2] or first[3]
    rest = _REMARK.split(text[first.end() :])[0]
    position = 0
    while listed := _LISTED.match(rest, position):
        letters += listed[1]
        position = listed.end()
    if offered := set("".join(_OFFERED.findall(rest)).upper()) - set(letters.upper()):
        return f"{letters}?{''.join(offered)}"
    return letters + "".join(a or b for a, b in _LABELLED.findall(rest))
