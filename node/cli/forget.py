"""`peerloom forget`."""

import contextlib
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import click

from peerloom.netflow.errors import MalformedError, RefusedError, UnreachableError, UsageError
from peerloom.node.cli.common import Number, home_option, json_option, report, with_studio
from peerloom.node.home import Home

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer
    from peerloom.node.studio import Studio


def _discard_buffers(home: Home) -> None:
    """A running trainer erases from its own buffers. A stopped one fills them from the vault when it starts."""
    with contextlib.suppress(UsageError), home.lock(wait_s=0):
        for samples in home.path.glob("training/*/samples"):
            shutil.rmtree(samples)


def _forget_import(home: Path, player: str | None, timeout_s: float) -> tuple[bool, bool]:
    """Whether the player was found, and whether the network has accepted every erasure."""
    import trio

    from peerloom.node import imports

    async def work(studio: "Studio", peer: "Peer") -> tuple[bool, bool]:
        with trio.move_on_after(timeout_s), contextlib.suppress(UnreachableError, RefusedError):
            await studio.vault.sync(peer)
        if found := bool(imports.forget(studio, player)):
            _discard_buffers(Home(home))
        with trio.move_on_after(timeout_s), contextlib.suppress(UnreachableError, RefusedError):
            await studio.vault.sync(peer)
            return found, True
        return found, False

    return with_studio(home, work)


@click.command()
@home_option
@click.option("--player", help="Erase this player alone, by the name that the server or the import gave.")
@click.option("--everyone", is_flag=True, help="On an edge's home: erase all that its games have recorded.")
@click.option("--timeout", type=Number(min=0), default=60.0, show_default=True, help="Seconds to wait.")
@json_option
def forget(home: Path, player: str | None, everyone: bool, timeout: float, as_json: bool) -> None:
    """Erase what a device, or one player, has contributed: here and on the whole network. It cannot be undone.

    The game or the daemon may be running. On a studio's home it erases a player whose samples were imported.

    \b
    Example:
      peerloom forget --home saves/peerloom
      peerloom forget --home server --player alice
    """
    from peerloom.node.capture.spool.records import secrets_lost
    from peerloom.node.device.erasing import forget_in
    from peerloom.node.device.players import knows_player

    layout = Home(home)
    if player is not None and everyone:
        raise UsageError("give --player or --everyone, not both")
    if player is None and layout.role != "micro" and not (everyone and layout.role == "edge"):
        raise UsageError("name the player to erase with --player" + ", or give --everyone" * (layout.role == "edge"))
    if layout.role == "trainer":
        found, accepted = _forget_import(home, player, timeout)
    else:
        accepted = forget_in(layout, player, timeout)
        found = player is None or knows_player(home, player)  # Afterwards, since the network may know more.
    if lost := secrets_lost(home):
        raise MalformedError(lost)
    if as_json or accepted or not found:
        nobody = f"Nothing of {player!r} was found: it is erased already, or the name differs. Letter case counts."
        text = "Erased here, and accepted by the network." if found else nobody
        report({"player": player, "found": found, "accepted": accepted}, as_json, text)
    if not accepted:
        raise UnreachableError(
            "the network has not accepted the erasure yet. The request stands, and is sent when this home next runs"
        )
