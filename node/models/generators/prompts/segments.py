"""Finds the wishes in one segment of a prompt: the words between two of "and", "or", "with", a comma and the like."""

from collections.abc import Iterable, Sequence

from peerloom.node.models.generators.prompts.degrees import attach
from peerloom.node.models.generators.prompts.english import HIGH, LOW, NONE
from peerloom.node.models.generators.prompts.parts import PartFinder
from peerloom.node.models.generators.prompts.vocabulary import Subject, Wish
from peerloom.node.models.generators.prompts.words import ALIKE, DETERMINERS, SURE, Role, Word, likeness, typed


class SegmentReader:
    """`wishes` begins as the judge's own phrases in the segment, and ends as all that it asks for."""

    def __init__(
        self, segment: list[Word], clause: list[Word], subjects: Sequence[Subject], wishes: list[Wish]
    ) -> None:
        self._segment, self._clause, self._subjects, self.wishes = segment, clause, subjects, wishes

    def read(self, parts: PartFinder) -> list[Wish]:
        certain = {word for wish in self.wishes if len(typed(wish.words)) > 1 for word in wish.words}
        self._add(parts.find(self._segment, shortest=2))
        self._add(self._plain_phrases(SURE))
        self._add(parts.find(self._segment, shortest=1))
        self._add(self._plain_phrases(0.01))
        for word in self._unused(Role.DEGREE, Role.NUMBER):
            if not self._strengthens_next(word):
                self._add([attach(word, self._segment, self._clause, self._subjects)])
        for word in self._unused(Role.NEGATION):
            self._negate(word)
        if not self.wishes and not self._strangeness():
            self._add(self._present())
        used = {word.place: 0.5 if word.is_guessed else 1 for word in self._segment if word.is_used}
        if self._strangeness() > sum(used.values()):  # The segment is about something else.
            self.wishes = [wish for wish in self.wishes if certain & set(wish.words)]
            for word in self._segment:
                word.is_used = any(word in wish.words for wish in self.wishes)
        return self.wishes

    def _add(self, wishes: Iterable[Wish | None]) -> None:
        for wish in filter(None, wishes):
            self.wishes.append(wish)
            for word in wish.words:
                word.is_used = True

    def _unused(self, *roles: Role) -> list[Word]:
        """Last first, since a word modifies what follows it."""
        return [word for word in reversed(self._segment) if word.role in roles and not word.is_used]

    def _following(self, word: Word) -> list[Word]:
        return [each for each in self._segment[self._segment.index(word) + 1 :] if each.role is not Role.FILLER]

    def _plain_phrases(self, likeness_min: float) -> Iterable[Wish]:
        """Phrases with no degree, such as "icy floor", whose words are all here in some order."""
        for subject in sorted(self._subjects, key=lambda each: -len(each.nouns)):
            if subject.nouns and not subject.scales and not subject.values:
                free = self._unused(Role.CONTENT, Role.DEGREE)
                found = [next((w for w in free if likeness(w, noun) >= likeness_min), None) for noun in subject.nouns]
                if len(words := sorted(filter(None, set(found)), key=self._segment.index)) == len(found):
                    yield Wish(subject.aspect, frozenset(subject.degrees), words)

    def _strengthens_next(self, word: Word) -> bool:
        """Whether it only adds to a degree that follows, as "wide" does in "wide open". Opposites do not."""
        after = next(iter(self._following(word)), word)
        if not (word.degrees and after.degrees and after.is_used):
            return False
        word.is_used = all(word.degrees[scale] == after.degrees[scale] for scale in word.degrees.keys() & after.degrees)
        return word.is_used

    def _negate(self, word: Word) -> None:
        """Turn the next wish into its opposite. With none to turn, ask for none of the next subject."""
        reach = self._following(word)[: 1 if word.stem in DETERMINERS else None]
        starts = {wish.words[0]: number for number, wish in enumerate(self.wishes)}
        if (number := next((starts[each] for each in reach if each in starts), None)) is None:
            word.degrees = {"amount": [NONE]}
            self._add([attach(word, self._segment, self._clause, self._subjects)])
            return
        wish = self.wishes.pop(number)
        ruled_out = set(wish.allowed)
        if LOW in wish.words[0].degrees.get("amount", ()):  # "Not few" is not none, either.
            ruled_out.update(
                *(t.at_level(NONE, {"amount"}) for t in self._subjects if t.aspect is wish.aspect and t.scales)
            )
        self._add([Wish(wish.aspect, frozenset(wish.aspect.options) - ruled_out, [word, *wish.words])])

    def _present(self) -> Iterable[Wish]:
        """A subject with no degree, as in "with monsters", asks for any amount but none."""
        for word in self._unused(Role.CONTENT):
            for subject in self._subjects:
                if len(subject.nouns) == 1 and likeness(word, subject.nouns[0]) and (subject.values or subject.scales):
                    none = subject.at_level(NONE, {"amount"})
                    if none and subject.at_level(HIGH, {"amount"}) and not word.is_used:
                        yield Wish(subject.aspect, frozenset(subject.aspect.options) - none, [word])

    def _strangeness(self) -> float:
        """How many of the words mean nothing in this game. A thing that other games have counts for half."""
        nouns = {noun for subject in self._subjects for noun in subject.nouns}
        unused = self._unused(Role.CONTENT, Role.DEGREE, Role.NUMBER, Role.NEGATION)
        return sum(0.5 if word.stem in ALIKE else 1 for word in unused if not any(likeness(word, n) for n in nouns))
