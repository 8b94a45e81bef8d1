"""Which episodes a model's carried state belongs to, so that it ends with them whether or not the game resets it.

A player's state belongs to that player's open episode. Any other state belongs to all the episodes that were open when
it began, and lasts until the last of them is over. If none was open, it lasts until one begins. An episode that the
game has let go of is over too.
"""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Protocol


class Owner(Protocol):
    """What state can belong to: an episode, or a `Span` of them."""

    @property
    def ended(self) -> bool: ...


class Span:
    """The time until all of some episodes are over or, if there are none, until `close`."""

    def __init__(self, episodes: Iterable[Owner]) -> None:
        self._episodes = [weakref.ref(episode) for episode in episodes]
        self._over = 0  # How many of the first episodes are known to be over.
        self._is_between = not self._episodes

    @property
    def ended(self) -> bool:
        for place in range(self._over, len(self._episodes)):
            if (episode := self._episodes[place]()) is not None and not episode.ended:
                return False
            self._over = place + 1
        return not self._is_between

    def close(self) -> None:
        self._is_between = False


class OpenEpisodes:
    """The game's episodes by stream. The stream "" stands for them all, for a model that names none."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._episodes: dict[str, weakref.WeakSet[Owner]] = defaultdict(weakref.WeakSet)
        self._named: weakref.WeakValueDictionary[tuple[str, str], Owner] = weakref.WeakValueDictionary()
        self._spans: dict[str, Span] = {}

    def begin(self, episode: Owner, stream: str, player: str | None) -> None:
        with self._lock:
            for key in (stream, ""):
                self._episodes[key].add(episode)
                if player is not None:
                    self._named[key, player] = episode
                if span := self._spans.pop(key, None):
                    span.close()

    def owner(self, stream: str, player: str | None, last: Owner | None) -> Owner:
        """What state belongs to now. It is `last` for as long as the state that began under that may be kept."""
        if player is not None and (own := self._named.get((stream, player))) is not None and not own.ended:
            return own
        if last is not None and not last.ended:
            return last
        with self._lock:
            if (span := self._spans.get(stream)) is None or span.ended:
                span = self._spans[stream] = Span(each for each in self._episodes[stream] if not each.ended)
            return span
