import contextlib
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from peerloom.netflow.base.disk import Disk
from peerloom.netflow.base.errors import MalformedError, UntrustedError, UsageError
from peerloom.netflow.base.wire import decode, encode
from peerloom.netflow.charter import Bundle, Member, Trust, sign_bundle
from peerloom.netflow.trust_store import TrustStore, network_file_bytes, read_network_file
from tests.support.networks import Keys, make_root, make_trust

KEYS, OTHER, THIRD = (Keys.generate(random.Random(seed)) for seed in range(3))
FIRST = make_trust(KEYS)


def numbered(number, keys=KEYS, **changes):
    return sign_bundle(FIRST.bundle.roots, replace(FIRST.charter, number=number, **changes), keys.admission)


def rotated(keys, signer=KEYS, number=2):
    roots = [*FIRST.bundle.roots, signer.root.sign("root", FIRST.network, encode(make_root(keys, number)))]
    return sign_bundle(roots, replace(FIRST.charter, root_number=2), keys.admission)


@given(st.permutations([numbered(2), numbered(3), numbered(2**62), rotated(OTHER)]))
def test_a_new_root_outranks_every_charter_in_any_order(bundles):
    trust = FIRST
    for bundle in bundles:
        trust = trust.advanced(bundle)
    assert (trust.order, trust.release_epoch) == ((2, 1), 2)


def test_the_release_epoch_moves_only_with_the_release_key():
    assert FIRST.advanced(rotated(OTHER._replace(release=KEYS.release))).release_epoch == 1


@pytest.mark.parametrize(
    "bundle",
    [
        numbered(2, OTHER),
        rotated(OTHER, signer=OTHER),
        rotated(OTHER, number=3),
        make_trust(OTHER).bundle,
        numbered(2, root_number=2),
    ],
    ids=["charter's signer", "root's signer", "root's number", "network", "charter's root"],
)
def test_a_forged_bundle_is_refused(bundle):
    with pytest.raises(UntrustedError):
        FIRST.advanced(bundle)


def test_a_fork_of_the_chain_is_refused():
    with pytest.raises(UntrustedError, match="contradicts"):
        FIRST.advanced(rotated(OTHER)).advanced(rotated(THIRD))


def test_a_key_is_listed_once():
    with pytest.raises(MalformedError, match="twice"):
        FIRST.advanced(numbered(2, members=(Member("a", "edge", bytes(32)), Member("b", "trainer", bytes(32)))))


@given(st.data())
def test_no_damage_makes_another_valid_bundle(data):
    raw = bytearray(encode(numbered(2)))
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises((MalformedError, UntrustedError)):
        Trust.verified(decode(raw, Bundle))


@given(st.binary(max_size=8), st.integers(0, 700))
def test_a_damaged_network_file_is_refused_or_the_same(tmp_path_factory, junk, place):
    good, path = network_file_bytes(FIRST), tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(good[:place] + junk + good[place + len(junk) :])
    with contextlib.suppress(UsageError):
        assert read_network_file(path) == FIRST


def test_a_network_file_may_have_a_byte_order_mark_and_windows_line_ends(tmp_path):
    (tmp_path / "n.json").write_bytes(b"\xef\xbb\xbf" + network_file_bytes(FIRST).replace(b"\n", b"\r\n"))
    assert read_network_file(tmp_path / "n.json") == FIRST


def test_a_store_never_goes_back(tmp_path):
    path, calls = tmp_path / "network.json", []
    store, beside = TrustStore(path, Disk(), FIRST), TrustStore(path, Disk())
    store.listeners.append(lambda: calls.append(store.current.order))
    beside.offer(numbered(5))
    assert store.offer(numbered(3))
    assert not store.offer(numbered(4))
    assert calls == [(1, 5)]
    assert TrustStore(path, Disk(), FIRST).current.order == (1, 5)
    with pytest.raises(UsageError, match="another network"):
        TrustStore(path, Disk(), make_trust(OTHER))


def test_a_newer_charter_replaces_a_damaged_file(tmp_path):
    store = TrustStore(tmp_path / "network.json", Disk(), FIRST)
    store.path.write_text("{")
    store.offer(numbered(2))
    assert read_network_file(store.path).order == (1, 2)
