"""What a model learns. `base.py` has the `Task` interface, and `node/releases/task_table.py` lists the tasks.

The built-in tasks load torch only to build or pack a network, so that a command can score a version without it.
"""

import pkgutil
from pathlib import Path
from typing import Any

from peerloom.datavault.schema import Stream
from peerloom.netflow.base.errors import UsageError
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.trainer.tasks.base import Task


def task_class(spec: ModelSpec) -> type[Task[Any]]:
    if not spec.task_entry.implementation:
        raise UsageError(f"this version of Peerloom has no task {spec.task!r}; upgrade it")
    found: type[Task[Any]] = pkgutil.resolve_name(spec.task_entry.implementation)
    return found


def load_task(name: str, spec: ModelSpec, stream: Stream, project_folder: Path) -> Task[Any]:
    """The task of the model `name`. The studio's own modules are looked for in `project_folder`."""
    return task_class(spec)(name, spec, stream, project_folder)
