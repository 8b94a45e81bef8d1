"""`peerloom network`: the studio's changes to its charter."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from peerloom.netflow.errors import UnreachableError, UsageError
from peerloom.node.cli.common import FILE, home_option, json_option, report, with_studio
from peerloom.node.daemon.addresses import dialable
from peerloom.node.home import Home

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer
    from peerloom.node.studio import Studio


def _studio(home: Path) -> "Studio":
    from peerloom.node.studio import Studio

    return Studio(home)


def _announce(home: Path, as_json: bool, done: str, *, new_keys: bool = False, **facts: object) -> None:
    """Hand the charter to an edge, which spreads it, and report the change."""

    async def push(studio: "Studio", peer: "Peer") -> tuple[str, bool]:
        charter = ".".join(map(str, studio.trust.trust.order))
        try:
            await peer.refresh_trust()
            if new_keys:
                await studio.catch_up(peer)
        except UnreachableError:
            return charter, False
        return charter, True

    charter, delivered = with_studio(home, push)
    later = "No edge answered; they get it when the trainer or a studio command next reaches one."
    text = f"{done}\nCharter {charter}. {'The edges are spreading it.' if delivered else later}"
    report({"charter": charter, "delivered": delivered, **facts}, as_json, text)


@click.group()
def network() -> None:
    """Create a network, and change its members, keys and schemas.

    \b
    Example:
      peerloom network create peerloom.toml --home studio
    """


@network.command()
@click.argument("project", type=FILE)
@home_option
@json_option
def create(project: Path, home: Path, as_json: bool) -> None:
    """Make a new network from a project file. The home becomes the studio's, and holds its keys.

    \b
    Example:
      peerloom network create peerloom.toml --home studio
    """
    from peerloom.node.studio import create_network

    with create_network(project, home) as studio:
        trust = studio.trust.trust
    layout = Home(home)
    text = (
        f"Created network {trust.charter.name!r}, id {trust.network.hex()[:12]}.\n"
        f"Back up {layout.keys}: without those keys nobody can read the data or sign a model.\n"
        f"Next, admit an edge: peerloom network invite NAME --address HOST:PORT --home {home}"
    )
    report(
        {"name": trust.charter.name, "id": trust.network.hex(), "network_file": str(layout.network_file)}, as_json, text
    )


@network.command()
@click.argument("name")
@click.option("--address", multiple=True, metavar="HOST:PORT", help="Where games and other edges reach the edge.")
@click.option("--role", type=click.Choice(["edge", "worker"]), default="edge", show_default=True)
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="By default, NAME.invite.")
@home_option
@json_option
def invite(
    name: str, address: tuple[str, ...], role: Literal["edge", "worker"], output: Path | None, home: Path, as_json: bool
) -> None:
    """Admit a member, and write the secret file with which it joins.

    An edge with no --address is found through the others, so the first edge needs one.

    \b
    Example:
      peerloom network invite frankfurt --address edge1.example.com:4710 --home studio
    """
    from peerloom.node.invite import write_invite

    addresses = [dialable(text) for text in address]
    output = output or Path("".join(letter if letter.isalnum() else "-" for letter in name) + ".invite")
    with _studio(home) as studio:
        if not addresses and not any(edge.addresses for edge in studio.trust.trust.edges):
            raise UsageError("no edge has an address yet, so nobody could find the network: give an edge --address")
        output.touch(mode=0o600, exist_ok=False)  # Fail before a member is admitted whose key would be lost.
        try:
            write_invite(output, studio.invite(name, role, addresses))
        except BaseException:
            output.unlink()
            raise
    done = (
        f"Wrote {output}, which is secret. On the new machine: peerloom run --home {role} --invite {output.name}\n"
        f"Ship {Home(home).network_file} with the game."
    )
    _announce(home, as_json, done, invite=str(output))


@network.command()
@click.argument("name")
@home_option
@json_option
def revoke(name: str, home: Path, as_json: bool) -> None:
    """Remove a member. The other edges make up the copies that it held.

    \b
    Example:
      peerloom network revoke frankfurt --home studio
    """
    with _studio(home) as studio:
        studio.revoke(name)
    _announce(home, as_json, f"Revoked {name!r}.")


@network.command("rotate-key")
@click.argument("keys", nargs=-1, type=click.Choice(["release", "data", "admission", "trainer", "root"]))
@click.option("--root-key", type=FILE, help="The root key's file, if it is kept offline.")
@home_option
@json_option
def rotate_key(keys: tuple[str, ...], root_key: Path | None, home: Path, as_json: bool) -> None:
    """Replace the named keys, or all but the root. Games need no patch, and old shards stay readable.

    \b
    Example:
      peerloom network rotate-key release --root-key /media/usb/root.key --home studio
    """
    from peerloom.node.studio.authority import ONLINE_PURPOSES

    keys = keys or ONLINE_PURPOSES
    with _studio(home) as studio:
        studio.rotate_key(keys, root_key)
    _announce(
        home,
        as_json,
        f"Replaced the keys: {', '.join(keys)}. Back up {Home(home).keys} again.",
        new_keys=True,
        keys=keys,
    )


@network.command()
@click.argument("project", type=FILE)
@home_option
@json_option
def update(project: Path, home: Path, as_json: bool) -> None:
    """Adopt a changed project file: new streams, fields with defaults, models or policy.

    \b
    Example:
      peerloom network update peerloom.toml --home studio
    """
    with _studio(home) as studio:
        changed = studio.update(project)
    _announce(home, as_json, f"Adopted {project}." if changed else "Nothing changed.", changed=changed)


@network.command()
@click.argument("keys", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--network", "network_file", required=True, type=FILE, help="A network.json, such as the game's.")
@home_option
@json_option
def recover(keys: Path, network_file: Path, home: Path, as_json: bool) -> None:
    """Rebuild a lost studio home from a backup of its keys folder, and the edges.

    \b
    Example:
      peerloom network recover /media/usb/keys --network network.json --home studio
    """
    import trio

    from peerloom.node.studio import recover_studio

    with trio.run(recover_studio, keys, network_file, home) as studio:
        status = {"vault": studio.vault.status(), "datasets": studio.catalog.status()}
    report(status, as_json)
