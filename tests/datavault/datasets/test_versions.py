import contextlib
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.datavault.datasets import history
from peerloom.datavault.datasets.records import LOG, Record
from peerloom.netflow.base.errors import MalformedError, PeerloomError, UsageError
from peerloom.netflow.base.wire import decode, encode
from peerloom.node.studio import Studio
from tests.support.samples import PLAY, add, episode_id, play, write_streams, xs

TOKEN = b"t" * 32


def erase(studio, token=TOKEN):
    studio.vault.add_tokens([token])
    studio.catalog.refresh()


@contextlib.contextmanager
def rebuilt(studio, folder):
    """A copy of the home whose catalog has only the vault to go by."""
    shutil.copytree(studio.home, folder / "copy", ignore=shutil.ignore_patterns("datasets"))
    with Studio(folder / "copy") as copy:
        copy.catalog.refresh()
        yield copy


def test_versions_have_parents_names_and_counts(studio):
    catalog = studio.catalog
    add(studio, play(studio, "a", [1, 2]))
    first = catalog.commit("One")
    assert catalog.commit("Nothing new") == first
    (cid,) = add(studio, play(studio, "b", [3]))
    second = catalog.commit("Two", "launch")
    assert (first.name, first.samples, second.parent, second.samples) == ("v1", 2, "v1", 3)
    assert catalog.version("v2") == catalog.version("launch") == catalog.version(second.id) == second
    assert (xs(studio, "v1"), xs(studio, "launch")) == ([1, 2], [1, 2, 3])
    assert [[each.cid for each in side] for side in catalog.diff("launch", "v1")] == [[], [cid]]
    for name, message in [("launch", "already named"), ("v9", "not a number"), ("a b", "cannot name")]:
        with pytest.raises(UsageError, match=message):
            catalog.commit("", name)
    with pytest.raises(UsageError, match="did you mean 'launch'"):
        catalog.version("lunch")


def test_a_rollback_loses_nothing_and_followers_see_it(studio):
    catalog = studio.catalog
    add(studio, play(studio, "a", [1]))
    catalog.commit("")
    (cid,) = add(studio, play(studio, "b", [2]))
    seq = catalog.listing("play")[-1][0]
    assert catalog.rollback("v1").name == "v3"
    assert (xs(studio), xs(studio, "v2"), catalog.entry(seq)) == ([1], [1, 2], None)
    assert [gone for _, gone in catalog.removed(seq)] == [cid]
    catalog.rollback("v2")
    assert [entry.cid for entry in catalog.batches("play", after=seq)] == [cid]


def test_an_erasure_reaches_every_version_and_names_the_models(studio):
    catalog = studio.catalog
    add(studio, play(studio, "others", [1]))
    catalog.note_training("bot", "before", catalog.commit(""))
    (cid,) = add(studio, play(studio, "mine", [2, 3], end="terminated", score=1), token=TOKEN)
    catalog.note_training("bot", "tainted", catalog.commit(""))
    add(studio, play(studio, "later", [4]))
    erase(studio)
    catalog.note_training("bot", "after", catalog.commit(""))
    catalog.rollback("v2")
    assert (xs(studio), xs(studio, "v2"), xs(studio, "v3")) == ([1], [1], [1, 4])
    assert (catalog.endings("play", version="v2"), catalog.removed()[0][1]) == ([], cid)
    (erasure,) = [entry for entry in catalog.log() if entry["kind"] == "erasure"]
    assert (erasure["samples"], erasure["models"]) == (2, [{"model": "bot", "version": "tainted"}])
    assert not any(episode_id("mine") in path.read_bytes() for path in (studio.home / "datasets").iterdir())


@pytest.mark.parametrize("seed", range(4))
def test_any_history_matches_a_model_of_sets_and_is_rebuilt_from_the_vault(studio, tmp_path, seed):
    rng, catalog = random.Random(seed), studio.catalog
    current, versions, shards = set(), {}, {}

    def commit():
        versions[catalog.commit("").name] = set(current)

    for number in range(40):
        action = rng.choice(["add", "add", "add", "commit", "rollback", "exclude", "erase"])
        if action == "add" or not current:
            token = rng.randbytes(32)
            shards[number] = (*add(studio, play(studio, number, [number]), token=token), token)
            current.add(number)
        elif action == "erase":
            erase(studio, shards[gone := rng.choice(list(shards))][1])
            for held in (current, *versions.values()):
                held.discard(gone)
        else:
            commit()
            if action == "rollback":
                current = set(versions[target := rng.choice(list(versions))])
                versions[catalog.rollback(target).name] = set(current)
            elif action == "exclude":
                current.remove(gone := rng.choice(sorted(current)))
                versions[catalog.exclude([shards[gone][0]], "").name] = set(current)
    with rebuilt(studio, tmp_path) as copy:
        assert copy.catalog.log() == catalog.log()
        for each in (studio, copy):
            assert {name: set(xs(each, name)) for name in versions} == versions
            assert (set(xs(each)), each.catalog.status()["samples"], each.catalog.unread()) == (
                current,
                len(current),
                0,
            )


