"""`peerloom model segments`."""

from pathlib import Path

import click

from peerloom.node.cli.common import home_option, json_option, printable, report, require_trainer_extra
from peerloom.trainer.cli.common import name_argument


@click.command()
@name_argument
@click.option("--days", type=click.IntRange(1, 3660), default=7, show_default=True, help="The length of a period.")
@home_option
@json_option
def segments(name: str, days: int, home: Path, as_json: bool) -> None:
    """Describe the stable version's segments, and show their sizes over time.

    \b
    Example:
      peerloom model segments style --days 1 --home studio
    """
    require_trainer_extra()
    from peerloom.node.studio import Studio
    from peerloom.trainer.tasks.segments.report import report_text
    from peerloom.trainer.training.segments import stable_segments

    with Studio(home) as studio:
        found = stable_segments(studio, name, days)
    report(found, as_json, "\n".join(map(printable, report_text(found))))
