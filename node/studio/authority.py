"""Changes to the charter and the roots. Each is made under a lock, on the newest charter that the home has.

That may not be the network's newest, if the home was restored or copied. So `learn_charter` comes first.
"""

import contextlib
import hashlib
import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
from msgspec.structs import replace

from peerloom.datavault.schema import schema_of
from peerloom.netflow.base.errors import MalformedError, UnreachableError, UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import decode, encode
from peerloom.netflow.charter import Bundle, Charter, Member, Role, Trust, sign_bundle
from peerloom.netflow.home import Home
from peerloom.netflow.invite import Invite
from peerloom.netflow.signing import SigningKey
from peerloom.netflow.trust_store import TrustStore, network_file_bytes
from peerloom.node.studio.keyring import PURPOSES, Keyring, root_key_beside
from peerloom.node.studio.project import read_project
from peerloom.node.studio.quorum import ReadQuorum

if TYPE_CHECKING:
    from peerloom.netflow.peer import Peer

log = logging.getLogger(__name__)

ONLINE_PURPOSES = PURPOSES[1:]
LOCAL_MARKER = "local-network"  # In the home of a studio that `peerloom up` runs.
TRAINER_SECTION = "trainer"  # The only section that does not come from the project file.


class Authority:
    def __init__(self, home: Path | str, seams: Seams | None = None) -> None:
        self.home = Path(home)
        layout = Home(home)
        if layout.role != "trainer":
            raise UsageError(f"{home} is the home of a node with the role {layout.role}; this needs the studio's home")
        self.seams = seams or Seams()
        self.trust_store = TrustStore(layout.network_file, self.seams.disk)
        self.keyring = Keyring(layout.keys, self.seams)
        self._project_link = self.home / "project-path.txt"
        self._adopted_file = self.home / "project-adopted.sha256"  # Of the project as this home last adopted it.
        self.quorum = ReadQuorum(self.home, self.seams.disk)
        self.trust_store.listeners.append(self.copy_for_local_games)
        if not self._adopted_file.exists():
            with contextlib.suppress(OSError):
                self.seams.disk.write(self._adopted_file, _project_digest(self.trust_store.current.charter))

    @property
    def is_local(self) -> bool:
        """Whether the whole network is in the folder above this home, where `peerloom up` keeps it in step."""
        return (self.home / LOCAL_MARKER).exists() and (self.home.resolve().parent / "edge-1").is_dir()

    def copy_for_local_games(self) -> None:
        if self.is_local:
            public = self.home.resolve().parent / "network.json"
            try:
                self.seams.disk.write(public, network_file_bytes(self.trust_store.current))
                public.chmod(0o644)
            except OSError as error:
                log.warning("cannot update %s: %s", public, error.strerror)

    async def learn_charter(self, peer: "Peer", ignoring: Collection[bytes] = ()) -> int:
        """Leave this home and the edges with the newest charter, and return how many edges answered.

        Raises UnreachableError if too few did to be sure. The edges in `ignoring` are not expected to answer.
        """
        self.trust_store.reload()
        held = await self.quorum.ask(peer, peer.exchange_charters, ignoring)
        if self._join_forks(list(held.values())):
            held = await self.quorum.ask(peer, peer.exchange_charters, ignoring)
        if not self.is_local and not self.quorum.is_met(peer, held, ignoring):
            silent = ", ".join(edge.name for edge in self.trust_store.current.edges if edge.key not in held)
            raise UnreachableError(f"cannot be sure of holding the newest charter: no answer from {silent}")
        return len(held)

    @property
    def project_file(self) -> Path | None:
        """Where the project file last was. The studio's own modules are imported from beside it."""
        link = self._project_link
        return Path(link.read_text(encoding="utf-8", errors="surrogateescape")) if link.exists() else None

    def member(self, name: str) -> Member | None:
        return next((member for member in self.trust_store.current.charter.members if member.name == name), None)

    def invite(self, name: str, role: Role = "edge", addresses: Sequence[str] = ()) -> Invite:
        key = SigningKey.generate(self.seams.rng)
        with self._editing() as charter:
            if not name or self.member(name):
                raise UsageError(f"the name {name!r} is taken or empty; choose another, or revoke that member first")
            for member in charter.members:
                if shared := [address for address in addresses if address in member.addresses]:
                    raise UsageError(f"{shared[0]} is already the address of {member.name!r}")
            if role == "edge":
                self.quorum.note_invited(key.public)
            self._sign(replace(charter, members=(*charter.members, Member(name, role, key.public, tuple(addresses)))))
        return Invite(key.seed, self.trust_store.current.bundle)

    def revoke(self, name: str) -> None:
        with self._editing() as charter:
            gone = self._invited(name)
            self._sign(replace(charter, members=tuple(member for member in charter.members if member != gone)))

    def move(self, name: str, addresses: Sequence[str]) -> None:
        """Give a member other bootstrap addresses."""
        with self._editing() as charter:
            old = self._invited(name)
            new = replace(old, addresses=tuple(addresses))
            self._sign(replace(charter, members=tuple(new if member == old else member for member in charter.members)))

    def update(self, project_file: Path | str, *, only_edits: bool = False) -> bool:
        """Adopt a project file, and say whether that changed the charter. An incompatible one changes nothing.

        With `only_edits`, refuse a file that would undo what another copy of this home has adopted.
        """
        project = read_project(project_file)
        with self._editing() as charter:
            sections = project.sections(schema_of(self.trust_store.current, whole=True))
            if TRAINER_SECTION in charter.sections:
                sections[TRAINER_SECTION] = charter.sections[TRAINER_SECTION]
            wanted = replace(charter, name=project.name, sections=sections)
            if wanted != charter:
                adopted = self._adopted_file.read_bytes() if self._adopted_file.exists() else b""
                if only_edits and adopted != _project_digest(charter):
                    raise UsageError(
                        f"the network's project was changed after this home last read {project_file}, which may be "
                        "out of date. Check the file, then adopt it with `peerloom network update`"
                    )
                self._sign(wanted)
            self.seams.disk.write(self._adopted_file, _project_digest(wanted))
            self.seams.disk.write(
                self._project_link, str(Path(project_file).resolve()).encode(errors="surrogateescape")
            )
        return wanted != charter

    def name_trainer(self, claim: bytes) -> None:
        with self._editing() as charter:
            self._sign(replace(charter, sections=charter.sections | {TRAINER_SECTION: claim}))

    def rotate_key(
        self,
        purposes: Collection[str] = ONLINE_PURPOSES,
        root_file: Path | None = None,
        new_root_file: Path | None = None,
    ) -> Path | None:
        """Replace keys by signing a new root. If the root key is among them, return the new one's file.

        Without `root_file`, the root key must still be on this machine.
        """
        if unknown := [purpose for purpose in purposes if purpose not in PURPOSES]:
            raise UsageError(f"there is no {unknown[0]!r} key; the keys are {', '.join(PURPOSES)}")
        with self._editing() as charter:
            trust = self.trust_store.current
            signer, written = self.root_signer(root_file), None
            fresh = {purpose: self.keyring.generate(purpose) for purpose in ONLINE_PURPOSES if purpose in purposes}
            if "root" in purposes:
                key, written = self.keyring.generate_root(self.home, new_root_file)
                fresh["root"] = key.public
            delegated = {f"{purpose}_key": key for purpose, key in fresh.items() if purpose != "trainer"}
            root = replace(trust.root, number=trust.root.number + 1, **delegated)
            members = tuple(
                replace(member, key=fresh.get("trainer", member.key)) if member.role == "trainer" else member
                for member in charter.members
            )
            roots = (*trust.bundle.roots, signer.sign("root", trust.network, encode(root)))
            # The count starts again, since a stolen admission key may have run it up to the limit.
            first = replace(charter, root_number=root.number, number=1, members=members)
            self.trust_store.offer(sign_bundle(roots, first, self.keyring.signer("admission", root.admission_key)))
        return written

    def root_signer(self, file: Path | None) -> SigningKey:
        public = self.trust_store.current.root.root_key
        usual = root_key_beside(self.home, public), self.keyring.path("root", public)
        if (file := file or next(filter(Path.exists, usual), None)) is None:
            raise UsageError(f"the root key is offline: name its file with --root-key. It began as {usual[0].name}")
        return self.keyring.signer("root", public, file)

    def _join_forks(self, held: Sequence[Trust]) -> bool:
        """If two charters share the newest number, sign one above both, and return True.

        Two copies of the home signed them, at one moment or on two sides of a partition. A member must be in both
        to stay, so no revocation is lost. The rest is as most edges have it.
        """
        with self._editing():
            ours = self.trust_store.current
            rivals = [trust for trust in held if trust.order == ours.order]
            if all(trust.charter == ours.charter for trust in rivals) or "admission" in self.keyring.lacking(ours):
                return False
            votes = Counter(trust.bundle.charter for trust in rivals)
            winner = max(rivals, key=lambda trust: (votes[trust.bundle.charter], trust.bundle.charter)).charter
            forks = [ours, *rivals]
            kept = tuple(member for member in winner.members if all(fork.member(member.key) for fork in forks))
            left_out = {member.name for fork in forks for member in fork.charter.members}
            left_out -= {member.name for member in kept}
            self._sign(replace(winner, members=kept))
        log.warning(
            "two copies of the studio each signed a charter %d.%d, and a new one replaces both. Left out: %s. "
            "Repeat any change that is missing",
            *ours.order,
            ", ".join(sorted(left_out)) or "nobody",
        )
        return True

    def _invited(self, name: str) -> Member:
        member = self.member(name)
        if member is None or member.role == "trainer":
            names = ", ".join(
                member.name for member in self.trust_store.current.charter.members if member.role != "trainer"
            )
            raise UsageError(f"no invited member is named {name!r}; the network has: {names or 'none'}")
        return member

    @contextlib.contextmanager
    def _editing(self) -> Iterator[Charter]:
        with filelock.FileLock(self.home / "charter.lock"):
            self.trust_store.reload()
            yield self.trust_store.current.charter

    def _sign(self, charter: Charter) -> None:
        trust = self.trust_store.current
        admission = self.keyring.signer("admission", trust.root.admission_key)
        bundle = sign_bundle(trust.bundle.roots, replace(charter, number=charter.number + 1), admission)
        self.trust_store.offer(within_limits(bundle).bundle)


def _project_digest(charter: Charter) -> bytes:
    project = [charter.name, *sorted(item for item in charter.sections.items() if item[0] != TRAINER_SECTION)]
    return hashlib.sha256(encode(project)).hexdigest().encode()


def within_limits(bundle: Bundle) -> Trust:
    """Check a bundle that we made, as its readers will."""
    try:
        return Trust.verified(decode(encode(bundle), Bundle))
    except MalformedError as error:
        raise UsageError(f"the charter would be past a limit: {error}") from error
