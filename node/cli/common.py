"""What commands share. It loads little, so that `--help` and `status` answer at once."""

import json
import math
import pkgutil
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from peerloom.netflow.base.extras import require
from peerloom.netflow.home import Home

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer
    from peerloom.node.studio import Studio

T = TypeVar("T")

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


def _note_home(ctx: click.Context, param: click.Parameter, home: Path) -> Path:
    ctx.meta["peerloom.home"] = home
    return home


def with_home(text: str) -> str:
    """`text`, in which the commands that it advises name the home that this command was given."""
    ctx = click.get_current_context(silent=True)
    home = ctx.meta.get("peerloom.home") if ctx else None
    return Home(home).complete_commands(text) if home else text


home_option = click.option(
    "--home",
    required=True,
    envvar="PEERLOOM_HOME",
    show_envvar=True,
    type=FOLDER,
    callback=_note_home,
    help="The node's folder.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


class Number(click.FloatRange):
    """A range that also refuses nan, which passes every bound."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if math.isnan(number := float(super().convert(value, param, ctx))):
            self.fail(f"{value!r} is not a number.", param, ctx)
        return number


class LazyGroup(click.Group):
    """A group that imports a command when it is used.

    `lazy` maps names to "module:attribute". `entry_points` names a group through which higher layers add theirs.
    """

    def __init__(self, *args: Any, lazy: Mapping[str, str] = {}, entry_points: str = "", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lazy = lazy
        self._entry_points = entry_points

    def _added(self) -> dict[str, str]:
        from importlib.metadata import entry_points

        return {point.name: point.value for point in entry_points(group=self._entry_points)}

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *self._lazy, *self._added()})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        place = self._lazy.get(cmd_name) or self._added().get(cmd_name)
        return None if place is None else cast(click.Command, pkgutil.resolve_name(place))


def printable(text: object) -> str:
    """`text` with control characters escaped, so that a name cannot drive the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(text))


def _outline(value: object, indent: str = "") -> list[str]:
    if isinstance(value, Mapping):
        entries = [(f"{printable(key)}:", inner) for key, inner in value.items()]
    else:
        entries = [("-", inner) for inner in cast(list[object], value)]
    lines = []
    for label, inner in entries:
        if not isinstance(inner, Mapping | list | tuple):
            lines.append(f"{indent}{label} {printable('none' if inner is None else inner)}")
        elif isinstance(inner, Mapping) or any(isinstance(item, Mapping) for item in inner):
            lines += [f"{indent}{label}", *_outline(inner, indent + "  ")] if inner else [f"{indent}{label} none"]
        else:
            lines.append(f"{indent}{label} {', '.join(map(printable, inner)) or 'none'}")
    return lines


def report(document: Mapping[str, Any] | list[Any], as_json: bool, text: str | None = None) -> None:
    """Print a command's result: as JSON, or else as `text`, or else as an outline of the document."""
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        click.echo("\n".join(_outline(document)) if text is None else with_home(text))


def require_trainer_extra(otherwise: str = "") -> None:
    """Refuse at once, rather than after daemons have started, where nothing can be trained."""
    require("torch", otherwise)


def with_studio(home: Path, work: "Callable[[Studio, Peer], Awaitable[T]]") -> T:
    """Run `work` as the studio, with a peer that can call the edges. The trainer may be running or not."""
    import trio

    from peerloom.node.studio import Studio

    async def visit(studio: Studio) -> T:
        async with studio.visit() as peer:
            return await work(studio, peer)

    with Studio(home) as studio:
        return trio.run(visit, studio)
