"""Envelopes, charters, addresses, and the files that carry trust."""

import random

from msgspec.structs import replace

from peerloom.datavault.policy import VaultPolicy, policy_of
from peerloom.datavault.schema import RowCodec, schema_of
from peerloom.netflow.base.cid import cid_of, cid_text, parse_cid
from peerloom.netflow.base.errors import MalformedError, UsageError
from peerloom.netflow.base.key_file import key_file_bytes, read_key_file
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import decode, encode
from peerloom.netflow.charter import Bundle, Charter, Member, Trust, network_id
from peerloom.netflow.invite import Invite, read_invite, write_invite
from peerloom.netflow.links.sockets.address import parse_address
from peerloom.netflow.overlay.address_book import AddressBook, AddressRecord
from peerloom.netflow.signing import SigningKey, verify
from peerloom.netflow.trust_store import TrustStore, network_file_bytes, read_network_file
from peerloom.node.edge.addresses import listening_for
from peerloom.node.releases.model_spec import models_of
from peerloom.node.studio.project import read_project
from peerloom.simnet.demo.dungeon import PROJECT_FILE
from tests.fuzz.target import Target, target, text, written
from tests.support.networks import Keys, make_root, make_trust

KEYS, EDGE = Keys.generate(random.Random(0)), SigningKey(bytes(32))
MEMBERS = (Member("studio", "trainer", KEYS.member.public), Member("a", "edge", EDGE.public, ("/ip4/127.0.0.1/tcp/1",)))
TRUST = make_trust(KEYS, MEMBERS, {"vault": encode(VaultPolicy())})


@target
def envelope(_):
    def parse(data):
        assert verify(EDGE.public, "note", TRUST.network, data) == b"signed"

    yield Target(parse, [EDGE.sign("note", TRUST.network, b"signed")])


@target
def charter(_):
    def parse(data):
        first, later, payload = decode(data, tuple[bytes, list[bytes], bytes])
        network = network_id(first)
        roots = [KEYS.root.sign("root", network, root) for root in (first, *later)]
        trust = TRUST.advanced(decode(encode(Bundle(roots, KEYS.admission.sign("charter", network, payload))), Bundle))
        assert trust.order >= TRUST.order and trust.release_epoch <= trust.root.number  # noqa: PT018
        assert Trust.verified(trust.bundle) == trust

    second = replace(TRUST.charter, root_number=2)
    yield Target(parse, [encode([encode(make_root(KEYS)), [encode(make_root(KEYS, 2))], encode(second)])])


@target
def charter_sections(_):
    def parse(data):
        trust = Trust(TRUST.network, TRUST.roots, Charter(1, 1, "", (), decode(data, dict[str, bytes])), TRUST.bundle)
        for stream in schema_of(trust).streams.values():
            assert RowCodec(stream.fields).size == stream.row_bytes
        return models_of(trust), policy_of(trust)

    yield Target(parse, [encode(read_project(PROJECT_FILE).sections(None))], MalformedError)


@target
def address(_):
    def parse(data):
        parsed = parse_address(text(data))
        assert parse_address(str(parsed)) == parsed
        return parsed.is_private, parsed.is_wildcard, listening_for(str(parsed))

    yield Target(
        parse,
        [
            b"/ip6/::1/tcp/1",
            b"a.example:80",
            b"[::1]:1",
            b"/dns4/a.example/tcp/1/tls/ws/http-path/a%2Fb",
            b"wss://a.example/b",
        ],
        UsageError,
    )


@target
def address_record(folder):
    trust_store = TrustStore(folder / "network.json", Seams().disk, TRUST)

    def parse(data):
        (folder / "network.addresses").unlink(missing_ok=True)
        directory = AddressBook(trust_store, Seams())
        directory.offer([EDGE.sign("addresses", TRUST.network, data)])
        assert AddressBook(trust_store, Seams()).addresses(EDGE.public) == directory.addresses(EDGE.public)

    yield Target(parse, [encode(AddressRecord(EDGE.public, 1, ("/ip4/127.0.0.1/tcp/2",)))])


@target
def cid(_):
    def parse(data):
        assert cid_text(parse_cid(text(data))) == text(data)

    yield Target(parse, [cid_text(cid_of(b"")).encode()])


@target
def network_file(folder):
    def parse(data):
        assert read_network_file(written(folder / "network.json", data)) == TRUST

    yield Target(parse, [network_file_bytes(TRUST)], UsageError)


@target
def invite(folder):
    def parse(data):
        assert read_invite(written(folder / "invite", data)).key == EDGE.public

    write_invite(folder / "invite", Invite(EDGE.seed, TRUST.bundle))
    yield Target(parse, [(folder / "invite").read_bytes()], UsageError)


@target
def key_file(folder):
    yield Target(lambda data: SigningKey(read_key_file(written(folder / "key", data))), [key_file_bytes(EDGE.seed)])
