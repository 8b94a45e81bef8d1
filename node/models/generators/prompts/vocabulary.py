"""What a game lets a prompt ask for, worked out from its judge's phrases, its numbers and its slots.

An *aspect* is a set of options that exclude each other, and a *wish* narrows one to some of them. A *subject* is how a
prompt reaches an aspect: "few enemies" and "many enemies" are two degrees of the subject "enemy".
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from peerloom.node.models.generators.legend import Legend
from peerloom.node.models.generators.prompts import english
from peerloom.node.models.generators.prompts.english import HIGH, LOW, MIDDLE, NONE
from peerloom.node.models.generators.prompts.words import DEGREES, QUANTITY_NOUNS, ROLES, Role, Word, stems

_GLUE = stems(f"{english.GLUE} {english.ARTICLES}")
_PHRASE_DEGREES = DEGREES | {"no": {"amount": [NONE]}, "one": {"amount": [LOW]}, "single": {"amount": [LOW]}}


@dataclass(frozen=True, eq=False)
class Aspect:
    options: tuple[Any, ...]  # Phrases, or a slot's values. None is the case that no phrase of them is true.
    name: str = ""  # Of a number or a slot.
    is_slot: bool = False


class Wish(NamedTuple):
    aspect: Aspect
    allowed: frozenset[Any]
    words: Sequence[Word]  # The first is the one that a negation would come before.


@dataclass(eq=False)
class Subject:
    nouns: tuple[str, ...]
    aspect: Aspect = Aspect(())
    degrees: dict[str, dict[str, list[int]]] = field(default_factory=dict)  # Of each phrase. Empty if it has none.
    values: dict[Any, float] = field(default_factory=dict)  # For a number, that of each option.

    @property
    def scales(self) -> set[str]:
        return {scale for degrees in self.degrees.values() for scale in degrees}

    def at_level(self, level: int, scales: set[str]) -> frozenset[Any]:
        """The options of this degree. A number's are a third of its values."""
        if self.values:
            rising = sorted(self.values, key=self.values.__getitem__)
            zero = [each for each in rising if not self.values[each]]
            rest = rising[len(zero) :]
            third = rest[(level - 1) * len(rest) // 3 : -(-level * len(rest) // 3)]
            return frozenset(zero if level == NONE else third)
        by_level: dict[int, set[str]] = {}
        for phrase, degrees in self.degrees.items():
            own = [levels[0] for scale, levels in degrees.items() if scale in scales]
            by_level.setdefault((own or [next(iter(degrees.values()))[0]])[0], set()).add(phrase)
        # Between "no" and "many" there is one degree, whether the judge calls it "few" or "some".
        nearest = {LOW: MIDDLE, MIDDLE: LOW} if NONE in by_level else {HIGH: MIDDLE} if LOW in by_level else {}
        return frozenset(by_level.get(level) or by_level.get(nearest.get(level, level), set()))


def subjects_of(legend: Legend, groups: Sequence[Sequence[str]]) -> list[Subject]:
    """`groups` are sets of phrases of which exactly one is always true."""
    subjects: dict[object, Subject] = {}
    for phrase, (name, value) in legend.amounts.items():
        subjects.setdefault(("number", name), Subject(_nouns(name), Aspect((), name))).values[phrase] = value
    for subject in subjects.values():
        subject.aspect = Aspect(tuple(subject.values), subject.aspect.name)
    for slot in legend.slots:
        if not slot.options:
            values = {value: float(value) for value in slot.values}
            subjects["slot", slot.name] = Subject(
                _nouns(slot.name), Aspect(slot.values, slot.name, True), values=values
            )
    graded: dict[object, Subject] = {}
    for phrase in sorted(set(legend.known_phrases) - set(legend.amounts)):
        said = stems(phrase)
        degrees = next((_PHRASE_DEGREES[stem] for stem in said if stem in _PHRASE_DEGREES), {})
        nouns = _nouns(" ".join(stem for stem in said if not degrees.keys() & _PHRASE_DEGREES.get(stem, {}).keys()))
        # Amounts, sizes and lengths of one noun are rarely told apart. "Winding" and "long" paths are.
        scale = "" if nouns and degrees.keys() & english.MEASURING_SCALES else next(iter(degrees), "")
        key = (nouns, scale) if degrees else phrase
        graded.setdefault(key, Subject(nouns)).degrees[phrase] = degrees
    aspects = [Aspect(tuple(group)) for group in groups]
    apart = [subject for whole in graded.values() for subject in _apart(whole, aspects)]
    return [*apart, *subjects.values()]


def _apart(subject: Subject, aspects: list[Aspect]) -> list[Subject]:
    """The subject with its aspect. If its phrases belong to several, a subject for each."""
    parts: dict[object, Subject] = {}
    for phrase, degrees in subject.degrees.items():
        aspect = next((each for each in aspects if phrase in each.options), None)
        part = parts.setdefault(aspect or "amount" in degrees, Subject(subject.nouns))
        part.degrees[phrase] = degrees
        part.aspect = aspect or Aspect((*part.degrees, None))
    return list(parts.values())


def _nouns(text: str) -> tuple[str, ...]:
    """The words that say what a phrase is about."""
    said = [stem for stem in stems(text) if ROLES.get(stem) in (None, Role.FILLER, Role.DEGREE) and stem not in _GLUE]
    return tuple([stem for stem in said if stem not in QUANTITY_NOUNS] or said)


def words_of_part(name: str) -> frozenset[str]:
    """A part's name is its file's, such as "robe_red2" or "RedRobe"."""
    return frozenset(stem for stem in stems(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)) if stem.isalpha())
