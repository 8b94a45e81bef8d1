"""Formats, paths, chains and cohorts, with no network."""

import contextlib
import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.errors import MalformedError, UntrustedError
from peerloom.netflow.base.seams import Seams
from peerloom.netflow.base.wire import encode
from peerloom.netflow.trust_store import TrustStore
from peerloom.node.models import Port, Signature
from peerloom.node.releases.format import SMALL_BYTES_MAX, Heartbeat, Release, ReleasePlan, Step, Trial, opened, sign
from peerloom.node.releases.protocol import ReleaseUpdate
from peerloom.node.releases.trusted import TrustedReleases
from peerloom.node.sidecar.releases.cohorts import in_cohort, unit_of
from peerloom.node.sidecar.releases.paths import cheapest_path, cost
from peerloom.trainer.registry.chains import CHAIN_MAX, listed_steps
from peerloom.trainer.registry.model_log import parse_entry
from tests.support.networks import Keys, make_trust

KEYS = Keys.generate(random.Random(0))
TRUST = make_trust(KEYS)
PORTS = Signature((Port("x", "float32", (2,)),), (Port("y", "float32", ()),))


def name(number):
    return None if number is None else f"{number:064x}"


def step(base, target, size=100):
    return Step(name(base), name(target), size, cid_of(b"%r %r" % (base, target)))


def release(number, model="bot", **changes):
    fields = {"plan": ReleasePlan(name(1)), "signatures": {name(1): PORTS}, "steps": (step(None, 1),)}
    return Release(epoch=1, number=number, issued_at=0.0, model=model, **fields | changes)


def signed(statement):
    return sign(statement, KEYS.release, TRUST.network)


@pytest.fixture(scope="module")
def trust(tmp_path_factory):
    return TrustStore(tmp_path_factory.mktemp("trust") / "network.json", Seams().disk, TRUST)


@given(st.data())
def test_no_change_to_a_signed_release_is_accepted(data):
    envelope = bytearray(signed(release(1)))
    assert opened(bytes(envelope), Release, TRUST) == release(1)
    envelope[data.draw(st.integers(0, len(envelope) - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises((MalformedError, UntrustedError)):
        opened(bytes(envelope), Release, TRUST)


@given(st.integers(0, 400), st.integers(0, 8), st.binary(max_size=12), st.sampled_from([Release, Heartbeat]))
def test_even_signed_bytes_parse_or_raise_the_declared_error(place, cut, inserted, kind):
    payload = encode(release(1))
    payload = payload[:place] + inserted + payload[place + cut :]
    with contextlib.suppress(MalformedError, UntrustedError):
        statement = opened(KEYS.release.sign(kind.purpose, TRUST.network, payload), kind, TRUST)
        assert opened(signed(statement), kind, TRUST) == statement
    with pytest.raises(MalformedError):
        parse_entry(payload)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format": 2}, "format 2"), ({"model": "../bot"}, "model"), ({"steps": (step(None, 1),) * 999}, "limit")],
)
def test_a_release_past_its_format_is_refused_by_name(changes, message):
    with pytest.raises(MalformedError, match=message):
        opened(signed(release(1, **changes)), Release, TRUST)


@given(offers=st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 9))))
def test_trusted_releases_hold_the_highest_that_was_offered(trust, tmp_path_factory, offers):
    path = tmp_path_factory.getbasetemp() / "trusted"
    path.unlink(missing_ok=True)
    for model, number in offers:
        trusted = TrustedReleases(path, trust, Seams())
        trusted.admit(ReleaseUpdate((1, 1), signed(release(number, model))), 0.0)
        path.write_bytes(trusted.encoded(0.0))
    assert TrustedReleases(path, trust, Seams()).held().releases == {
        model: (1, number) for model, number in sorted(offers)
    }


@given(damage=st.binary(max_size=60))
def test_damaged_trusted_releases_start_empty(trust, tmp_path_factory, damage):
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(damage)
    assert TrustedReleases(path, trust, Seams()).status(0.0)["stale"]


@given(
    st.lists(st.tuples(st.none() | st.integers(0, 3), st.integers(0, 3), st.integers(0, 9000)), max_size=6),
    st.sets(st.integers(1, 3)),
)
def test_no_path_is_cheaper_than_the_one_chosen(edges, held):
    steps, starts = [step(*edge) for edge in edges], {None, *map(name, held)}

    def leads_there(path):
        joined = all(one.target == other.base for one, other in itertools.pairwise(path))
        return joined and path[0].base in starts and path[-1].target == name(0)

    every = [path for length in range(1, 5) for path in itertools.permutations(steps, length) if leads_there(path)]
    chosen = cheapest_path(steps, starts, name(0))
    assert (chosen is None) == (not every)
    assert chosen is None or (leads_there(chosen) and cost(chosen) == min(map(cost, every)))


@given(st.integers(0, 2**32), st.sampled_from([100, 5000, SMALL_BYTES_MAX]))
def test_every_live_version_stays_within_two_snapshots_of_a_newcomer(seed, diff_bytes_max):
    rng, whole = random.Random(seed), 200_000
    origins, snapshots, stable = {name(0): step(None, 0, whole)}, (), 0
    for number in range(1, 80):
        origins[name(number)] = step(stable, number, rng.randint(1, diff_bytes_max))
        live = [name(stable), name(number)]
        steps, snapshots = listed_steps(
            live, origins.get, lambda _: whole, snapshots, lambda version: step(None, int(version, 16), whole)
        )
        assert len(steps) <= 2 * (CHAIN_MAX + 1)
        for version in live:
            path = cheapest_path(steps, (), version)
            assert sum(each.size for each in path) <= 2 * whole
        stable = rng.choices([number, stable, rng.randrange(number)], [20, 2, 1])[0]


def test_cohorts_have_their_share_nest_and_differ_between_rollouts():
    rng = random.Random(0)
    secrets = [rng.randbytes(32) for _ in range(4000)]
    small, large, other = (
        {secret for secret in secrets if in_cohort(Trial(name(1), percent, salt * 16, bytes(16)), secret)}
        for percent, salt in ((5, b"a"), (25, b"a"), (25, b"b"))
    )
    assert small < large
    assert (round(len(small), -2), round(len(large), -3), round(len(large & other) / len(other), 1)) in [
        (200, 1000, share) for share in (0.2, 0.3)
    ]
    first, second = (unit_of(stage * 16, secrets[0]) for stage in (b"1", b"2"))
    assert first[6:] != second[6:]
