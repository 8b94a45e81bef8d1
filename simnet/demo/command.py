"""`peerloom demo`."""

import shutil
import tempfile
from pathlib import Path

import click

from peerloom.node.cli.common import FOLDER, Number, json_option, report, require_trainer_extra

_NEXT = """\
Try next (in a checkout, type ./run for peerloom):
  peerloom demo --home dev                keep the network's homes, and then:
  peerloom model log bot --home dev/studio
  peerloom model log ally --home dev/studio
  peerloom data stats play --home dev/studio
  peerloom sim run chaos                  the same code, under faults
  peerloom init                           a project file for your own game; see docs/quickstart.md"""


@click.command()
@click.option("--home", type=FOLDER, help="A new folder in which to keep the homes. By default they are deleted.")
@click.option("--seconds", type=Number(5, 3600), default=100, show_default=True, help="The longest to play.")
@json_option
def demo(home: Path | None, seconds: float, as_json: bool) -> None:
    """Run three edges, a trainer and four games on this machine, and watch a bot learn to beat the players.

    \b
    Example:
      peerloom demo --home dev
    """
    from rich.console import Console

    from peerloom.simnet.demo.show import DemoError, run_demo
    from peerloom.simnet.demo.view import watching

    require_trainer_extra()
    if home and home.exists() and any(home.iterdir()):
        raise click.BadParameter(f"{home} is not empty, and the demo starts from nothing", param_hint="--home")
    folder = home or Path(tempfile.mkdtemp(prefix="peerloom-demo-"))
    keep = home is not None
    try:
        with watching(Console(stderr=True)) as watch:
            scene = run_demo(folder, seconds, watch)
    except DemoError:
        keep = True  # The message points at a log in there.
        raise
    finally:
        if not keep:
            shutil.rmtree(folder, ignore_errors=True)
    scores = list(scene.scores.values())
    result = {
        "samples": scene.samples,
        "score_first": scores[0],
        "score_last": scores[-1],
        "score_players": round(scene.players_score, 3),
        "releases": len(scene.releases),
        "clients": len(scene.clients),
        "clients_on_latest": scene.clients_on_latest,
        "version": scene.latest,
        "seconds": round(scene.seconds, 1),
    }
    text = (
        f"\nFrom {scene.samples:,} samples, the bot went from winning {scores[0]:.0%} to {scores[-1]:.0%} over "
        f"{len(scene.releases)} releases in {scene.seconds:.0f} s. The players won {scene.players_score:.0%}.\n"
        f"{scene.clients_on_latest} of {len(scene.clients)} games run version {str(scene.latest)[:12]}.\n\n{_NEXT}"
    )
    report(result, as_json, text)
