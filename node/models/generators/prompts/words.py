"""Splits text into words, and says what each one does in a sentence."""

import re
import unicodedata
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from peerloom.node.models.generators.prompts import english

SURE = 0.9  # The least `likeness` in which the sentence encoder has no part.

_WORD = re.compile(r"(?:(?<![\w.])-)?\d+(?:\.\d+)?|[^\W\d_]+(?:'[^\W\d_]+)?|(?<=\d)[-+]|[<>]=|\n|[^\w\s\"'“”:=_-]")
_PLURAL = re.compile(r"(?:(?<=x)|(?<=[cs]h|ss))es$|(?<=\w\w[^s'])s$")
_SUFFIXES = ("'s", "ing", "ed", "est", "er", "ly", "en", "ish", "ous", "y", "al", "e")


class Role(Enum):
    STOP = auto()  # Ends a clause.
    JOIN = auto()  # Ends a segment of a clause.
    LINK = auto()  # Ends a noun phrase.
    FILLER = auto()
    NEGATION = auto()
    DEGREE = auto()
    NUMBER = auto()
    CONTENT = auto()


@dataclass(eq=False)
class Word:
    stem: str
    typed: tuple[str, ...]  # What the person wrote for it.
    place: int = 0  # Where they wrote it.
    role: Role = Role.CONTENT
    like: str = ""  # A known word that means about the same, if this one is not known.
    degrees: dict[str, list[int]] = field(default_factory=dict)  # Its levels, on each of its scales.
    span: tuple[float, float] = (0, 0)  # A number's least and greatest value.
    is_guessed: bool = False  # Whether it has a meaning only through the sentence encoder.
    is_used: bool = False


def stem_of(word: str) -> str:
    return _PLURAL.sub("", re.sub(r"(?<=\w\w)ies?$", "y", word))


def split(text: str) -> list[Word]:
    plain = unicodedata.normalize("NFKC", text).casefold().replace("’", "'").replace("–", "-")
    return [Word(stem_of(word), (word,), place) for place, word in enumerate(_WORD.findall(plain))]


def stems(text: str) -> tuple[str, ...]:
    return tuple(word.stem for word in split(text))


def roots(stem: str) -> Iterator[str]:
    """The stem, and the words that it may be made from: "hooded" from "hood", and "bigger" from "big"."""
    yield stem
    for suffix in _SUFFIXES:
        if stem.endswith(suffix) and len(root := stem.removesuffix(suffix)) > 2:
            yield from (root, f"{root}e", re.sub(r"(.)\1$", r"\1", root), re.sub("i$", "y", root))


def first_known(stem: str, known: Container[str]) -> str:
    return next((root for root in roots(stem) if root in known), "")


def places(run: tuple[str, ...], words: list[Word]) -> list[int]:
    """Where the stems of `run` occur in a row, with no overlap, last first."""
    found: list[int] = []
    for start, word in enumerate(words):
        is_free = word.stem == run[0] and (not found or start >= found[-1] + len(run))
        if is_free and tuple(each.stem for each in words[start : start + len(run)]) == run:
            found.append(start)
    return found[::-1]


def rewrite(words: list[Word], said: tuple[str, ...], meant: tuple[str, ...]) -> None:
    for start in places(said, words):
        run = words[start : start + len(said)]
        words[start : start + len(said)] = [Word(stem, typed(run), run[0].place) for stem in meant]


def typed(words: Iterable[Word]) -> tuple[str, ...]:
    """What was written for these words. Several of them may stand for one that was written."""
    return tuple(each for run in {word.place: word.typed for word in words}.values() for each in run)


def quoted(words: Sequence[Word], prompt: Sequence[str]) -> str:
    """The stretch of the prompt's words from the first of these to the last."""
    stretch = prompt[min(word.place for word in words) : max(word.place + len(word.typed) for word in words)]
    return '"' + " ".join(stretch) + '"'


def _degrees() -> dict[str, dict[str, list[int]]]:
    found = {stem: {"amount": [english.NONE]} for stem in stems(english.NOTHING)}
    for scale, lists in english.SCALES.items():
        for level, listed in enumerate(lists, english.LOW):
            for stem in stems(listed):
                found.setdefault(stem, {}).setdefault(scale, []).append(level)
    return found


DEGREES = _degrees()
KINDS = [stems(line) for line in (english.COLOURS + english.THINGS).splitlines() if line.strip()]
ALIKE = {stem: frozenset(each for kind in KINDS if stem in kind for each in kind) for kind in KINDS for stem in kind}
ALIKE |= {stem: ALIKE[stem] | {*stems(kinds)} for thing, kinds in english.EXAMPLES.items() for stem in ALIKE[thing]}
COLOURS, ARTICLES, DETERMINERS, QUANTITY_NOUNS = (
    frozenset(stems(listed))
    for listed in (english.COLOURS, english.ARTICLES, english.DETERMINERS, english.QUANTITY_NOUNS)
)
ROLES = {
    stem: role
    for role, listed in (
        (Role.FILLER, f"{english.FILLERS} {english.GLUE} {english.ARTICLES} {english.QUANTITY_NOUNS}"),
        (Role.STOP, f"{english.STOPS} \n"),
        (Role.JOIN, english.JOINS),
        (Role.LINK, english.LINKS),
        (Role.NEGATION, f"{english.DETERMINERS} {english.NEGATIONS}"),
    )
    for stem in stems(listed if role is Role.STOP else " ".join(listed.split()))
} | dict.fromkeys(DEGREES, Role.DEGREE)


def likeness(word: Word, stem: str) -> float:
    """How surely `word` stands for `stem`: as itself, by the lists of English, or by the sentence encoder."""
    for known, weight in ((word.stem, 1.0), (word.like, 0.7)):
        if known == stem or known in ALIKE.get(stem, ()):
            return weight if known == stem else SURE * weight
    return 0.0
