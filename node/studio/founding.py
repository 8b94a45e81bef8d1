"""Making a studio's home: for a new network, or again from a backup of its keys."""

from pathlib import Path

from peerloom.netflow.charter import Charter, Member, Root, network_id, sign_bundle
from peerloom.netflow.errors import UsageError
from peerloom.netflow.seams import Seams
from peerloom.netflow.trust_store import TrustStore, read_network_file
from peerloom.netflow.wire import encode
from peerloom.node.home import Home
from peerloom.node.project import read_project
from peerloom.node.studio.authority import within_limits
from peerloom.node.studio.keyring import PURPOSES, Keyring
from peerloom.node.studio.studio import Studio


def create_network(project_file: Path | str, home: Path | str, seams: Seams | None = None) -> Studio:
    """Found a network with no edges yet. `network.json` is written last, so a crash leaves no half of one."""
    seams = seams or Seams()
    project = read_project(project_file)
    sections = project.sections(None)
    layout = Home(home)
    if layout.network_file.exists():
        raise UsageError(f"{home} already belongs to a network; choose another folder")
    layout.create()
    keyring = Keyring(layout.keys, seams)
    key = {purpose: keyring.generate(purpose) for purpose in PURPOSES}
    root = Root(1, key["root"], key["admission"], key["release"], key["data"])
    signed_root = keyring.signer("root", key["root"]).sign("root", network_id(root), encode(root))
    charter = Charter(1, 1, project.name, (Member("studio", "trainer", key["trainer"]),), sections)
    bundle = sign_bundle([signed_root], charter, keyring.signer("admission", key["admission"]))
    TrustStore(layout.network_file, seams.disk, within_limits(bundle))
    studio = Studio(home, seams)
    studio.update(project_file)
    return studio


async def recover_studio(backup: Path, network_file: Path, home: Path | str, seams: Seams | None = None) -> Studio:
    """Make a home from a copy of `keys/`, and fill it from the edges. If that is cut short, it can be run again.

    Any `network.json` that names a live edge will do, however many rotations old it is.
    """
    from peerloom.netflow.peer import Peer  # As in `Studio.visit`.

    seams = seams or Seams()
    shipped = read_network_file(network_file)
    Keyring(backup, seams).online_keys(shipped)  # Refuse another network's backup before anything is written.
    layout = Home(home)
    layout.create()
    trust = TrustStore(layout.network_file, seams.disk, shipped)
    layout.keys.mkdir(mode=0o700, exist_ok=True)
    for path in backup.glob("*.key"):
        seams.disk.write(layout.keys / path.name, path.read_bytes())
    async with Peer(trust, seams).running() as stranger:
        await stranger.refresh_trust()
    studio = Studio(home, seams)
    async with studio.visit() as peer:
        await studio.catch_up(peer)
    return studio
