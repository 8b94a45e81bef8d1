"""Private keys on disk: one file for each, named by its purpose and its public half.

A rotation adds a file before it signs the root that names the key, and removes none. So the trust alone says
which keys are current, and a crash between the two steps strands an unused key and nothing else.
A root key is never written into the home, so that no backup or theft of the home includes it.
"""

import glob
from pathlib import Path

from peerloom.datavault.keys import StudioKeys
from peerloom.datavault.shard import data_public_key
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.key_file import key_file_bytes, read_key_file
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.charter import Trust
from peerloom.netflow.signing import SigningKey

PURPOSES = ("root", "admission", "release", "data", "trainer")


def _public(purpose: str, secret: bytes) -> bytes:
    return data_public_key(secret) if purpose == "data" else SigningKey(secret).public


def trainer_key(trust: Trust) -> bytes:
    return next(member.key for member in trust.charter.members if member.role == "trainer")


def root_key_beside(home: Path, public: bytes) -> Path:
    """Where a new root key is left, for a person to take offline."""
    home = home.resolve()
    return home.parent / f"{home.name}-root-{public.hex()[:16]}.key"


def root_keys_beside(home: Path) -> list[Path]:
    """The root keys that still lie beside the home, and should be moved offline."""
    home = home.resolve()
    return sorted(home.parent.glob(f"{glob.escape(home.name)}-root-*.key"))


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

    def generate_root(self, home: Path, file: Path | None = None) -> tuple[SigningKey, Path]:
        """Write a new root key to `file`, or else beside the home."""
        key = SigningKey.generate(self._seams.rng)
        file = file or root_key_beside(home, key.public)
        if file.resolve().is_relative_to(home.resolve()):
            raise UsageError(f"the root key must not be kept in the home; {file} is inside {home}")
        if file.exists():
            raise UsageError(f"{file} exists already, and may be another root key; name a new file")
        try:
            self._seams.disk.write(file, key_file_bytes(key.seed))
        except OSError as error:
            raise UsageError(
                f"cannot write the root key to {file}: {error.strerror}; name another file with --new-root-key"
            ) from error
        return key, file

    def lacking(self, trust: Trust) -> list[str]:
        """The purposes whose current online key is not here."""
        root = trust.root
        current = {"admission": root.admission_key, "release": root.release_key, "data": root.data_key}
        current["trainer"] = trainer_key(trust)
        return [purpose for purpose, public in current.items() if not self.path(purpose, public).exists()]

    def lost_data_keys(self, trust: Trust) -> list[bytes]:
        """The public halves of the data keys, past or current, that are not here."""
        keys = dict.fromkeys(root.data_key for root in trust.roots)
        return [key for key in keys if not self.path("data", key).exists()]

    def check_complete(self, trust: Trust) -> None:
        if lacking := self.lacking(trust):
            raise UsageError(
                f"{self._folder} lacks these current keys of the network: {', '.join(lacking)}. Copy them there from "
                "the newest key backup. If there is none, `peerloom network rotate-key --root-key FILE` replaces them"
            )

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
        self.check_complete(trust)
        lost = self.lost_data_keys(trust)
        data_keys = dict.fromkeys(root.data_key for root in trust.roots if root.data_key not in lost)
        return StudioKeys(
            member=self.signer("trainer", trainer_key(trust)),
            admission=self.signer("admission", trust.root.admission_key),
            release=self.signer("release", trust.root.release_key),
            data=[self.secret("data", key) for key in data_keys],
        )
