"""Which of a sample's columns a model may take. It must be able to get each one before the action is chosen."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from peerloom.node.imports.scaffold.guessing import words_of

_LATER = re.compile(
    r"(^|_)(next|new_obs|future|final|rewards?|returns?|advantages?|value_targets|vf_preds|outcome|result|won|win|"
    r"winner|victory|success|done|terminated|truncated|(episode|game|match)_(length|duration))(_|\d*$)"
)
_ABOUT_ACTION = re.compile(r"(^|_)action_(logp|log_probs?|prob|dist_inputs)$")
_LONG_ROWS = 500  # One such episode may fill the sample, and then no other shows that a value differs.
_COUNTERS = ("index", "frame_index", "t", "timestamp", "unroll_id", "unnamed_0")


def is_named_as_result(name: str) -> bool:
    words = words_of(name)
    return "score" in words or (bool(_LATER.search(words)) and not words.startswith("next"))


def is_of_episode(name: str, episodes: Sequence[Sequence[Any]]) -> bool:
    """Whether a column, given episode by episode, has one value for each: on all of its rows, or on the last alone."""
    long = [values for values in episodes if len(values) > 1]
    if not long:
        return False
    if all(not np.any(value) for values in long for value in values[:-1]):
        return any(np.any(values[-1]) for values in long)
    if not all(np.array_equal(value, values[0]) for values in long for value in values):
        return False
    if "score" in words_of(name) or (len(long) == 1 and len(long[0]) >= _LONG_ROWS):
        return True
    return any(not np.array_equal(values[0], long[0][0]) for values in episodes)


def why_no_input(name: str, episodes: Sequence[Sequence[Any]]) -> str | None:
    if _LATER.search(words_of(name)) or _ABOUT_ACTION.search(words_of(name)):
        return "Not an input: it seems to be known only after the action."
    if words_of(name) in _COUNTERS:
        return "Not an input: it counts the file's rows."
    if is_of_episode(name, episodes):
        return "Not an input: it has one value an episode, as a final score does. Add it if it is known at the start."
    return None
