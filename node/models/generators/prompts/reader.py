"""Reads a prompt: rewrites synonyms, finds the judge's own phrases and numbers, and then the wishes of each segment.

Nothing is guessed at. Wishes that contradict each other are all left out, and they are reported, as is a segment that
the game cannot express and every word that had no effect.
"""

import dataclasses
import difflib
from collections.abc import Iterator
from itertools import pairwise

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.prompts import english
from peerloom.node.models.generators.prompts.lexicon import Lexicon
from peerloom.node.models.generators.prompts.numbers import find_numbers
from peerloom.node.models.generators.prompts.parts import PartFinder
from peerloom.node.models.generators.prompts.segments import SegmentReader
from peerloom.node.models.generators.prompts.vocabulary import Wish, subjects_of
from peerloom.node.models.generators.prompts.wishes import Reading, combine
from peerloom.node.models.generators.prompts.words import (
    ALIKE,
    COLOURS,
    DEGREES,
    ROLES,
    Role,
    Word,
    first_known,
    likeness,
    places,
    quoted,
    rewrite,
    split,
    stems,
    typed,
)

PROMPT_LENGTH_MAX = 1000
PROMPT_PHRASES_MAX = 8

_MISSPELT_LENGTH_MIN, _MISSPELT_LIKENESS = 6, 0.85  # One slip in a word of seven letters.
_SILENT = (Role.STOP, Role.JOIN, Role.LINK, Role.FILLER)


class PromptReader:
    def __init__(self, legend: Legend, lexicon: Lexicon = Lexicon()) -> None:  # noqa: B008 (It is frozen.)
        self._neighbours, self._parts = lexicon.neighbours, PartFinder(legend.slots)
        self._subjects = subjects_of(legend, lexicon.groups)
        self._values = {option: value for subject in self._subjects for option, value in subject.values.items()}
        verbatim = ((stems(phrase), phrase, subject.aspect) for subject in self._subjects for phrase in subject.degrees)
        self._phrases = sorted((each for each in verbatim if each[0]), key=lambda each: -len(each[0]))
        meanings = ((stems(said), stems(meant)) for said, meant in legend.synonyms.items())
        # The shortest come first, so that "add monsters" becomes "add enemies", which may have a meaning of its own.
        self._synonyms = sorted((each for each in meanings if each[0]), key=lambda each: len(each[0]))
        own = [split(text) for text in (*legend.phrases, *legend.synonyms)]
        idioms = ((stems(said), stems(meant)) for meant, runs in english.IDIOMS.items() for said in runs.split(","))
        self._idioms = [each for each in idioms if not any(places(each[0], words) for words in own)]
        self._idioms.sort(key=lambda each: -len(each[0]))
        self._nouns = {noun for subject in self._subjects for noun in subject.nouns}
        self._aliases = [said[0] for said, _ in self._synonyms if len(said) == 1]
        self.game_words = frozenset((*self._nouns, *self._parts.stems, *self._aliases))
        self._spellings = sorted({each for stem in self.game_words for each in ALIKE.get(stem, [stem])})
        self._known = self.game_words | ROLES.keys() | ALIKE.keys()

    def read(self, prompt: str) -> Reading:
        if not isinstance(prompt, str) or len(prompt) > PROMPT_LENGTH_MAX:
            raise UsageError(f"a prompt is text of at most {PROMPT_LENGTH_MAX} characters")
        said = typed(split(prompt))
        words = self._plain(split(prompt))
        verbatim = list(self._verbatim(words))
        find_numbers(words)
        for word in words:
            self._classify(word)
        for before, word in pairwise(words):
            if word.stem == "with" and "amount" in before.degrees and not before.is_used:  # As in "packed with".
                word.role = Role.FILLER
        wishes: list[Wish] = []
        segments = []
        for clause in _divided(words, Role.STOP):
            clause = [word for word in clause if word.role is not Role.STOP]
            for number, segment in enumerate(joined := _divided(clause, Role.JOIN)):
                if number:
                    segment[1:1] = _carried(joined[number - 1], segment)
                own = [wish for wish in verbatim if wish.words[0] in segment]
                found = SegmentReader(segment, clause, self._subjects, own).read(self._parts)
                if number and segment[0].stem == "or" and wishes and len(found) == 1:
                    found = _either(wishes.pop(), found[0])
                wishes += sorted(found, key=lambda wish: wish.words[0].place)
                segments.append(segment)
        reading = combine(wishes, self._values, said)
        if len(reading.phrases) > PROMPT_PHRASES_MAX:
            raise UsageError(
                f"the prompt asks for {len(reading.phrases)} things, and the limit is {PROMPT_PHRASES_MAX}"
            )
        unmet = (f"This game cannot express {quoted(_trimmed(each), said)}." for each in segments if _is_unmet(each))
        unknown = typed(word for word in words if not word.is_used and word.role not in _SILENT)
        return reading._replace(
            unknown_words=tuple(dict.fromkeys(unknown)), problems=(*reading.problems, *dict.fromkeys(unmet))
        )

    def _plain(self, words: list[Word]) -> list[Word]:
        """The words with idioms and the project's synonyms written out, and "chainmail" as "chain mail"."""
        for said, meant in self._idioms:
            rewrite(words, said, meant)
        for stem in {word.stem for word in words} - self._known:
            for cut in range(3, len(stem) - 2):
                if stem[:cut] in self.game_words and (stem[cut:] in self.game_words or stem[cut:] == "less"):
                    rewrite(words, (stem,), ("no", stem[:cut]) if stem[cut:] == "less" else (stem[:cut], stem[cut:]))
        for word in words:
            like = Word(first_known(word.stem, self._known), (), like=self._neighbours.get(word.stem, ""))
            if like.stem not in self.game_words | ROLES.keys() and not any(likeness(like, n) for n in self._nouns):
                word.stem = next((alias for alias in self._aliases if likeness(like, alias) > 0.7), word.stem)
        for said, meant in self._synonyms:
            rewrite(words, said, meant)
        return words

    def _verbatim(self, words: list[Word]) -> Iterator[Wish]:
        """The judge's phrases, where they stand word for word."""
        for said, phrase, aspect in self._phrases:
            for start in places(said, words):
                if not any(word.is_used for word in words[start : start + len(said)]):
                    for word in words[start : start + len(said)]:
                        word.is_used = True
                    yield Wish(aspect, frozenset([phrase]), words[start : start + len(said)])

    def _classify(self, word: Word) -> None:
        if word.role is Role.NUMBER:
            return
        known = first_known(word.stem, self._known)
        word.stem = "not" if word.stem.endswith("n't") else known or word.stem
        word.like = self._neighbours.get(first_known(word.stem, self._neighbours), "")
        if not (known or word.like) and len(word.stem) >= _MISSPELT_LENGTH_MIN:
            close = difflib.get_close_matches(word.stem, self._spellings, 1, _MISSPELT_LIKENESS)
            close += [each for each in self._spellings if len(each) > 4 and word.stem.endswith(each)]  # "Warhammer".
            word.like = next(iter(close), "")
        word.is_guessed = bool(word.like and not known)
        meant = word.like if word.is_guessed else word.stem
        word.role = ROLES.get(meant, Role.CONTENT)
        is_noun = meant in self._nouns or (meant in self._parts.stems and meant in ALIKE)
        is_in_phrase = word.is_used and word.role in (Role.STOP, Role.JOIN)
        if is_in_phrase or (is_noun and word.role in (Role.FILLER, Role.DEGREE)):
            word.role = Role.CONTENT
        word.degrees = DEGREES.get(meant, {}) if word.role is Role.DEGREE else {}


