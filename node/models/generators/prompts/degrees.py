"""Attaches a word of degree or a number to the subject that it is about: "lots of" to "goblins", and "far" to "key"."""

from collections.abc import Sequence
from typing import Any

from peerloom.node.models.generators.amounts import TOLERANCE
from peerloom.node.models.generators.prompts.english import LOW, MEASURING_SCALES, NONE
from peerloom.node.models.generators.prompts.vocabulary import Subject, Wish
from peerloom.node.models.generators.prompts.words import QUANTITY_NOUNS, SURE, Role, Word, likeness

_FORCES = {"strength", "weight", "speed"}  # "Weak gravity" is low.
_GENERAL = {"amount", "magnitude"}  # Scales that say nothing of what is measured.


def attach(word: Word, segment: list[Word], clause: list[Word], subjects: Sequence[Subject]) -> Wish | None:
    """The wish that `word` makes of the likeliest subject. None if it has no subject, or the subject no such degree."""
    head, is_measured = _head(word, segment), any(each.stem in QUANTITY_NOUNS for each in segment)
    others = [each for each in segment if each.role is Role.CONTENT]
    found: list[tuple[float, Wish]] = []
    for subject in subjects:
        scales = subject.scales | (
            set(subject.nouns) if subject.values else set()
        )  # "Faster" is about a number "speed".
        shared = (scales & word.degrees.keys()) - _GENERAL
        nouns = _nouns(subject.nouns or tuple(scales), word, segment)
        if len(nouns) < len(subject.nouns) > 1 and len(wider := _nouns(subject.nouns, word, clause)) == len(
            subject.nouns
        ):
            nouns = wider
        is_adjective = bool(shared) and (not subject.nouns or shared <= set(subject.nouns))
        if is_adjective:
            fits = True
        elif len(nouns) >= max(len(subject.nouns), 1):
            fits = not head or len(nouns) > 1 or bool(set(head) & nouns.keys())
        else:  # "Make it cramped" and "the key is far away" leave out a noun, and name no other.
            fits = (
                bool(shared)
                and set(others) <= nouns.keys()
                and all(likeness(n, subject.nouns[0]) >= SURE for n in nouns)
            )
        if (
            fits
            and (subject.values or subject.scales)
            and (allowed := _options(word, subject, is_measured)) is not None
        ):
            score = sum(nouns.values()) + 0.2 * len(shared) + 0.1 * (bool(subject.values) == (word.role is Role.NUMBER))
            found.append((score, Wish(subject.aspect, allowed, [word, *nouns])))
    found.sort(key=lambda each: -each[0])
    is_tied = len(found) > 1 and found[0][0] == found[1][0]
    return found[0][1] if found and not is_tied and found[0][1].allowed else None


def _head(word: Word, segment: list[Word]) -> list[Word]:
    """The noun phrase that follows the word. If there is one, the word is about that and nothing else."""
    head: list[Word] = []
    for each in segment[segment.index(word) + 1 :]:
        if each.role is Role.LINK or (head and each.role not in (Role.CONTENT, Role.FILLER)):
            break
        if each.role is Role.CONTENT and not each.stem.endswith("ly"):
            head.append(each)
    return head


def _nouns(stems: Sequence[str], word: Word, words: list[Word]) -> dict[Word, float]:
    """The word that best stands for each stem, with a weight that falls with its distance."""
    found: dict[Word, float] = {}
    for stem in stems:
        weights = {
            each: weight / (1 + 0.05 * abs(each.place - word.place - 0.25)) / (1 + 0.2 * each.is_used)
            for each in words
            if each is not word and each not in found and (weight := likeness(each, stem))
        }
        if weights:
            best = max(weights, key=weights.__getitem__)
            found[best] = weights[best]
    return found


def _options(word: Word, subject: Subject, is_measured: bool) -> frozenset[Any] | None:
    """What the word allows of the subject. None if it is of a scale that does not suit the subject."""
    if word.role is Role.NUMBER:
        low, high = word.span
        if not subject.values:
            level = {(0.0, 0.0): NONE, (1.0, 1.0): LOW}.get((low, high))
            return (
                frozenset() if level is None or "amount" not in subject.scales else subject.at_level(level, {"amount"})
            )
        allowed = frozenset(option for option, value in subject.values.items() if low <= value <= high)
        gaps = {option: max(low - value, value - high) for option, value in subject.values.items()}
        nearest = min(gaps, key=gaps.__getitem__)
        is_near = not subject.aspect.is_slot and gaps[nearest] <= TOLERANCE * abs(low) and high - low < float("inf")
        return allowed or frozenset([nearest] * is_near)
    scales = [scale for scale in word.degrees if scale in subject.scales or (subject.values and scale in subject.nouns)]
    if not scales and (subject.values or subject.scales & MEASURING_SCALES or "magnitude" in word.degrees):
        # "Big monsters" does not ask for many, but "a big number of monsters" does.
        suitable = _GENERAL if "amount" in subject.scales and not is_measured else MEASURING_SCALES
        forces = _FORCES if "magnitude" in subject.scales else ()
        scales = [scale for scale in word.degrees if scale in suitable or scale in forces]
    if not scales:
        return None
    return next(filter(None, (subject.at_level(level, {scales[0]}) for level in word.degrees[scales[0]])), frozenset())
