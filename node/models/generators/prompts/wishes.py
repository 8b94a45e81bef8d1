"""Combines a prompt's wishes into what the generator is told, and reports those that contradict each other."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from peerloom.node.models.generators.prompts.vocabulary import Aspect, Wish
from peerloom.node.models.generators.prompts.words import quoted

_NAMED_MAX = 3  # Parts that are listed by name.


class Reading(NamedTuple):
    phrases: tuple[str, ...]  # These must be true.
    avoided: tuple[str, ...]  # These must not.
    slots: dict[str, frozenset[Any]]  # The values that each slot is held to.
    understood: tuple[str, ...]  # All of those, in the game's words.
    unknown_words: tuple[str, ...]  # The words that had no effect.
    problems: tuple[str, ...]  # A sentence for each contradiction, and for each wish that the game cannot express.


def combine(wishes: Sequence[Wish], values: Mapping[Any, float], prompt: Sequence[str]) -> Reading:
    """`values` has the number of each option that stands for one, and `prompt` the words as they were typed."""
    by_aspect: dict[Aspect, list[Wish]] = {}
    for wish in wishes:
        by_aspect.setdefault(wish.aspect, []).append(wish)
    phrases, avoided, slots, understood, problems = [], [], {}, [], []
    for aspect, own in by_aspect.items():
        allowed = [option for option in aspect.options if all(option in wish.allowed for wish in own)]
        if not allowed:
            said = list(dict.fromkeys(quoted(wish.words, prompt) for wish in own))
            problems.append(
                f"{said[0]} contradicts {' and '.join(said[1:])}."
                if said[1:]
                else f"This game cannot express {said[0]}."
            )
            continue
        if aspect.is_slot:
            slots[aspect.name] = frozenset(allowed)
        elif len(allowed) == 1 and allowed[0] is not None:
            phrases.append(allowed[0])
        else:
            avoided += [option for option in aspect.options if option is not None and option not in allowed]
        understood.append(_described(aspect, allowed, values))
    return Reading(tuple(phrases), tuple(avoided), slots, tuple(understood), (), tuple(problems))


def _described(aspect: Aspect, allowed: list[Any], values: Mapping[Any, float]) -> str:
    others = [option for option in aspect.options if option is not None and option not in allowed]
    if not aspect.is_slot and len(allowed) == 1 and allowed[0] is not None:
        return str(allowed[0])
    if aspect.options[0] in values:
        low, high = min(values[each] for each in allowed), max(values[each] for each in allowed)
        if not any(low < values[each] < high for each in others):
            return f"{aspect.name} {low:g}" + f" to {high:g}" * (low < high)
    if not aspect.is_slot:
        return f"not {' or '.join(others)}" if None in allowed or len(others) > _NAMED_MAX else " or ".join(allowed)
    is_negative = 0 < len(others) < len(allowed)
    names = [str(option) or "none" for option in (others if is_negative else allowed)]
    listed = " or ".join(names[:_NAMED_MAX]) + f" or {len(names) - _NAMED_MAX} others" * (len(names) > _NAMED_MAX)
    return f"{aspect.name}: {'not ' * is_negative}{listed if others else 'any'}"
