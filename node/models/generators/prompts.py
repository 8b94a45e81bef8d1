"""Finds in free text the phrases that the game's judge uses, and the words that belong to none.

Letter case, plurals and filler words do not matter. A phrase's words may come in any order within one clause, so
"the path is long" asks for "long path". Every other word is reported, known to the model or not.
"""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from peerloom.netflow.base.errors import UsageError

PROMPT_LENGTH_MAX = 1000
PROMPT_PHRASES_MAX = 8

_WORD = re.compile(r"\w+(?:['’]\w+)?|[^\w\s\"'’“”:=_-]")
_PLURAL = re.compile(r"(?:(?<=x)|(?<=[cs]h|ss))es$|(?<=\w\w[^s])s$")
_NEGATION = re.compile(r"no|not|never|without|avoid|dont|\w+n['’]t")
_BREAKS = frozenset([*",.;!?/&+()", "and", "with", "but"])
_FILLERS = frozenset(
    re.findall(
        r"\w+",
        "a an the of is are be it that there has have should i me want please make create generate give level map",
    )
)


class Reading(NamedTuple):
    phrases: tuple[str, ...]
    unknown_words: tuple[str, ...]


class _Word(NamedTuple):
    stem: str
    typed: tuple[str, ...]  # What the person wrote for it.
    phrase: str = ""  # Set where it stands for a whole phrase.


def _words(text: str) -> list[_Word]:
    typed = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    return [_Word(_PLURAL.sub("", re.sub(r"(?<=\w\w)ies$", "y", word)), (word,)) for word in typed]


def _stems(words: Iterable[_Word]) -> tuple[str, ...]:
    return tuple(word.stem for word in words)


def _typed(words: Iterable[_Word]) -> tuple[str, ...]:
    return tuple(each for word in words for each in word.typed)


class PromptReader:
    def __init__(self, phrases: Sequence[str], synonyms: Mapping[str, str]) -> None:
        stems = ((_stems(_words(phrase)), phrase) for phrase in phrases)
        self._phrases = sorted((each for each in stems if each[0]), key=lambda each: -len(each[0]))
        meanings = ((_stems(_words(said)), _stems(_words(meant))) for said, meant in synonyms.items())
        # The shortest come first, so that "add monsters" becomes "add enemies", which may have a meaning of its own.
        self._synonyms = sorted((each for each in meanings if each[0]), key=lambda each: len(each[0]))

    def read(self, prompt: str) -> Reading:
        if not isinstance(prompt, str) or len(prompt) > PROMPT_LENGTH_MAX:
            raise UsageError(f"a prompt is text of at most {PROMPT_LENGTH_MAX} characters")
        words = _words(prompt)
        for said, meant in self._synonyms:
            for start in reversed(_places(said, words)):
                typed = _typed(words[start : start + len(said)])
                words[start : start + len(said)] = [_Word(stem, typed) for stem in meant]
        for stems, phrase in self._phrases:
            for start in reversed(_places(stems, words)):
                words[start : start + len(stems)] = [_Word("", _typed(words[start : start + len(stems)]), phrase)]
        readings = [self._read_clause(clause) for clause in _clauses(words)]
        phrases = tuple(dict.fromkeys(phrase for each in readings for phrase in each.phrases))
        if len(phrases) > PROMPT_PHRASES_MAX:
            raise UsageError(f"the prompt asks for {len(phrases)} things, and the limit is {PROMPT_PHRASES_MAX}")
        return Reading(phrases, tuple(dict.fromkeys(word for each in readings for word in each.unknown_words)))

    def _read_clause(self, clause: list[_Word]) -> Reading:
        left = clause = [word for word in clause if word.stem not in _FILLERS]
        scattered = []
        for stems, phrase in self._phrases:
            needed = set(stems) - _FILLERS
            if needed and needed <= set(_stems(left)):
                left = [word for word in left if word.stem not in needed]
                scattered.append(phrase)
        if negation := next((word for word in left if _NEGATION.fullmatch(word.stem)), None):
            # "Not many enemies" must not give many, so all that a stray negation may govern is reported instead.
            place, scattered = clause.index(negation), []
            left = [*clause[:place], *(word._replace(phrase="") for word in clause[place:])]
        phrases = (*(word.phrase for word in left if word.phrase), *scattered)
        return Reading(phrases, _typed(word for word in left if not word.phrase))


def _places(stems: tuple[str, ...], words: list[_Word]) -> list[int]:
    """Where `stems` occur in a row, with no overlap."""
    places: list[int] = []
    for start, word in enumerate(words):
        is_free = word.stem == stems[0] and (not places or start >= places[-1] + len(stems))
        if is_free and _stems(words[start : start + len(stems)]) == stems:
            places.append(start)
    return places


def _clauses(words: list[_Word]) -> list[list[_Word]]:
    clauses: list[list[_Word]] = [[]]
    for word in words:
        if word.stem in _BREAKS:
            clauses.append([])
        else:
            clauses[-1].append(word)
    return clauses
