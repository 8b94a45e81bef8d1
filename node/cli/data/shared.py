"""What the `data` commands share."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from peerloom.netflow.base.errors import RefusedError, UnreachableError
from peerloom.node.cli.common import home_option, json_option
from peerloom.node.cli.progress import progress_bar

if TYPE_CHECKING:
    from peerloom.node.studio import Studio

version_option = click.option(
    "--version", metavar="NAME", help="A dataset version. The default is the current dataset."
)


def data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--offline`, `--home` and `--json`."""
    offline = click.option("--offline", is_flag=True, help="Use what the studio holds, and call no edge.")
    return offline(home_option(json_option(command)))


@contextlib.contextmanager
def open_studio(home: Path) -> Iterator["Studio"]:
    from peerloom.node.studio import Studio

    gc.freeze()  # Or else the collector walks every loaded module again and again while rows are read.
    with Studio(home) as studio:
        with progress_bar("Indexing new shards"):
            studio.catalog.refresh()
        yield studio


def try_edges(studio: "Studio", offline: bool, otherwise: str) -> bool:
    """Catch up with the edges, or say on standard error what it means that they cannot be reached."""
    from peerloom.datavault.mirror.mirror import MirrorFullError
    from peerloom.node.studio.dataset import catch_up

    if offline:
        return False
    try:
        with progress_bar("Catching up with the edges"):
            catch_up(studio)
    except MirrorFullError as error:
        click.echo(f"Warning: {error}.", err=True)
    except (UnreachableError, RefusedError) as error:
        click.echo(f"Warning: {error}. {otherwise}", err=True)
        return False
    return bool(studio.trust_store.current.edges)
