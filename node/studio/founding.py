"""Making a studio's home: for a new network, or again from a backup of its keys."""

from pathlib import Path

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.key_file import read_key_file
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import encode
from peerloom.netflow.charter import Charter, Member, Root, network_id, sign_bundle
from peerloom.netflow.home import Home
from peerloom.netflow.signing import SigningKey
from peerloom.netflow.trust_store import TrustStore, read_network_file
from peerloom.node.studio.authority import ONLINE_PURPOSES, Authority, within_limits
from peerloom.node.studio.keyring import Keyring
from peerloom.node.studio.leadership import Leadership
from peerloom.node.studio.project import read_project
from peerloom.node.studio.studio import Studio


def create_network(
    project_file: Path | str, home: Path | str, seams: Seams | None = None, root_file: Path | None = None
) -> Studio:
    """Found a network with no edges yet. `network.json` is written last, so a crash leaves no half of one.

    The root key goes to `root_file`, or else beside the home.
    """
    seams = seams or Seams()
    project = read_project(project_file)
    sections = project.sections(None)
    layout = Home(home)
    if layout.network_file.exists():
        raise UsageError(f"{home} already belongs to a network; choose another folder")
    layout.create()
    keyring = Keyring(layout.keys, seams)
    root_key, _ = keyring.generate_root(layout.path, root_file)
    key = {purpose: keyring.generate(purpose) for purpose in ONLINE_PURPOSES}
    root = Root(1, root_key.public, key["admission"], key["release"], key["data"])
    signed_root = root_key.sign("root", network_id(root), encode(root))
    charter = Charter(1, 1, project.name, (Member("studio", "trainer", key["trainer"]),), sections)
    bundle = sign_bundle([signed_root], charter, keyring.signer("admission", key["admission"]))
    TrustStore(layout.network_file, seams.disk, within_limits(bundle))
    studio = Studio(home, seams)
    studio.update(project_file)
    return studio


async def recover_studio(backup: Path, network_file: Path, home: Path | str, seams: Seams | None = None) -> Studio:
    """Make a home from a copy of `keys/`, and fill it from the edges. If that is cut short, it can be run again.

    Any `network.json` that names a live edge will do, however many rotations old it is. If the backup lacks a
    current key this raises, and leaves a home in which the root key can replace that key.
    """
    from peerloom.netflow.peer import Peer  # As in `Studio.visit`.

    seams = seams or Seams()
    shipped = read_network_file(network_file)
    files = [path for purpose in ONLINE_PURPOSES for path in backup.glob(f"{purpose}-*.key")]
    roots = {root.root_key for root in shipped.roots}
    has_root = any(SigningKey(read_key_file(path)).public in roots for path in backup.glob("*root*.key"))
    if not has_root and len(Keyring(backup, seams).lost_data_keys(shipped)) == len({r.data_key for r in shipped.roots}):
        raise UsageError(f"{backup} holds no key of the network in {network_file}")
    layout = Home(home)
    layout.create()
    TrustStore(layout.network_file, seams.disk, shipped)
    layout.keys.mkdir(mode=0o700, exist_ok=True)
    for path in files:
        seams.disk.write(layout.keys / path.name, path.read_bytes())
    authority = Authority(home, seams)
    Leadership(authority).request()
    async with Peer(authority.trust_store, seams).running() as stranger:
        await authority.learn_charter(stranger)
    studio = Studio(home, seams)
    async with studio.visit() as peer:
        await studio.catch_up(peer)
    return studio
