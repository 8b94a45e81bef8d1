"""What a game's judge says of a level."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models.generators.prompts import PROMPT_PHRASES_MAX

PHRASE_LENGTH_MAX = 64


class Verdict(NamedTuple):
    playable: bool
    phrases: tuple[str, ...]
    numbers: dict[str, float]
    reason: str  # Why it is unplayable, if the judge said.


def read_verdict(answer: object) -> Verdict:
    """A judge returns whether the level is playable, and then a list of phrases, a dict of numbers, or both.

    It may end with its reason. A number that is None or not finite is one that this level does not have.
    """
    if isinstance(answer, tuple | list) and len(answer) > 1:
        playable, *rest = answer
        # Alone after True, a text is a phrase that lacks its brackets.
        reason = rest.pop() if isinstance(rest[-1], str | None) and (len(rest) > 1 or not playable) else ""
        phrases = rest.pop(0) if rest and isinstance(rest[0], tuple | list) else ()
        given = rest.pop(0) if rest and isinstance(rest[0], Mapping) else {}
        is_valid = all(map(_is_phrase, (*phrases, *given))) and all(isinstance(n, Real | None) for n in given.values())
        if is_valid and not rest and len(phrases) + len(given) <= PROMPT_PHRASES_MAX:
            numbers = {name: float(n) for name, n in given.items() if n is not None and math.isfinite(n)}
            return Verdict(bool(playable), tuple(dict.fromkeys(phrases)), numbers, reason or "")
    raise UsageError(
        f"a judge must return (playable, phrases) or (playable, phrases, numbers), with at most {PROMPT_PHRASES_MAX} "
        f"phrases and numbers, each named in 1 to {PHRASE_LENGTH_MAX} characters, and gave {answer!r:.100}"
    )


def _is_phrase(text: object) -> bool:
    return isinstance(text, str) and 0 < len(text) <= PHRASE_LENGTH_MAX
