"""`peerloom vault`: checking stored copies, recovering a studio, and upload tickets."""

import contextlib
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import click

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.home import Home
from peerloom.node.cli.common import FILE, Number, home_option, json_option, report, with_studio
from peerloom.node.cli.progress import progress_bar

if TYPE_CHECKING:
    from peerloom.datavault.store.scrub import CheckReport
    from peerloom.netflow.peer import Peer
    from peerloom.node.studio import Studio


@click.group()
def vault() -> None:
    """Check and mend stored shards, and issue upload tickets.

    \b
    Example:
      peerloom vault check --home edge-1
    """


async def _check_edge(home: Home) -> "CheckReport":
    from peerloom.datavault.edge.check import check_edge
    from peerloom.datavault.edge.store import EdgeStore
    from peerloom.netflow.base.seams import Seams
    from peerloom.netflow.invite import identity
    from peerloom.netflow.peer import Peer
    from peerloom.netflow.trust_store import TrustStore
    from peerloom.node.daemon.settings import load_settings

    key, seams, settings = identity(home), Seams(), load_settings(home)
    trust_store = TrustStore(home.network_file, seams.disk)
    with contextlib.closing(EdgeStore(home.path / "vault", trust_store, seams, settings.quota_bytes)) as store:
        async with Peer(trust_store, seams, vouch=key, limits=settings.limits).running() as peer:
            return await check_edge(store, peer, key.public)


@vault.command()
@home_option
@json_option
def check(home: Path, as_json: bool) -> None:
    """Read back every stored blob, and mend those that are missing or damaged from the edges.

    It takes an edge's home or the studio's, with its daemon running or not, and rebuilds a lost index. On the
    studio it also reads the archive, and sends again what no edge holds. It fails if damage remains.

    \b
    Example:
      peerloom vault check --home edge-1
    """
    import trio

    layout = Home(home)
    if layout.role == "micro":
        raise UsageError(f"{home} is a micro node's home, which has no vault; name an edge's or the studio's")
    with progress_bar("Reading every blob"):
        if layout.role == "edge":
            found = trio.run(_check_edge, layout)
        else:
            found = with_studio(home, lambda studio, peer: studio.vault.check(peer))
    report({"ok": found.ok, **dataclasses.asdict(found)}, as_json)
    if not found.ok:
        archive = "see that the archive is mounted and whole, " if getattr(found, "archived", 0) else ""
        raise click.ClickException(
            f"{found.lost} damaged blobs have no good copy within reach; "
            f"{archive}start the edges that are down and check again"
        )


@vault.command()
@click.option(
    "--trust-replaced-keys",
    is_flag=True,
    help="Also take history signed with earlier release keys. A thief of such a key could have added to it.",
)
@home_option
@json_option
def recover(trust_replaced_keys: bool, home: Path, as_json: bool) -> None:
    """Fetch the studio's shards and history from the edges, into a home that has only its keys and network.json.

    \b
    Example:
      peerloom vault recover --home studio
    """

    async def work(studio: "Studio", peer: "Peer") -> dict[str, int]:
        await studio.vault.recover(peer, replaced_keys=trust_replaced_keys)
        studio.catalog.refresh()
        status = studio.vault.status()
        return {
            "shards": status["shards"],
            "archived": len(studio.vault.retention.archived()),
            "records": status["records"],
            "untrusted": peer.counters["untrusted_vault_blob"],
        }

    report(with_studio(home, work), as_json)


@vault.command("ticket-key")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@json_option
def ticket_key(file: Path, as_json: bool) -> None:
    """Make a key with which a login server can issue tickets, and do nothing else.

    \b
    Example:
      peerloom vault ticket-key login.key
    """
    from peerloom.netflow.base.key_file import key_file_bytes
    from peerloom.netflow.base.seams import Seams
    from peerloom.netflow.signing import SigningKey

    if file.exists():
        raise UsageError(f"{file} exists already, and a key is never overwritten")
    seams = Seams()
    key = SigningKey.generate(seams.rng)
    seams.disk.write(file, key_file_bytes(key.seed))
    advice = "Add this to the project file's [vault] table, and run `peerloom network update`:"
    report({"public_key": key.public.hex()}, as_json, f'{advice}\nticket_keys = ["{key.public.hex()}"]')


@vault.command()
@click.option("--hours", type=Number(0, 24 * 366, min_open=True), default=24.0, show_default=True)
@click.option("--key", type=FILE, help="A key from `ticket-key`. The home then needs only network.json.")
@home_option
@json_option
def ticket(hours: float, key: Path | None, home: Path, as_json: bool) -> None:
    """Issue an upload ticket, which gives one player an upload rate limit of their own.

    \b
    Example:
      peerloom vault ticket --hours 12 --home studio
    """
    import time

    from peerloom.datavault.exchange.tickets import issue_ticket, verify_ticket
    from peerloom.netflow.base.key_file import read_key_file
    from peerloom.netflow.signing import SigningKey
    from peerloom.netflow.trust_store import read_network_file
    from peerloom.node.studio import Studio

    if key:
        signer, trust = SigningKey(read_key_file(key)), read_network_file(Home(home).network_file)
    else:
        with Studio(home) as studio:
            signer, trust = studio.keys.member, studio.trust_store.current
    text = issue_ticket(signer, trust.network, time.time() + hours * 3600)
    expires = verify_ticket(text, trust, 0).expires
    report({"ticket": text.decode(), "expires": expires}, as_json, text.decode())
