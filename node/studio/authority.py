"""Changes to the charter and the roots. Each is made under a lock, on the newest charter that the home has."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import filelock
from msgspec.structs import replace

from peerloom.datavault.schema import schema_of
from peerloom.netflow.charter import Bundle, Charter, Member, Role, Trust, sign_bundle
from peerloom.netflow.errors import MalformedError, UsageError
from peerloom.netflow.seams import Seams
from peerloom.netflow.signing import SigningKey
from peerloom.netflow.trust_store import TrustStore
from peerloom.netflow.wire import decode, encode
from peerloom.node.home import Home
from peerloom.node.invite import Invite
from peerloom.node.project import read_project
from peerloom.node.studio.keyring import PURPOSES, Keyring

ONLINE_PURPOSES = PURPOSES[1:]


class Authority:
    def __init__(self, home: Path | str, seams: Seams | None = None) -> None:
        self.home = Path(home)
        layout = Home(home)
        if layout.role != "trainer":
            raise UsageError(f"{home} is the home of a node with the role {layout.role}; this needs the studio's home")
        self.seams = seams or Seams()
        self.trust = TrustStore(layout.network_file, self.seams.disk)
        self.keyring = Keyring(layout.keys, self.seams)
        self._project_link = self.home / "project-path.txt"

    @property
    def project_file(self) -> Path | None:
        """Where the project file last was. The studio's own modules are imported from beside it."""
        return Path(self._project_link.read_text(encoding="utf-8")) if self._project_link.exists() else None

    def member(self, name: str) -> Member | None:
        return next((member for member in self.trust.trust.charter.members if member.name == name), None)

    def invite(self, name: str, role: Role = "edge", addresses: Sequence[str] = ()) -> Invite:
        key = SigningKey.generate(self.seams.rng)
        with self._editing() as charter:
            if not name or self.member(name):
                raise UsageError(f"the name {name!r} is taken or empty; choose another, or revoke that member first")
            for member in charter.members:
                if shared := [address for address in addresses if address in member.addresses]:
                    raise UsageError(f"{shared[0]} is already the address of {member.name!r}")
            self._sign(replace(charter, members=(*charter.members, Member(name, role, key.public, tuple(addresses)))))
        return Invite(key.seed, self.trust.trust.bundle)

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

    def update(self, project_file: Path | str) -> bool:
        """Adopt a project file, and say whether that changed the charter. An incompatible one changes nothing."""
        project = read_project(project_file)
        with self._editing() as charter:
            wanted = replace(charter, name=project.name, sections=project.sections(schema_of(self.trust.trust)))
            if wanted != charter:
                self._sign(wanted)
            self.seams.disk.write(self._project_link, str(Path(project_file).resolve()).encode())
        return wanted != charter

    def rotate_key(self, purposes: Collection[str] = ONLINE_PURPOSES, root_file: Path | None = None) -> None:
        """Replace keys by signing a new root, with the root key from the keyring or from `root_file`."""
        if unknown := [purpose for purpose in purposes if purpose not in PURPOSES]:
            raise UsageError(f"there is no {unknown[0]!r} key; the keys are {', '.join(PURPOSES)}")
        with self._editing() as charter:
            trust = self.trust.trust
            usual = self.keyring.path("root", trust.root.root_key)
            if root_file is None and not usual.exists():
                raise UsageError(f"the root key is offline: name its file, {usual.name}, with --root-key")
            signer = self.keyring.signer("root", trust.root.root_key, root_file)
            fresh = {purpose: self.keyring.generate(purpose) for purpose in PURPOSES if purpose in purposes}
            delegated = {f"{purpose}_key": key for purpose, key in fresh.items() if purpose != "trainer"}
            root = replace(trust.root, number=trust.root.number + 1, **delegated)
            members = tuple(
                replace(member, key=fresh.get("trainer", member.key)) if member.role == "trainer" else member
                for member in charter.members
            )
            roots = (*trust.bundle.roots, signer.sign("root", trust.network, encode(root)))
            # The count starts again, since a stolen admission key may have run it up to the limit.
            first = replace(charter, root_number=root.number, number=1, members=members)
            self.trust.offer(sign_bundle(roots, first, self.keyring.signer("admission", root.admission_key)))

    def _invited(self, name: str) -> Member:
        member = self.member(name)
        if member is None or member.role == "trainer":
            names = ", ".join(member.name for member in self.trust.trust.charter.members if member.role != "trainer")
            raise UsageError(f"no invited member is named {name!r}; the network has: {names or 'none'}")
        return member

    @contextlib.contextmanager
    def _editing(self) -> Iterator[Charter]:
        with filelock.FileLock(self.home / "charter.lock"):
            self.trust.reload()
            yield self.trust.trust.charter

    def _sign(self, charter: Charter) -> None:
        trust = self.trust.trust
        admission = self.keyring.signer("admission", trust.root.admission_key)
        bundle = sign_bundle(trust.bundle.roots, replace(charter, number=charter.number + 1), admission)
        self.trust.offer(within_limits(bundle).bundle)


def within_limits(bundle: Bundle) -> Trust:
    """Check a bundle that we made, as its readers will."""
    try:
        return Trust.verified(decode(encode(bundle), Bundle))
    except MalformedError as error:
        raise UsageError(f"the charter would be past a limit: {error}") from error
