"""`peerloom data`: the studio's samples and their versions. Each command works whether or not the trainer runs."""

import click

from peerloom.node.cli.common import LazyGroup

_COMMANDS = {
    "import": "peerloom.node.cli.data.files:import_",
    "export": "peerloom.node.cli.data.files:export",
    "query": "peerloom.node.cli.data.query:query",
    "stats": "peerloom.node.cli.data.stats:stats",
    **{name: f"peerloom.node.cli.data.versions:{name}" for name in ("commit", "log", "diff", "rollback", "exclude")},
    **{name: f"peerloom.node.cli.data.retention:{name}" for name in ("archive", "restore", "retire")},
}


@click.group(cls=LazyGroup, lazy=_COMMANDS, entry_points="peerloom.data_commands")
def data() -> None:
    """Import, export, query, version and keep a studio's samples.

    \b
    Example:
      peerloom data export moves --output moves.parquet --home studio
    """
