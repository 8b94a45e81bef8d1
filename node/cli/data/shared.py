"""What the `data` commands share."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from peerloom.netflow.base.errors import RefusedError, UnreachableError
from peerloom.node.cli.common import home_option, json_option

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
        studio.catalog.refresh()
        yield studio


def try_edges(studio: "Studio", offline: bool, otherwise: str) -> bool:
    """Catch up with the edges, or say on standard error what it means that they cannot be reached."""
    from peerloom.datavault.mirror.mirror import MirrorFullError
    from peerloom.node.studio.dataset import catch_up

    if offline:
        return False
    try:
        catch_up(studio)
    except MirrorFullError as error:
        click.echo(f"Warning: {error}.", err=True)
    except (UnreachableError, RefusedError) as error:
        click.echo(f"Warning: {error}. {otherwise}", err=True)
        return False
    return bool(studio.trust_store.current.edges)


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share done. The bar is drawn only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(label, total=1.0)
        yield lambda share: progress.update(task, completed=share)
