import random
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.datavault.edge.placement import PlacementView, is_surplus, plan, ranked
from peerloom.datavault.edge.uploads.quorum_write import QuorumWrite
from peerloom.datavault.exchange.admission import admit
from peerloom.datavault.exchange.batches import batches
from peerloom.datavault.exchange.blob import NO_TAG, Blob, BlobKind
from peerloom.datavault.exchange.receipts import sign_receipt, verify_receipt
from peerloom.datavault.exchange.signed import VaultOrder, sign
from peerloom.datavault.exchange.tickets import issue_ticket, verify_ticket
from peerloom.datavault.mirror.retention import DAY_S, Listed, expired
from peerloom.datavault.policy import VaultPolicy
from peerloom.datavault.settings import convert
from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import MalformedError, UntrustedError, UsageError
from peerloom.netflow.base.wire import encode
from peerloom.netflow.charter import Member
from peerloom.netflow.signing import SigningKey
from tests.support.networks import Keys, make_trust

EDGES = tuple(bytes([number]) * 32 for number in range(10))
KEYS, EDGE_KEY = Keys.generate(random.Random(0)), SigningKey(bytes(32))
TRUST = make_trust(KEYS, [Member("studio", "trainer", KEYS.member.public), Member("edge", "edge", EDGE_KEY.public)])
some_edges = st.frozensets(st.sampled_from(EDGES))
some_cid = st.binary(max_size=4).map(cid_of)


def test_ranking_spreads_evenly_and_a_new_edge_moves_only_its_share():
    cids = [cid_of(bytes([a, b])) for a in range(10) for b in range(200)]
    load = Counter(edge for cid in cids for edge in ranked(cid, EDGES)[:3])
    assert 0.85 < min(load.values()) / 600 < max(load.values()) / 600 < 1.15
    assert all(set(ranked(cid, EDGES)[:3]) - set(ranked(cid, EDGES[1:])[:3]) <= {EDGES[0]} for cid in cids)


@given(
    some_cid, some_edges, st.lists(st.tuples(some_edges, some_edges, some_edges, some_edges), min_size=10, max_size=10)
)
def test_the_three_best_holders_never_let_go_whatever_each_believes(cid, holders, beliefs):
    """A copy goes only once the edges that outrank it have proved theirs, which only true holders can."""
    for me, (lost, down, full, suspected) in zip(ranked(cid, holders)[:3], beliefs, strict=False):
        view = PlacementView(me, 3, tuple(edge for edge in EDGES if edge not in lost), down, full, suspected - {me})
        found = plan(cid, EDGES, view)
        assert not (is_surplus(found, view) and holders.issuperset(found.targets))


@given(some_cid, some_edges, some_edges, some_edges)
def test_an_upload_finds_a_quorum_whenever_there_is_one_and_makes_no_spare_copy(cid, working, down, full):
    blob = Blob(BlobKind.SHARD, cid, NO_TAG, b"")
    write, stored = QuorumWrite([blob], EDGES, PlacementView(EDGES[0], 3, EDGES, down, full), 2), []
    while sends := write.next_sends():
        for edge in sends:
            stored += [edge] * (edge in working)
            write.answered(edge, [blob], [cid] * (edge in working))
    assert write.has_quorum == (len(working) >= 2)
    assert min(3, len(working - down - full)) <= len(set(stored)) == len(stored) <= 3


def test_a_silent_edge_is_passed_over_once_it_is_overdue():
    blob = Blob(BlobKind.SHARD, cid_of(b""), NO_TAG, b"")
    write = QuorumWrite([blob], EDGES, PlacementView(EDGES[0], 3, EDGES), 2)
    first, *_ = write.next_sends()
    write.answered(first, [blob], [blob.cid])
    assert not write.next_sends()
    assert list(write.next_sends(overdue=True)) == [ranked(blob.cid, EDGES)[3]]


@given(st.lists(st.integers(0, 30)), st.integers(1, 5))
def test_batches_keep_the_order_and_the_limits(sizes, count):
    runs = list(batches(sizes, int, count=count, size=20))
    assert [size for run in runs for size in run] == sizes
    assert all(0 < len(run) <= count and (sum(run) <= 20 or len(run) == 1) for run in runs)


@pytest.mark.parametrize(
    ("days", "gb", "count"), [(None, None, 0), (7.5, None, 3), (None, 4, 6), (1.5, 4, 9), (None, 0, 10)]
)
def test_retention_takes_the_oldest(days, gb, count):
    shards = [Listed(bytes([day]), 10**9, day * DAY_S) for day in range(10)]
    assert list(expired(shards, 10**10, 10 * DAY_S, days, gb)) == shards[:count]


@pytest.mark.parametrize("table", [{"copies": 1}, {"keep_day": 3}, {"keep_gb": float("nan")}, {"ticket_keys": ["ab"]}])
def test_a_bad_policy_is_refused_by_its_key(table):
    with pytest.raises(UsageError, match=next(iter(table))):
        convert(table, VaultPolicy, "vault")


SIGNED = [
    (sign_receipt(EDGE_KEY, TRUST, [cid_of(b"")]), lambda data: verify_receipt(data, TRUST)),
    (issue_ticket(KEYS.member, TRUST.network, 9, random.Random(0)), lambda data: verify_ticket(data, TRUST, 0)),
    (sign(BlobKind.RECORD, b"sealed", KEYS.release, TRUST).data, lambda data: admit(BlobKind.RECORD, data, TRUST)),
    (
        sign(BlobKind.ORDER, encode(VaultOrder(1, "drop", ())), KEYS.release, TRUST).data,
        lambda data: admit(BlobKind.ORDER, data, TRUST),
    ),
]


@pytest.mark.parametrize(("genuine", "parse"), SIGNED, ids=["receipt", "ticket", "record", "order"])
@given(place=st.integers(0, 200), cut=st.integers(0, 3), noise=st.binary(max_size=3))
def test_an_altered_envelope_is_refused_or_says_the_same(genuine, parse, place, cut, noise):
    expected = parse(genuine)
    with suppress(MalformedError, UntrustedError):
        assert parse(genuine[:place] + noise + genuine[place + cut :]) == expected


@given(st.sampled_from(BlobKind), st.binary(max_size=200))
def test_admission_names_a_blob_by_its_bytes_or_refuses_it(kind, data):
    with suppress(MalformedError, UntrustedError):
        assert admit(kind, data, TRUST)[:2] == (kind, cid_of(data))
        assert kind != BlobKind.NOTE


def test_a_record_is_no_order():
    with pytest.raises(UntrustedError):
        admit(BlobKind.ORDER, sign(BlobKind.RECORD, encode(VaultOrder(1, "drop", ())), KEYS.release, TRUST).data, TRUST)
