"""Past versions for the actors to play against, and Elo ratings, of which the first version's is 0.

Against a past version, an episode is won if its total reward is positive. In a game with no such opponent, it is won
if its return beats one of a past version's own. A version's rating is the one that best explains the newest results.
"""

import random
from collections import deque
from collections.abc import Iterable

import numpy as np

from peerloom.netflow.base.wire import Message
from peerloom.trainer.tasks.reinforcement.practice import OPPONENT
from peerloom.trainer.tasks.reinforcement.rollouts import FinishedEpisode

MEMBERS_MAX = 12
RESULTS_KEPT = 500
RETURNS_KEPT = 128
ROUNDS_APART_MAX = 256  # Until then, a version joins whenever training has gone on for an eighth longer.


class PastVersion(Message):
    rounds: int  # How many it had trained for. It is also its name.
    packed: bytes
    rating: float
    returns: list[float]  # Of the first episodes with no opponent that were played after it joined.


class League:
    def __init__(self, members: Iterable[PastVersion] = (), seed: int = 0) -> None:
        self.members = {member.rounds: member for member in members}
        self._results: deque[tuple[float, float]] = deque(maxlen=RESULTS_KEPT)  # The opponent's rating, and the score.
        self._has_opponents = False  # Then other episodes may be against itself, and say nothing of its strength.
        self._rng = random.Random(seed)

    @property
    def rating(self) -> float:
        """One made-up draw with the newest past version keeps it finite."""
        newest = self.members[max(self.members)].rating if self.members else 0.0
        opponents, scores = np.array([(newest, 0.5), *self._results]).T
        low, high = opponents.min() - 2000, opponents.max() + 2000
        while high - low > 0.1:
            middle = (low + high) / 2
            is_too_high = (1 / (1 + 10 ** ((opponents - middle) / 400))).sum() > scores.sum()
            low, high = (low, middle) if is_too_high else (middle, high)
        return float(round((low + high) / 2))

    def record(self, episodes: Iterable[FinishedEpisode]) -> None:
        soloists = [member for member in self.members.values() if member.returns]
        for total, context in episodes:
            if OPPONENT in context.versions:
                if not self._has_opponents:
                    self._has_opponents = True
                    self._results.clear()
                if opponent := self.members.get(int(context.versions[OPPONENT])):
                    self._results.append((opponent.rating, _score(total)))
            elif not self._has_opponents:
                if len(returns := self.members[max(self.members)].returns) < RETURNS_KEPT:
                    returns.append(total)
                if soloists:
                    other = self._rng.choice(soloists)
                    self._results.append((other.rating, _score(total - self._rng.choice(other.returns))))

    def consider(self, rounds: int, packed: bytes) -> None:
        """Let the newest version join if it is time. In a full league, the member nearest to its neighbours leaves."""
        if self.members and rounds - max(self.members) < min(max(2, rounds // 8), ROUNDS_APART_MAX):
            return
        self.members[rounds] = PastVersion(rounds, packed, self.rating, [])
        if len(names := sorted(self.members)) > MEMBERS_MAX:
            crowded = min(range(1, len(names) - 1), key=lambda place: names[place + 1] - names[place - 1])
            del self.members[names[crowded]]


def _score(margin: float) -> float:
    return 0.5 if margin == 0 else float(margin > 0)
