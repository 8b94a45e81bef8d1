"""Private keys on disk: one file for each, named by its purpose and its public half.

A rotation adds a file before it signs the root that names the key, and removes none. So the trust alone says
which keys are current, and a crash between the two steps strands an unused key and nothing else.
"""

from pathlib import Path

from peerloom.datavault.keys import StudioKeys
from peerloom.datavault.shard import data_public_key
from peerloom.netflow.charter import Trust
from peerloom.netflow.errors import UsageError
from peerloom.netflow.seams import Seams
from peerloom.netflow.signing import SigningKey
from peerloom.node.key_file import key_file_bytes, read_key_file

PURPOSES = ("root", "admission", "release", "data", "trainer")


def _public(purpose: str, secret: bytes) -> bytes:
    return data_public_key(secret) if purpose == "data" else SigningKey(secret).public


def trainer_key(trust: Trust) -> bytes:
    return next(member.key for member in trust.charter.members if member.role == "trainer")


class Keyring:
    def __init__(self, folder: Path, seams: Seams) -> None:
        self._folder = folder
        self._seams = seams

    def path(self, purpose: str, public: bytes) -> Path:
        return self._folder / f"{purpose}-{public.hex()[:16]}.key"

    def generate(self, purpose: str) -> bytes:
        """Store a new key, and return its public half."""
        secret = self._seams.rng.randbytes(32)
        public = _public(purpose, secret)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._seams.disk.write(self.path(purpose, public), key_file_bytes(secret))
        return public

    def secret(self, purpose: str, public: bytes, file: Path | None = None) -> bytes:
        """The private half of `public`, from the keyring or from a `file` that is kept elsewhere."""
        path = file or self.path(purpose, public)
        if not path.exists():
            raise UsageError(f"the {purpose} key {path} is missing; restore it from the key backup")
        secret = read_key_file(path)
        if _public(purpose, secret) != public:
            raise UsageError(f"{path} is not this network's current {purpose} key")
        return secret

    def signer(self, purpose: str, public: bytes, file: Path | None = None) -> SigningKey:
        return SigningKey(self.secret(purpose, public, file))

    def online_keys(self, trust: Trust) -> StudioKeys:
        return StudioKeys(
            member=self.signer("trainer", trainer_key(trust)),
            admission=self.signer("admission", trust.root.admission_key),
            release=self.signer("release", trust.root.release_key),
            data=[self.secret("data", key) for key in dict.fromkeys(root.data_key for root in trust.roots)],
        )
