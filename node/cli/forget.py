"""`peerloom forget`."""

import contextlib
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from peerloom.netflow.base.errors import MalformedError, RefusedError, UnreachableError, UsageError
from peerloom.netflow.home import Home
from peerloom.node.cli.common import Number, home_option, json_option, report, with_studio
from peerloom.node.cli.progress import progress_bar

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer
    from peerloom.node.studio import Studio


class _Outcome(NamedTuple):
    known: bool  # The player has contributed at some time.
    found: bool  # As `known` on a device. At a studio, something was still there to erase.
    accepted: bool


def _discard_buffers(home: Home) -> None:
    """A running trainer erases from its own buffers. A stopped one fills them from the vault when it starts."""
    with contextlib.suppress(UsageError), home.lock(wait_s=0):
        for samples in home.path.glob("training/*/samples"):
            shutil.rmtree(samples)


def _forget_at_studio(home: Path, player: str | None, code: str | None, timeout_s: float) -> _Outcome:
    import trio

    from peerloom.node.imports.erasure import erased_players, forget
    from peerloom.node.spool.erasure_codes import secret_of
    from peerloom.node.studio.erasure_codes import forget_secret

    secret = None if code is None else secret_of(code)

    def erase(studio: "Studio") -> int | None:
        """How many shards it erased, or None if the studio has never had any of this player."""
        if secret is not None:
            return forget_secret(studio, secret)
        return forget(studio, player) or (0 if player and erased_players(studio)(player.strip()) else None)

    async def work(studio: "Studio", peer: "Peer") -> _Outcome:
        async def sync() -> bool:
            with trio.move_on_after(timeout_s), contextlib.suppress(UnreachableError, RefusedError):
                await studio.vault.sync(peer)
                return True
            return False

        synced = await sync()  # If not, the edges may have shards that the mirror has yet to see.
        if shards := erase(studio):
            _discard_buffers(Home(home))
        return _Outcome(known=shards is not None, found=bool(shards), accepted=await sync() and synced)

    return with_studio(home, work)


def _forget_at_device(home: Home, player: str | None, timeout_s: float) -> _Outcome:
    from peerloom.node.sidecar.erasing import forget_in
    from peerloom.node.spool.outside import knows_player

    accepted = forget_in(home, player, timeout_s)
    known = player is None or knows_player(home.path, player)  # Afterwards, since the network may know more.
    return _Outcome(known, known, accepted)


@click.command()
@home_option
@click.option("--player", help="Erase this player alone, by the name that the server or the import gave.")
@click.option("--code", help="On a studio's home: erase the player whose game showed them this erasure code.")
@click.option("--everyone", is_flag=True, help="On an edge's home: erase all that its games have recorded.")
@click.option("--timeout", type=Number(min=0), default=60.0, show_default=True, help="Seconds to wait.")
@json_option
def forget(home: Path, player: str | None, code: str | None, everyone: bool, timeout: float, as_json: bool) -> None:
    """Erase what a device, or one player, has contributed: here and on the whole network. It cannot be undone.

    The game or the daemon may be running. On a studio's home it erases a player whose samples were imported, or one
    who gives their erasure code. It fails if the name or the code matches nobody.

    \b
    Example:
      peerloom forget --home saves/peerloom
      peerloom forget --home server --player alice
      peerloom forget --home studio --code CODE
    """
    from peerloom.node.spool.records import secrets_lost

    layout = Home(home)
    role = layout.role
    if (player is not None) + (code is not None) + everyone > 1:
        raise UsageError("give only one of --player, --code and --everyone")
    if code is not None and role != "trainer":
        raise UsageError(f"--code needs the studio's home, and {home} is not that")
    if player is None and code is None and role != "micro" and not (everyone and role == "edge"):
        other = {"edge": ", or give --everyone", "trainer": " or --code"}.get(role, "")
        raise UsageError(f"name the player to erase with --player{other}")
    with progress_bar("Waiting for the network to accept the erasure"):
        if role == "trainer":
            outcome = _forget_at_studio(home, player, code, timeout)
        else:
            outcome = _forget_at_device(layout, player, timeout)
    if lost := secrets_lost(home):
        raise MalformedError(lost)
    if as_json or (outcome.accepted and outcome.known):
        text = "Erased here, and accepted by the network." if outcome.found else "That player was erased already."
        report({"player": player, "found": outcome.found, "accepted": outcome.accepted}, as_json, text)
    if not outcome.accepted:
        then = "Run this again" if role == "trainer" else "The request stands, and is sent when this home next runs"
        raise UnreachableError(f"the network has not accepted the erasure yet. {then}")
    if not outcome.known:
        raise UsageError(
            f"Nothing of {player!r} was found, so nothing was erased. Letter case counts."
            if code is None
            else "Nothing was found under that code, so nothing was erased. It is typed correctly: its game has sent "
            "nothing, or belongs to another network."
        )
