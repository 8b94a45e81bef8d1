"""What the studio has learned about a game's words. It travels with each version, as an attachment."""

import msgspec

from peerloom.netflow.base.wire import Message


class Lexicon(Message):
    # For each word that the reader would not know, the known one that the sentence encoder finds nearest.
    neighbours: dict[str, str] = msgspec.field(default_factory=dict)
    groups: tuple[tuple[str, ...], ...] = ()  # Sets of phrases, of which every example has exactly one.
