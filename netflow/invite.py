"""An invite: a new member's private key, with the charter that admits it. Whoever holds it is that member."""

from pathlib import Path

import msgspec

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import PeerloomError, UsageError
from peerloom.netflow.base.key_file import key_file_bytes, read_key_file
from peerloom.netflow.base.wire import Bytes32, Message, check_format
from peerloom.netflow.charter import Bundle, Trust
from peerloom.netflow.home import Home
from peerloom.netflow.signing import SigningKey
from peerloom.netflow.trust_store import TrustStore

INVITE_FORMAT = 1


class Invite(Message):
    secret: Bytes32
    bundle: Bundle
    format: int = INVITE_FORMAT

    @property
    def key(self) -> bytes:
        return SigningKey(self.secret).public


def write_invite(path: Path, invite: Invite) -> None:
    Disk().write(path, msgspec.json.format(msgspec.json.encode(invite)) + b"\n")


def read_invite(path: Path) -> Invite:
    try:
        invite = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=Invite)
        check_format("it", invite.format, INVITE_FORMAT)
        if Trust.verified(invite.bundle).member(invite.key) is None:
            raise UsageError("its charter does not admit its key")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, PeerloomError) as error:
        raise UsageError(f"{path} is not a valid invite: {error}") from error
    return invite


def accept_invite(path: Path, invite: Invite, disk: Disk | None = None) -> None:
    """Make `path` the invited member's home. A later invite to the same network replaces the home's identity."""
    home, disk = Home(path), disk or Disk()
    if any(home.keys.glob("admission-*")):
        raise UsageError(f"{path} is a studio's home; give the invited node a home of its own")
    home.create()
    trust_store = TrustStore(home.network_file, disk, Trust.verified(invite.bundle)).current
    member = trust_store.member(invite.key)
    if member is None:
        raise UsageError("this invite has been revoked; ask the studio for a new one")
    if home.identity_file.exists():
        present = trust_store.member(identity(home).public)
        if present is not None and present.key != invite.key:
            raise UsageError(f"{path} is already the home of {present.name!r}; give each node a home of its own")
    if home.identity_file.exists() and home.role != member.role:
        raise UsageError(f"{path} was made for the role {home.role}; give the {member.role} a home of its own")
    if member.role == "worker":
        home.worker_folder.mkdir(exist_ok=True)
    home.keys.mkdir(mode=0o700, exist_ok=True)
    disk.write(home.identity_file, key_file_bytes(invite.secret))


def identity(home: Home) -> SigningKey:
    return SigningKey(read_key_file(home.identity_file))
