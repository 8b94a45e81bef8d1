"""Finds numbers in a prompt, in digits or in words, with their bounds: "at least 5", "under twenty", "2 to 4"."""

import math
import re

from peerloom.node.models.generators.prompts import english
from peerloom.node.models.generators.prompts.words import DEGREES, Role, Word, first_known, typed

_NUMERAL = re.compile(r"-?\d+(?:\.\d+)?")
_VALUES = {name: value for value, name in enumerate(english.UNITS.split())} | english.MULTIPLES
_VALUES |= {name: 10 * tens for tens, name in enumerate(english.TENS.split(), 2)}
# Each pattern is matched against the words in a row. N is a number, and MORE and LESS are words such as "longer".
_BOUNDS = [
    (re.compile(rf"(?<!\S)(?:{pattern})(?!\S)"), bound)
    for pattern, bound in (
        (r"between N and N|(?:from )?N (?:to|-|or) N", "between"),
        (
            r"at least N|(?:no|not) LESS than N|minimum (?:of )?N|>= N|N \+|N(?: \S+)? (?:or MORE|min|minimum)",
            "at least",
        ),
        (
            r"(?:at most|max|maximum(?: of)?|(?:no|not) MORE than|up to|<=) N|N(?: \S+)? (?:or LESS|max|maximum)",
            "at most",
        ),
        (r"(?:MORE than|over|above|>) N", "above"),
        (r"(?:LESS than|under|below|<) N", "below"),
        (r"(?:around )?N", "about"),
    )
]


def find_numbers(words: list[Word]) -> None:
    """Replace each number and the words of its bounds by one word. Words that are in use stay as they are."""
    _join_numerals(words)
    for pattern, bound in _BOUNDS:
        text = " ".join(map(_sign, words))
        for match in reversed(list(pattern.finditer(text))):
            start = text.count(" ", 0, match.start())
            run = words[start : start + match[0].count(" ") + 1]
            values = [float(word.stem) for word in run if _sign(word) == "N"]
            noun = (
                run[1:2] if re.fullmatch(r"N (?!or |to |- )\S+ (or \w+|m\w+)", match[0]) else []
            )  # As in "ten pushes or fewer".
            said = typed(word for word in run if word not in noun)
            number = Word("#", said, run[0].place, Role.NUMBER, span=_span(bound, min(values), max(values)))
            words[start : start + len(run)] = [number, *noun]


def _span(bound: str, low: float, high: float) -> tuple[float, float]:
    return {
        "at least": (low, math.inf),
        "at most": (-math.inf, high),
        "above": (math.nextafter(low, math.inf), math.inf),
        "below": (-math.inf, math.nextafter(high, -math.inf)),
    }.get(bound, (low, high))


def _sign(word: Word) -> str:
    if word.is_used or word.stem == "\n":
        return "#"
    if _NUMERAL.fullmatch(word.stem):
        return "N"
    if word.stem in ("more", "less") or (word.stem.endswith("er") and first_known(word.stem, DEGREES)):
        levels = next(iter(DEGREES[first_known(word.stem, DEGREES)].values()))
        return "MORE" if english.HIGH in levels else "LESS"
    return word.stem


def _join_numerals(words: list[Word]) -> None:
    """Write "twenty four" as 24 and "two dozen" as 24. "Dozens" is no number."""
    joined: list[Word] = []
    for word in words:
        name = "" if word.is_used or word.typed[-1].endswith("s") else word.stem
        before = float(joined[-1].stem) if joined and _sign(joined[-1]) == "N" else 0
        value = _VALUES.get(name)
        if value is not None:
            is_sum = (value < 10 and before >= 20 and not before % 10) or (value < 100 <= before and not before % 100)
            if before and (is_sum or name in english.MULTIPLES):
                first, total = joined.pop(), before * value if name in english.MULTIPLES else before + value
                word = Word(f"{total:.0f}", typed([first, word]), first.place)
            else:
                word.stem = str(value)
        joined.append(word)
    words[:] = joined
