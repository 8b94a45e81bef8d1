"""Compares two versions by playing both on the seeds 0, 1, 2 and so on, until the interval decides. This blocks.

The interval is that of the mean difference, seed by seed. It is worked out after 32 games, 64, and so on, and each of
these analyses gets an equal share of the 5% chance of error.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from peerloom.node.models import Version
from peerloom.trainer.candidate import Z_95, Interval, Score
from peerloom.trainer.playing.player import GameResult
from peerloom.trainer.playing.playtest import Playtest

MEASURE = "evaluate"  # What the log calls the mean score.
FIRST_ANALYSIS = 32  # Games.
GAMES_MIN = 8  # However long they take.
RIVAL_FAILURES_MAX = 3  # A rival that has failed this often is beaten by any version that does not fail.


@dataclass
class Match:
    games: list[GameResult] = field(default_factory=list)
    rival_games: list[GameResult] = field(default_factory=list)
    gain: Interval | None = None  # None with no rival, or with one that cannot play.

    @property
    def failure(self) -> GameResult | None:
        return next((game for game in self.games if game.score is None), None)

    @property
    def score(self) -> Score | None:
        return score_of(self.games)

    @property
    def rival_score(self) -> Score | None:
        return score_of(self.rival_games)


def score_of(games: Sequence[GameResult]) -> Score | None:
    """Of the games that ended. Each seed stands for an episode."""
    scores = {game.seed: game.score for game in games if game.score is not None}
    seeds, totals = np.array(list(scores), np.uint64), np.array(list(scores.values()))
    return Score(seeds, np.ones(len(seeds)), {MEASURE: totals}) if scores else None


def play_match(playtest: Playtest, version: Version, rival: Version | None, *, stops_early: bool = True) -> Match:
    """It ends at the first game that `version` fails."""
    settings, match, began = playtest.settings, Match(), time.monotonic()
    analyses = [FIRST_ANALYSIS << doubling for doubling in range(32) if FIRST_ANALYSIS << doubling < settings.games]
    for count in range(1, settings.games + 1):
        match.games.append(game := playtest.play(version, count - 1))
        if rival is not None and (game.score is not None or game.problem == "crash"):
            match.rival_games.append(playtest.play(rival, count - 1))
            if sum(each.score is None for each in match.rival_games) >= RIVAL_FAILURES_MAX:
                rival, match.gain = None, None
        if game.score is None:
            break
        is_last = count == settings.games or (count >= GAMES_MIN and time.monotonic() - began > settings.seconds)
        if is_last or (stops_early and count in analyses):
            gain = match.gain = _gain(match, len(analyses) + 1) if rival else None
            if is_last or gain is None or gain.low > 0 or gain.high < 0:
                break
    return match


def _gain(match: Match, analyses: int) -> Interval | None:
    ours, theirs = match.score, match.rival_score
    if not (ours and theirs and (gain := ours.gain_over(theirs))):
        return None
    half = (gain.high - gain.mean) * NormalDist().inv_cdf(1 - 0.025 / analyses) / Z_95
    return Interval(gain.mean, gain.mean - half, gain.mean + half)
