"""What edges and the studio store and sign."""

import base64
import contextlib
import random

from peerloom.datavault.datasets.cleaning import Cleaning
from peerloom.datavault.datasets.records import Commit, Counts, Record, Removal, Training, VersionShard
from peerloom.datavault.exchange import signed
from peerloom.datavault.exchange.admission import admit
from peerloom.datavault.exchange.blob import BlobKind, token_blob
from peerloom.datavault.exchange.receipts import Receipt, verify_receipt
from peerloom.datavault.exchange.tickets import UploadTicket, issue_ticket, verify_ticket
from peerloom.datavault.mirror import StudioVault, records
from peerloom.datavault.mirror.bundles import MANIFEST_LOG, Manifest
from peerloom.datavault.shard import seal_bytes
from peerloom.datavault.store import packs
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import MalformedError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import decode, encode
from peerloom.netflow.trust_store import TrustStore
from peerloom.simnet.transport.hpke import seeded_sender
from tests.fuzz.target import Target, target
from tests.fuzz.targets.network import EDGE, KEYS, TRUST
from tests.support.vaults import studio_keys

CID = cid_of(b"")


@target
def receipt(_):
    def parse(data):
        assert verify_receipt(EDGE.sign("receipt", TRUST.network, data), TRUST).edge == EDGE.public

    yield Target(parse, [encode(Receipt(EDGE.public, (CID, CID)))])


@target
def ticket(_):
    def parse(data):
        with contextlib.suppress(MalformedError):
            decode(data, dict)
            data = base64.urlsafe_b64encode(KEYS.member.sign("ticket", TRUST.network, data))
        assert verify_ticket(data, TRUST, 100).expires >= 100

    issued = issue_ticket(KEYS.member, TRUST.network, 200, random.Random(0))
    yield Target(parse, [encode(UploadTicket(bytes(16), KEYS.member.public, 200)), issued])


@target
def pack(_):
    name = packs.pack_name(1, bytes(8))

    def parse(data):
        content = bytearray(data)
        for start in (place for place in range(len(data)) if data.startswith(b"PLpk", place)):
            end = start + packs.HEADER_BYTES
            content[end - 8 : end] = packs._checksum(name, bytes(content[start : end - 8]))
        for found in packs.parse(name, bytes(content)):
            assert cid_of(found.blob.data) == found.blob.cid

    blob = token_blob(bytes(range(32)))
    yield Target(parse, [bytes(9).join(2 * [packs.header(name, blob) + blob.data])], MalformedError)


@contextlib.contextmanager
def _signed_for_studio(folder, kind, seeds, sealed=lambda data: data):
    """An input is signed as the studio would sign it, checked as an edge would, and stored as a recovery would."""
    trust_store = TrustStore(folder / "network.json", Seams().disk, TRUST)

    def parse(data):
        mirror.take([admit(kind, signed.sign(kind, sealed(data), KEYS.release, TRUST).data, TRUST)])
        return vault.records("datasets"), vault.status()

    with contextlib.closing(StudioVault(folder, trust_store, studio_keys(KEYS), Seams())) as vault:
        mirror = vault.mirror
        yield Target(parse, seeds)


@target
def order(folder):
    actions = ("archive", "retire", "drop", "restore")
    seeds = [encode(signed.VaultOrder(number, action, ((CID, bytes(32)),))) for number, action in enumerate(actions)]
    with _signed_for_studio(folder, BlobKind.ORDER, seeds) as made:
        yield made


@target
def record(folder):
    def sealed(data):
        return seal_bytes(
            data, data_key=TRUST.root.data_key, info=records._info(TRUST), sender=seeded_sender(random.Random(0))
        )

    manifest = encode(Manifest("memory://a", "1-0123456789abcdef.pack", ((CID, bytes(32), 0, 1),)))
    parts = [("datasets", b"entry"), (MANIFEST_LOG, manifest)]
    seeds = [encode(records.RecordPart(log, 1, cid_of(data)[-32:], 0, 1, data)) for log, data in parts]
    with _signed_for_studio(folder, BlobKind.RECORD, seeds, sealed) as made:
        yield made


@target
def dataset_record(_):
    def parse(data):
        assert encode(decode(written := encode(decode(data, Record)), Record)) == written

    added = [VersionShard(CID, "play", 1, 1, Cleaning(None, (), {"duplicate": 1}))]
    entries = Commit(1, 0.0, "", "", "first", {"play": Counts()}, added, [CID]), Removal(1, 0.0, "erased", [CID], 1)
    yield Target(parse, [*map(encode, entries), encode(Training(1, 0.0, "bot", "a", "b"))], MalformedError)
