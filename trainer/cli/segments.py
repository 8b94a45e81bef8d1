"""`peerloom model segments`."""

import datetime
from pathlib import Path

import click

from peerloom.netflow.base.errors import UsageError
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
    from peerloom.node.releases.model_spec import trained_model
    from peerloom.node.studio import Studio
    from peerloom.trainer.registry.released import released_version
    from peerloom.trainer.tasks.segments import Segments
    from peerloom.trainer.tasks.segments.report import report_text, segment_report

    with Studio(home) as studio:
        _, spec = trained_model(studio.trust_store.current, name)
        if spec.task != "segments":
            raise UsageError(f'{name!r} has task = "{spec.task}", and this command needs task = "segments"')
        version = released_version(studio, name)
        if version is None or not {port.name for port in version.signature.inputs} <= set(spec.inputs):
            raise UsageError(f"no version of {name!r} that reads its present inputs is stable yet")
        studio.catalog.refresh()
        task = Segments(name, spec, studio.catalog.stream(spec.stream), home)
        today = datetime.datetime.fromtimestamp(studio.seams.now(), datetime.UTC).date()
        found = segment_report(task, version, studio.catalog, today, days)
    report(found, as_json, "\n".join(map(printable, report_text(found))))
