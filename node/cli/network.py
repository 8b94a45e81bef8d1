"""`peerloom network`: the studio's changes to its charter.

Each command reads the edges' charter first, since this home may have been restored from a backup, or copied.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

import click

from peerloom.netflow.base.errors import UnreachableError, UsageError
from peerloom.netflow.home import Home
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.node.cli.common import FILE, home_option, json_option, report, with_studio
from peerloom.node.edge.addresses import dialable

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer
    from peerloom.node.studio import Studio
    from peerloom.node.studio.authority import Authority

T = TypeVar("T")

_NEW_FILE = click.Path(dir_okay=False, path_type=Path)
_ROOT_KEY_ADVICE = (
    "Move the root key, {}, to offline storage, and keep two copies. It can replace every other key, "
    "but nothing can replace it if it is lost or stolen."
)
_offline_option = click.option(
    "--offline", is_flag=True, help="Sign even if too few edges answer. Never use it in a home that was restored."
)
_new_root_option = click.option(
    "--new-root-key", type=_NEW_FILE, help="Where to write the new root key. By default, beside the home."
)


def _change(
    home: Path, edit: "Callable[[Authority], T]", offline: bool, about: str = "", addresses: Sequence[str] = ()
) -> tuple[T, int]:
    """Learn the charter, edit it, and hand it to the edges. Returns the result, and how many edges took the charter.

    The member that the change is `about` need not answer. It is also tried at `addresses`.
    """
    import trio

    from peerloom.netflow.peer import Peer
    from peerloom.node.studio.authority import Authority

    async def visit(authority: Authority) -> tuple[T, int]:
        async with Peer(authority.trust_store, authority.seams).running() as peer:
            ignoring = [member.key] if (member := authority.member(about)) else []
            peer.extra_addresses = dict.fromkeys(ignoring, addresses)
            try:
                await authority.learn_charter(peer, ignoring)
            except UnreachableError as error:
                if not offline:
                    raise UnreachableError(
                        f"nothing was changed: {error}. Start those edges, or give their new addresses with "
                        "`network move`. If this is the studio's only home, and no backup, add --offline"
                    ) from error
            result = edit(authority)
            return result, await _hand_over(authority, peer)

    return trio.run(visit, Authority(home))


async def _hand_over(authority: "Authority", peer: "Peer") -> int:
    return await authority.learn_charter(peer, ignoring=peer.edges())


def _announce(home: Path, as_json: bool, done: str, edges: int, **facts: object) -> None:
    from peerloom.netflow.trust_store import read_network_file

    charter = ".".join(map(str, read_network_file(Home(home).network_file).order))
    later = "No edge answered, so it is not in force until the trainer or a studio command next reaches one."
    text = f"{done}\nCharter {charter}. {'The edges are spreading it.' if edges else later}"
    report({"charter": charter, "delivered": bool(edges), **facts}, as_json, text)


def _note_on_tcp(addresses: Sequence[str]) -> str:
    if not addresses or any(parse_address(address).scheme == "tcp" for address in addresses):
        return ""
    return "\nIt has no HOST:PORT address, so games and edges of version 0.2.0 cannot dial it."


@click.group()
def network() -> None:
    """Create a network, and change its members, keys and schemas.

    \b
    Example:
      peerloom network create peerloom.toml --home studio
    """


@network.command()
@click.argument("project", type=FILE)
@_new_root_option
@home_option
@json_option
def create(project: Path, new_root_key: Path | None, home: Path, as_json: bool) -> None:
    """Make a new network from a project file. The home becomes the studio's, and holds its everyday keys.

    The root key is written outside the home. Move it to offline storage.

    \b
    Example:
      peerloom network create peerloom.toml --home studio
    """
    from peerloom.node.studio import create_network
    from peerloom.node.studio.keyring import root_key_beside

    with create_network(project, home, root_file=new_root_key) as studio:
        trust = studio.trust_store.current
    layout, root_file = Home(home), new_root_key or root_key_beside(home, trust.root.root_key)
    text = (
        f"Created network {trust.charter.name!r}, id {trust.network.hex()[:12]}.\n"
        f"Back up {layout.keys}: without those keys nobody can read the data or sign a model.\n"
        f"{_ROOT_KEY_ADVICE.format(root_file)}\n"
        f"Next, admit an edge: peerloom network invite NAME --address HOST:PORT --home {home}"
    )
    files = {"network_file": str(layout.network_file), "root_key_file": str(root_file)}
    report({"name": trust.charter.name, "id": trust.network.hex(), **files}, as_json, text)


@network.command()
@click.argument("name")
@click.option("--address", multiple=True, metavar="HOST:PORT", help="Where others reach the edge. Or wss://HOST.")
@click.option("--role", type=click.Choice(["edge", "worker"]), default="edge", show_default=True)
@click.option("--output", type=_NEW_FILE, help="By default, NAME.invite.")
@_offline_option
@home_option
@json_option
def invite(
    name: str,
    address: tuple[str, ...],
    role: Literal["edge", "worker"],
    output: Path | None,
    offline: bool,
    home: Path,
    as_json: bool,
) -> None:
    """Admit a member, and write the secret file with which it joins.

    An edge with no --address is found through the others, so the first edge needs one.

    \b
    Example:
      peerloom network invite frankfurt --address edge1.example.com:4710 --home studio
    """
    from peerloom.netflow.invite import write_invite

    addresses = [dialable(text) for text in address]
    output = output or Path("".join(letter if letter.isalnum() else "-" for letter in name) + ".invite")

    def admit(studio: "Authority") -> None:
        if not addresses and not any(edge.addresses for edge in studio.trust_store.current.edges):
            raise UsageError("no edge has an address yet, so nobody could find the network: give an edge --address")
        output.touch(mode=0o600, exist_ok=False)  # Fail before a member is admitted whose key would be lost.
        try:
            write_invite(output, studio.invite(name, role, addresses))
        except BaseException:
            output.unlink()
            raise

    _, edges = _change(home, admit, offline)
    done = (
        f"Wrote {output}, which is secret. On the new machine: peerloom run --home {role} --invite {output.name}\n"
        f"Ship {Home(home).network_file} with the game."
    )
    _announce(home, as_json, done + _note_on_tcp(addresses), edges, invite=str(output))


@network.command()
@click.argument("name")
@_offline_option
@home_option
@json_option
def revoke(name: str, offline: bool, home: Path, as_json: bool) -> None:
    """Remove a member. The other edges make up the copies that it held.

    \b
    Example:
      peerloom network revoke frankfurt --home studio
    """
    _, edges = _change(home, lambda studio: studio.revoke(name), offline, about=name)
    _announce(home, as_json, f"Revoked {name!r}.", edges)


@network.command()
@click.argument("name")
@click.option("--address", multiple=True, required=True, metavar="HOST:PORT", help="Its new address, or wss://HOST.")
@home_option
@json_option
def move(name: str, address: tuple[str, ...], home: Path, as_json: bool) -> None:
    """Give a member new addresses. No old address needs to answer.

    Start the edge at its new place first, with --announce if its port has changed.

    \b
    Example:
      peerloom network move frankfurt --address edge1.example.net:4710 --home studio
    """
    addresses = [dialable(text) for text in address]
    _, edges = _change(home, lambda studio: studio.move(name, addresses), True, name, addresses)
    done = (
        f"Moved {name!r}. If its port has changed, start it with --announce {address[0]}\n"
        f"Games find it through any edge that they still reach. Those that reach none need {Home(home).network_file}."
    )
    _announce(home, as_json, done + _note_on_tcp(addresses), edges, addresses=addresses)


@network.command("take-over")
@home_option
@json_option
def take_over(home: Path, as_json: bool) -> None:
    """Make this copy of the studio's home the one that trains. Any other trainer stops.

    \b
    Example:
      peerloom network take-over --home studio
    """

    async def work(studio: "Studio", peer: "Peer") -> int:
        await studio.learn_charter(peer)
        studio.take_over()
        return await _hand_over(studio, peer)

    edges = with_studio(home, work)
    _announce(home, as_json, f"{home} is now the trainer's home. A trainer that waits in it goes on by itself.", edges)


@network.command("rotate-key")
@click.argument("keys", nargs=-1, type=click.Choice(["release", "data", "admission", "trainer", "root"]))
@click.option("--root-key", type=FILE, help="The root key's file, if it is kept offline.")
@_new_root_option
@home_option
@json_option
def rotate_key(
    keys: tuple[str, ...], root_key: Path | None, new_root_key: Path | None, home: Path, as_json: bool
) -> None:
    """Replace the named keys, or all but the root. Games need no patch, and old shards stay readable.

    Any current key that this home lacks is replaced too, so the root key and an old backup regain the network.

    \b
    Example:
      peerloom network rotate-key release --root-key /media/usb/root.key --home studio
    """
    import trio

    from peerloom.node.studio.authority import ONLINE_PURPOSES
    from peerloom.node.studio.rotation import rotate_keys

    rotation = trio.run(rotate_keys, home, keys or ONLINE_PURPOSES, root_key, new_root_key)
    lines = [f"Replaced the keys: {', '.join(rotation.purposes)}. Back up {Home(home).keys} again."]
    if rotation.root_file:
        lines.append(_ROOT_KEY_ADVICE.format(rotation.root_file))
    if rotation.lost_files:
        lines.append(
            f"These data keys are not in this home: {', '.join(rotation.lost_files)}. The samples, dataset versions "
            f"and model log that were sealed to them cannot be read until the files are back in {Home(home).keys}."
        )
    _announce(home, as_json, "\n".join(lines), rotation.edges, keys=rotation.purposes, lost_keys=rotation.lost_files)


@network.command()
@click.argument("project", type=FILE)
@_offline_option
@home_option
@json_option
def update(project: Path, offline: bool, home: Path, as_json: bool) -> None:
    """Adopt a changed project file: new streams, fields with defaults, models or policy.

    \b
    Example:
      peerloom network update peerloom.toml --home studio
    """
    changed, edges = _change(home, lambda studio: studio.update(project), offline)
    _announce(home, as_json, f"Adopted {project}." if changed else "Nothing changed.", edges, changed=changed)


@network.command()
@click.argument("keys", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--network", "network_file", required=True, type=FILE, help="A network.json, such as the game's.")
@home_option
@json_option
def recover(keys: Path, network_file: Path, home: Path, as_json: bool) -> None:
    """Rebuild a lost studio home from a backup of its keys folder, and the edges.

    When the trainer first starts in the new home, any other trainer stops.

    \b
    Example:
      peerloom network recover /media/usb/keys --network network.json --home studio
    """
    import trio

    from peerloom.node.studio import recover_studio

    with trio.run(recover_studio, keys, network_file, home) as studio:
        status = {"vault": studio.vault.status(), "datasets": studio.catalog.status()}
    report(status, as_json)
