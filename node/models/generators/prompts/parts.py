"""Finds the parts that a prompt names. "A red robe" allows every part of one slot whose name has both words."""

from collections.abc import Iterator, Sequence

from peerloom.node.models.generators.prompts.vocabulary import Aspect, Wish, words_of_part
from peerloom.node.models.generators.prompts.words import ARTICLES, COLOURS, Role, Word, likeness
from peerloom.node.models.generators.slots import Slot

_RUN_MAX = 5  # Words that name one part.


class PartFinder:
    def __init__(self, slots: Sequence[Slot]) -> None:
        self._index: dict[str, set[tuple[Aspect, str]]] = {}
        self._aspects = [Aspect(slot.options, slot.name, is_slot=True) for slot in slots]
        for aspect in self._aspects:
            for option in filter(None, aspect.options):
                for stem in words_of_part(option) | words_of_part(aspect.name):
                    self._index.setdefault(stem, set()).add((aspect, option))
        self.stems = frozenset(self._index)

    def find(self, segment: list[Word], *, shortest: int) -> Iterator[Wish]:
        """A wish for each run of at least `shortest` unused words that fit one part. The longest runs come first."""
        said = [word for word in segment if word.role is not Role.JOIN]
        # "Dress" is a verb where it comes first, and otherwise may be a part.
        nouns = [word for word in said[1:] if word.typed[0] in self.stems and len(word.stem) > 3]
        words = [word for word in segment if word.role is not Role.FILLER or word.stem in ARTICLES or word in nouns]
        if len(words) > 2 and words[-2].stem == "to" and words[-1].stem in COLOURS:  # As in "change her hair to black".
            del words[-2]
        named = {word: self._named(word) for word in words if word.role in (Role.CONTENT, Role.DEGREE) or word in nouns}
        for length in range(_RUN_MAX, shortest - 1, -1):
            for start in reversed(range(len(words) - length + 1)):  # In English the noun comes last.
                run = words[start : start + length]
                if all(named.get(word) and not word.is_used for word in run):
                    # "A wooden sword" asks for no wooden shield, but "a hooded elf" asks for a hood.
                    is_before_part = any(word.is_used and named.get(word) for word in words[start + length :][:1])
                    is_adjective = is_before_part and not run[0].typed[-1].endswith("ed")
                    parts = set.intersection(*(named[word] for word in run))
                    if wish := None if is_adjective and length == 1 else self._choose(run, parts):
                        yield wish

    def _named(self, word: Word) -> set[tuple[Aspect, str]]:
        # Money is like gold, but it is no colour.
        stems = self.stems if {word.stem, word.like} & COLOURS else self.stems - COLOURS
        weights = {stem: weight for stem in stems if (weight := likeness(word, stem))}
        best = max(weights.values(), default=0)
        return {part for stem, weight in weights.items() if weight == best for part in self._index[stem]}

    def _choose(self, run: list[Word], parts: set[tuple[Aspect, str]]) -> Wish | None:
        """Of several slots, the one that is named, or else the first with the most such parts. A colour picks none."""
        by_slot: dict[Aspect, set[str]] = {}
        for aspect, option in parts:
            by_slot.setdefault(aspect, set()).add(option)
        is_vague = all(word.role is Role.DEGREE or (word.stem in COLOURS and len(by_slot) > 1) for word in run)
        if not by_slot or is_vague:
            return None
        said = {word.stem for word in run}
        listed = [aspect for aspect in self._aspects if aspect in by_slot]
        aspect = max(listed, key=lambda each: (bool(said & words_of_part(each.name)), len(by_slot[each])))
        return Wish(aspect, frozenset(by_slot[aspect]), run)
