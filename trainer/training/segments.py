"""The report on a `segments` model's stable version, for its command and the dashboard. It blocks."""

import datetime
from typing import Any

from peerloom.netflow.base.errors import UsageError
from peerloom.node.releases.model_spec import trained_model
from peerloom.node.studio import Studio
from peerloom.trainer.registry.released import released_version
from peerloom.trainer.tasks.segments import Segments
from peerloom.trainer.tasks.segments.report import segment_report


def stable_segments(studio: Studio, name: str, days: int) -> dict[str, Any]:
    _, spec = trained_model(studio.trust_store.current, name)
    if spec.task != "segments":
        raise UsageError(f'{name!r} has task = "{spec.task}", and this command needs task = "segments"')
    version = released_version(studio, name)
    if version is None or not {port.name for port in version.signature.inputs} <= set(spec.inputs):
        raise UsageError(f"no version of {name!r} that reads its present inputs is stable yet")
    studio.catalog.refresh()
    task = Segments(name, spec, studio.catalog.stream(spec.stream), studio.home)
    today = datetime.datetime.fromtimestamp(studio.seams.now(), datetime.UTC).date()
    return segment_report(task, version, studio.catalog, today, days)
