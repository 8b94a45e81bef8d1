"""The gate of a model that has `evaluate`, and the record of the games that went wrong in it. This blocks.

A version is refused if it fails a game, or if it is significantly worse than its rival, which is the stable version.
A stream of candidates could then sink by steps that are each too small to show. So when one of the trainer's passes
with a lower mean, its rival stays the rival of the next.
"""

import contextlib
from typing import Any

import msgspec

from peerloom.node.models import Version, VersionStore
from peerloom.node.studio import Studio
from peerloom.trainer.playing.match import Match, play_match
from peerloom.trainer.playing.player import GameResult
from peerloom.trainer.playing.playtest import BrokenFunctionError, Playtest
from peerloom.trainer.registry.gate import Gate, GateVerdict

VERSIONS_KEPT = 16
_WORDS = {"crash": "crashed", "hang": "hung", "stuck": "had a stuck bot"}


def game_text(game: GameResult) -> str:
    return f"seed {game.seed} {_WORDS[game.problem or '']} ({game.detail})"


class PlaytestRecord:
    """What went wrong in a model's newest playtest, and the newest versions that it went wrong with.

    A refused version is in no log, so this is where `model play` finds it.
    """

    def __init__(self, studio: Studio, model: str) -> None:
        self._folder, self._model, self._disk = studio.home / "registry" / "playtests" / model, model, studio.seams.disk
        self._versions, self._report = VersionStore(self._folder, self._disk), self._folder / "problems.json"

    def note(self, played: list[tuple[Version, list[GameResult]]]) -> list[dict[str, Any]]:
        """Replace the report. It has each version's failure, or else its first game with a stuck bot."""
        problems = []
        for version, games in played:
            if troubled := [game for game in games if game.problem]:
                game = min(troubled, key=lambda each: each.score is not None)
                repeat = self.keep(version, game.seed)
                facts = {"version": version.hash, "seed": game.seed, "problem": game.problem, "detail": game.detail}
                problems.append(facts | {"games": len(troubled), "summary": game_text(game), "repeat": repeat})
        if problems:
            self._disk.write(self._report, msgspec.json.encode(problems))
        else:
            self._report.unlink(missing_ok=True)
        return problems

    def keep(self, version: Version, seed: int) -> str:
        """Store a version, and return the command that plays this seed with it."""
        self._versions.put(version)
        with contextlib.suppress(FileNotFoundError):  # Another process is pruning.
            by_age = sorted(self._folder.glob("*.version"), key=lambda path: path.stat().st_mtime)
            self._versions.prune(path.stem for path in by_age[-VERSIONS_KEPT:])
        return f"peerloom model play {self._model} {version.hash[:12]} --seed {seed}"

    def problems(self) -> list[dict[str, Any]]:
        try:
            return msgspec.json.decode(self._report.read_bytes(), type=list[dict[str, Any]])
        except (FileNotFoundError, msgspec.DecodeError):
            return []

    def version(self, prefix: str) -> Version | None:
        found = [path.stem for path in self._folder.glob("*.version") if path.stem.startswith(prefix.lower())]
        return self._versions.get(found[0]) if len(found) == 1 and len(prefix) >= 4 else None


def play_gate(
    playtest: Playtest, rival: Version | None, rival_name: str, record: PlaytestRecord, *, admits_worse: bool = False
) -> Gate:
    def gate(version: Version) -> GateVerdict:
        try:
            match = play_match(playtest, version, rival)
        except BrokenFunctionError as error:
            return GateVerdict(False, str(error), failed_game=True)
        problems = record.note([(version, match.games), *([(rival, match.rival_games)] if rival else [])])
        sentences = [] if match.failure else [_comparison(match, rival_name if rival else None)]
        for problem in problems:
            whose = "this version" if problem["version"] == version.hash else rival_name
            others = f", and {problem['games'] - 1} more went wrong" if problem["games"] > 1 else ""
            sentences.append(f"with {whose}, {problem['summary']}{others}; `{problem['repeat']}` repeats it")
        passes = not match.failure and (admits_worse or match.gain is None or match.gain.high >= 0)
        gain = match.gain.mean if match.gain else 0.0
        return GateVerdict(passes, "; ".join(sentences), match.score, gain, True, match.failure is not None)

    return gate


def _comparison(match: Match, rival_name: str | None) -> str:
    ours, theirs, gain = match.score, match.rival_score, match.gain
    assert ours is not None
    played = f"it scores {ours.value:.4g} in {len(match.games)} games"
    if gain is None or theirs is None:
        return f"{played}, and {rival_name} cannot play" if rival_name else f"the first version: {played}"
    return f"{played}, against {theirs.value:.4g} for {rival_name}: a difference of {gain.low:+.3g} to {gain.high:+.3g}"