def test_a_version_keeps_its_samples_when_ranges_or_the_order_of_arrival_change(studio, tmp_path):
    add(studio, play(studio, "a", [1, 50, -3]), play(studio, "a", [50, -3, 7], 1))
    studio.catalog.commit("")
    studio.update(write_streams(tmp_path, PLAY.replace("min = 0, max = 1e6", "min = -9, max = 9")))
    add(studio, play(studio, "b", [50, -3]))
    with rebuilt(studio, tmp_path) as copy:
        assert xs(copy, "v1") == xs(studio, "v1") == [1, 50, 7]
        assert xs(copy) == xs(studio) == [1, 50, 7, -3]


def test_records_may_reach_a_new_machine_late_and_out_of_order(studio, tmp_path, monkeypatch):
    for number in range(3):
        add(studio, play(studio, number, [number, -1]))
        studio.catalog.commit("")
    studio.catalog.rollback("v2")
    records = studio.vault.records(LOG)
    shutil.copytree(studio.home, tmp_path / "copy", ignore=shutil.ignore_patterns("datasets"))
    with Studio(tmp_path / "copy") as copy:
        for arrived in ([], records[3:], records[1::2], records):
            monkeypatch.setattr(copy.vault, "records", lambda log, after=0, arrived=arrived: arrived[after:])
            copy.catalog.refresh()
        assert copy.catalog.log() == studio.catalog.log()
        assert (xs(copy), xs(copy, "v3"), copy.catalog.commit("").name) == ([0, 1], [0, 1, 2], "v4")


def test_a_versions_record_grows_with_the_change_alone(studio, monkeypatch):
    monkeypatch.setattr(history, "RECORD_BYTES", 2000)
    add(studio, *(play(studio, number, [number]) for number in range(100)))
    assert studio.catalog.commit("Many", "many").samples == len(xs(studio, "many")) == 100
    assert max(map(len, studio.vault.records(LOG))) < 2300
    add(studio, play(studio, "one more", [0]))
    studio.catalog.commit("")
    assert len(studio.vault.records(LOG)[-1]) < 300


def test_a_damaged_index_says_what_to_do_and_its_successor_numbers_shards_higher(studio, monkeypatch):
    add(studio, play(studio, "a", [1]))
    ((seq, cid, _),) = studio.catalog.listing("play")
    studio.close()
    (studio.home / "datasets" / "catalog.db").write_bytes(b"?" * 4096)
    with Studio(studio.home) as again:
        with pytest.raises(PeerloomError, match="delete that folder"):
            again.catalog.refresh()
        shutil.rmtree(studio.home / "datasets")
        monkeypatch.setattr(again.seams, "now", lambda: time.time() + 1)
        again.catalog.refresh()
        assert [entry.cid for entry in again.catalog.batches("play", after=seq)] == [cid]


def test_several_writers_share_one_history(studio):
    def work(worker):
        with Studio(studio.home) as own:
            for number in range(5):
                add(own, play(own, (worker, number), [worker * 10 + number]))
                own.catalog.commit("")

    studio.catalog.refresh()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    log = studio.catalog.log()
    assert [entry["parent"] for entry in log] == [*(entry["name"] for entry in log[1:]), None]
    assert sorted(xs(studio, log[0]["name"])) == [worker * 10 + number for worker in range(3) for number in range(5)]


@given(st.binary(max_size=20))
def test_a_record_is_refused_or_round_trips(data):
    with contextlib.suppress(MalformedError):
        record = decode(
            b"\x86\xa4type\xa8training\xa6format\x01\xa2at\x00\xa5model\xa0\xa4hash\xa0\xa7dataset" + data, Record
        )
        assert decode(encode(record), Record) == record
