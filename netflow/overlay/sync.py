"""`net.sync`: two peers exchange charters and address records, and each keeps the newer.

A dialer runs it before anything else. Members run it with each other after every change, and every
peer repeats it periodically. When both ends agree already, it costs about a hundred bytes each way.
"""

import logging
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta

from peerloom.netflow.base.errors import MalformedError, RefusedError, UntrustedError
from peerloom.netflow.base.wire import Bytes32, Count, Message, decode, encode
from peerloom.netflow.charter import MEMBERS_MAX, Bundle, Trust
from peerloom.netflow.links.connection import Connection
from peerloom.netflow.links.manager import ConnectionManager
from peerloom.netflow.methods import Caller, Method
from peerloom.netflow.overlay.address_book import AddressBook
from peerloom.netflow.rpc import client
from peerloom.netflow.signing import SigningKey, unverified_payload, verify

logger = logging.getLogger(__name__)

_VOUCHER = "voucher"


class Voucher(Message):
    """A member lets the holder of a fresh identity act for it. Only that holder can present it."""

    member: Bytes32
    holder: Bytes32


class SyncState(Message):
    network: Bytes32
    root_number: Count = 0
    charter_number: Count = 0
    digest: Annotated[bytes, Meta(max_length=32)] = b""  # Of the sender's address records.
    bundle: Bundle | None = None
    records: Annotated[tuple[bytes, ...], Meta(max_length=MEMBERS_MAX)] = ()
    voucher: Annotated[bytes, Meta(max_length=256)] = b""

    @property
    def order(self) -> tuple[int, int]:
        return self.root_number, self.charter_number


SYNC = Method("net.sync", SyncState, SyncState, request_bytes_max=2**22, answer_bytes_max=2**22, timeout_s=10)


class CharterSync:
    def __init__(
        self,
        manager: ConnectionManager,
        address_book: AddressBook,
        vouch: SigningKey | None,
        on_records: Callable[[], None],
    ) -> None:
        self._manager = manager
        self._address_book = address_book
        self._on_records = on_records
        self._voucher = b""
        if vouch is not None:
            self._voucher = vouch.sign(
                _VOUCHER, manager.trust_store.current.network, encode(Voucher(vouch.public, manager.key))
            )

    async def run_with(self, connection: Connection) -> None:
        edges_only = not self._manager.is_member
        theirs = await client.call(connection, SYNC, self._state(None, edges_only))
        self._adopt(connection.key, theirs)
        push = self._state(theirs, edges_only)
        if push.bundle is not None or (push.records and not edges_only):
            self._adopt(connection.key, await client.call(connection, SYNC, push))

    async def read_charter(self, connection: Connection) -> Trust:
        """The other end's charter, even if it has the same number as ours."""
        network, digest = self._manager.trust_store.current.network, self._address_book.digest(edges_only=True)
        theirs = await client.call(connection, SYNC, SyncState(network, digest=digest))
        if theirs.bundle is None:
            raise MalformedError("the peer did not show its charter")
        self._adopt(connection.key, theirs)  # Refuses one that is forged, or of another network.
        return Trust.verified(theirs.bundle)

    async def answer(self, caller: Caller, theirs: SyncState) -> SyncState:
        trust = self._manager.trust_store.current
        if theirs.network != trust.network:
            raise RefusedError("wrong_network", "this peer belongs to another network")
        self._adopt(caller.key, theirs)
        if theirs.voucher:
            self._accept_voucher(caller.key, theirs.voucher)
        return self._state(theirs, edges_only=not self._is_member(caller.key), with_voucher=False)

    def _state(self, theirs: SyncState | None, edges_only: bool, with_voucher: bool = True) -> SyncState:
        """Our state, and whatever a peer in state `theirs` lacks."""
        trust = self._manager.trust_store.current
        digest = self._address_book.digest(edges_only=edges_only)
        lacks_records = theirs is not None and theirs.digest != digest
        return SyncState(
            trust.network,
            *trust.order,
            digest,
            trust.bundle if theirs is not None and theirs.order < trust.order else None,
            tuple(self._address_book.envelopes(edges_only=edges_only)) if lacks_records else (),
            self._voucher if with_voucher else b"",
        )

    def _adopt(self, key: bytes, theirs: SyncState) -> None:
        try:
            if theirs.bundle is not None:
                self._manager.trust_store.offer(theirs.bundle, must_save=False)
            if self._is_member(key) and self._address_book.offer(theirs.records):
                self._on_records()
        except (MalformedError, UntrustedError):
            self._manager.penalize(key, "sync_forged")
            raise
        except Exception:
            self._manager.counters["handler_crashed"] += 1
            logger.exception("a listener failed on a new charter")

    def _is_member(self, key: bytes) -> bool:
        return any(connection.caller.member for connection in self._manager.connections.get(key, ()))

    def _accept_voucher(self, key: bytes, envelope: bytes) -> None:
        try:
            voucher = decode(unverified_payload(envelope), Voucher)
            verify(voucher.member, _VOUCHER, self._manager.trust_store.current.network, envelope)
            if voucher.holder != key:
                raise UntrustedError("the voucher is for another peer")
        except (MalformedError, UntrustedError):
            self._manager.penalize(key, "voucher_forged")
            raise
        for connection in self._manager.connections.get(key, ()):
            if connection.caller.member is None:
                connection.voucher = voucher.member
                self._manager.classify(connection)