def _divided(words: list[Word], role: Role) -> list[list[Word]]:
    """The runs that begin at each word of this role."""
    runs: list[list[Word]] = [[]]
    for word in words:
        if word.role is role:
            runs.append([])
        runs[-1].append(word)
    return runs


def _carried(before: list[Word], segment: list[Word]) -> list[Word]:
    """What also governs this segment: "lots of" in "lots of walls and monsters", and "no" in "no sword or bow"."""
    is_bare = all(word.role is Role.CONTENT and not word.is_used for word in segment[1:])
    has_negation = any(word.role is Role.NEGATION for word in segment)
    carried = [
        word
        for word in before
        if (word.role is Role.NEGATION and (is_bare or segment[0].stem == "or") and not has_negation)
        or (is_bare and "amount" in word.degrees)
    ]
    return [dataclasses.replace(word, is_used=False) for word in carried] if len(segment) > 1 else []


def _either(first: Wish, second: Wish) -> list[Wish]:
    if first.aspect is not second.aspect or Role.NEGATION in (first.words[0].role, second.words[0].role):
        return [first, second]
    return [Wish(first.aspect, first.allowed | second.allowed, [*first.words, *second.words])]


def _is_unmet(segment: list[Word]) -> bool:
    """Whether it says something and none of it was read, or it has a degree or a colour for nothing that was."""
    left = [word for word in segment if not word.is_used and word.role not in _SILENT]
    if not any(word.is_used for word in segment):
        return bool(left)
    for word, after in zip(segment, [*segment[1:], None], strict=True):
        if word in left and (word.stem in COLOURS or word.role in (Role.NUMBER, Role.NEGATION)):
            return True
        if word in left and word.role is Role.DEGREE and not word.is_guessed and after in left:
            return True
    return False


def _trimmed(segment: list[Word]) -> list[Word]:
    """Its own words: without the "and" before them, and what was carried over it."""
    start = segment[0].place + (segment[0].role is Role.JOIN)
    return [word for word in segment if word.place >= start] or segment
