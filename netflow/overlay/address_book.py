"""Where members can be reached today: the charter's addresses, and newer ones that each member signs for itself."""

import contextlib
import hashlib
import logging
from collections.abc import Iterable, Sequence

from peerloom.netflow.base.errors import PeerloomError, UsageError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import Bytes32, Count, Message, decode, encode
from peerloom.netflow.charter import Addresses
from peerloom.netflow.links.sockets.address import Address, parse_address
from peerloom.netflow.signing import SigningKey, unverified_payload, verify
from peerloom.netflow.trust_store import TrustStore

logger = logging.getLogger(__name__)

RECORD_FORMAT = 1
ADDRESSES_MAX = 8
_PURPOSE = "addresses"


class AddressRecord(Message):
    key: Bytes32
    serial: Count
    addresses: Addresses
    format: int = RECORD_FORMAT


class AddressBook:
    """Kept in a file beside the trust store, so a node that restarts still finds edges that have moved."""

    def __init__(self, trust_store: TrustStore, seams: Seams) -> None:
        self._trust_store = trust_store
        self._seams = seams
        self._path = trust_store.path.with_suffix(".addresses")
        self._records: dict[bytes, tuple[AddressRecord, bytes]] = {}
        self._own: tuple[SigningKey, tuple[str, ...]] | None = None
        with contextlib.suppress(OSError, PeerloomError):  # Only a cache.
            for envelope in decode(self._path.read_bytes(), list[bytes]):
                self._take(envelope)

    def addresses(self, key: bytes) -> list[str]:
        member = self._trust_store.current.member(key)
        signed = self._records[key][0].addresses if key in self._records else ()
        return [] if member is None else list(dict.fromkeys([*signed, *member.addresses]))

    def envelopes(self, *, edges_only: bool) -> list[bytes]:
        """The signed records. Non-members get only those of edges, since they never dial the trainer."""
        members = self._trust_store.current.edges if edges_only else self._trust_store.current.charter.members
        return [self._records[member.key][1] for member in members if member.key in self._records]

    def digest(self, *, edges_only: bool) -> bytes:
        return hashlib.sha256(b"".join(self.envelopes(edges_only=edges_only))).digest()

    def to_advertise(self, key: bytes, bound: Sequence[Address]) -> Sequence[Address]:
        """Which of `bound` to publish. An edge with a public address in the charter leaves out its LAN addresses."""
        member = self._trust_store.current.member(key)
        with contextlib.suppress(UsageError):
            listed = [parse_address(address) for address in (member.addresses if member else ())]
            if not all(address.is_private for address in listed):
                return [address for address in bound if not address.is_private] or listed
        return bound

    def publish(self, key: SigningKey, addresses: Sequence[Address]) -> None:
        self._own = key, tuple(map(str, addresses[:ADDRESSES_MAX]))
        if self._sign_own():
            self._save()

    def offer(self, envelopes: Iterable[bytes]) -> bool:
        """Adopt the newer records, and say whether there were any. Raises if one is forged."""
        if not sum(map(self._take, envelopes)):
            return False
        self._sign_own()  # A record of our own, from before our disk was wiped, may have a higher serial than ours.
        self._save()
        return True

    def _take(self, envelope: bytes) -> bool:
        record = decode(unverified_payload(envelope), AddressRecord)
        held, signed = self._records.get(record.key, (None, b""))
        if held is not None and (record.serial, envelope) <= (held.serial, signed):
            return False
        if record.format != RECORD_FORMAT or self._trust_store.current.member(record.key) is None:
            return False
        verify(record.key, _PURPOSE, self._trust_store.current.network, envelope)
        self._records[record.key] = record, envelope
        return True

    def _sign_own(self) -> bool:
        """Sign our addresses, unless others already know them from the charter or from our last record."""
        if self._own is None:
            return False
        key, addresses = self._own
        record, _ = self._records.get(key.public, (None, b""))
        known = record or self._trust_store.current.member(key.public)
        if known is not None and known.addresses == addresses:
            return False
        serial = max(int(self._seams.now()), record.serial + 1 if record else 0)
        record = AddressRecord(key.public, serial, addresses)
        self._records[key.public] = record, key.sign(_PURPOSE, self._trust_store.current.network, encode(record))
        return True

    def _save(self) -> None:
        try:
            self._seams.disk.write(self._path, encode(self.envelopes(edges_only=False)), durable=False)
        except OSError as error:
            logger.warning("cannot save members' addresses: %s", error.strerror)
