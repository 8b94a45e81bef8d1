"""`peerloom model play`."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from peerloom.netflow.base.errors import UsageError
from peerloom.node.cli.common import home_option, json_option, printable, report
from peerloom.trainer.cli.common import name_argument

if TYPE_CHECKING:
    from peerloom.trainer.playing.player import GameResult


def _lines(game: "GameResult", *, with_output: bool) -> list[str]:
    from peerloom.trainer.registry.play_gate import game_text

    score = [] if game.score is None else [f"seed {game.seed} scores {game.score:.6g}"]
    return [*(game.output.splitlines() if with_output else ()), *score, *([game_text(game)] if game.problem else ())]


@click.command()
@name_argument
@click.argument("version", required=False)
@click.option("--seed", type=click.IntRange(0, 2**31), default=0, show_default=True, help="Of the first game.")
@click.option("--games", type=click.IntRange(1, 10**6), default=1, show_default=True, help="With the seeds after it.")
@home_option
@json_option
def play(name: str, version: str | None, seed: int, games: int, home: Path, as_json: bool) -> None:
    """Play the model's `evaluate` function as the gate does. By default, with the stable version.

    VERSION is in the model's log, or in a report of a game that went wrong. The command fails if a game crashes or
    does not end.

    \b
    Example:
      peerloom model play partner 3fa9c2d1 --seed 17 --home studio
    """
    import msgspec

    from peerloom.datavault.settings import suggest
    from peerloom.node.releases.model_spec import models_of
    from peerloom.node.studio import Studio
    from peerloom.trainer.playing.match import score_of
    from peerloom.trainer.playing.playtest import Playtest
    from peerloom.trainer.registry import Registry
    from peerloom.trainer.registry.play_gate import PlaytestRecord
    from peerloom.trainer.user_code import project_folder_of

    with Studio(home) as studio, contextlib.closing(Registry(studio)) as registry:
        if name not in (models := models_of(studio.trust_store.current)):
            raise UsageError(f"the project declares no model {name!r}; {suggest(name, models)}")
        with contextlib.closing(Playtest(name, models[name], project_folder_of(studio))) as playtest:
            found = (version and PlaytestRecord(studio, name).version(version)) or registry.version(name, version)
            results = [playtest.play(found, each) for each in range(seed, seed + games)]
    score, first = score_of(results), next((game for game in results if game.problem), None)
    lines = [line for game in results for line in _lines(game, with_output=game is first)]
    lines += [f"Version {found.hash[:12]} scores {score.value:.6g} on average."] if score and games > 1 else []
    document: dict[str, Any] = {"model": name, "version": found.hash, "score": score and score.value}
    report(document | {"games": msgspec.to_builtins(results)}, as_json, "\n".join(map(printable, lines)))
    if failed := sum(game.score is None for game in results):
        raise UsageError(f"{failed} of {games} games failed")
