import contextlib
import errno
import random
import subprocess
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from peerloom.datavault.edge.store import EdgeStore
from peerloom.datavault.exchange.admission import shard_blob
from peerloom.datavault.exchange.blob import BlobKind, token_blob
from peerloom.datavault.exchange.methods import Cursor
from peerloom.datavault.exchange.signed import VaultOrder, sign
from peerloom.datavault.mirror import StudioVault
from peerloom.datavault.store import packs
from peerloom.datavault.store.index import StorageError
from peerloom.datavault.tokens import erasure_tag
from peerloom.netflow.base.errors import MalformedError, UnreachableError
from peerloom.netflow.base.wire import encode
from tests.support.vaults import cids, datas, lone_studio, make_shards, on_disk, spoil


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Opens an edge's store or a studio's vault in one folder, with small packs."""
    monkeypatch.setattr(packs, "PACK_BYTES", 5000)
    trust, keys, seams = lone_studio(tmp_path)
    with contextlib.ExitStack() as stack:

        def open_one(kind=EdgeStore):
            arguments = (trust, seams) if kind is EdgeStore else (trust, keys, seams)
            return stack.enter_context(contextlib.closing(kind(tmp_path / "vault", *arguments)))

        yield open_one


def put(store, shards):
    return store.accept([shard_blob(shard.data) for shard in shards])


def held(store, shards):
    return [shard for shard in shards if (blob := store.blobs.get(shard.cid)) and blob.data == shard.data]


def pack_files(store):
    return sorted(store.folder.rglob("*.pack"))


@pytest.mark.parametrize("harm", ["delete", "empty", "noise", "hole"])
@pytest.mark.parametrize("while_open", [False, True])
def test_a_lost_index_is_rebuilt_with_its_tombstones_and_a_new_epoch(opened, harm, while_open):
    shards, store = make_shards(30), opened()
    put(store, shards)
    store.accept([token_blob(shards[0].token)])
    epoch, index = store.journal.head().epoch, store.folder / "index.db"
    store.index.rows("PRAGMA wal_checkpoint(TRUNCATE)")
    if not while_open or harm != "delete":
        store.close()
    content = index.read_bytes()
    harmed = {"empty": b"", "noise": b"?" * 9000, "hole": content[:12288] + bytes(len(content) - 12288)}
    index.unlink() if harm == "delete" else index.write_bytes(harmed[harm])
    second = opened()
    second.index.check()
    put(second, shards[:1])
    assert held(second, shards) == shards[1:]
    assert second.journal.head().epoch != epoch
    if while_open and harm == "delete":  # The first must not write with what it knew.
        put(second, make_shards(3, seed=1))
        put(store, make_shards(3, seed=2))
        assert len(held(store, make_shards(3, seed=1))) == len(held(second, make_shards(3, seed=2))) == 3


@pytest.mark.parametrize("harm", ["delete", "truncate", "zero", "flip"])
def test_damage_is_found_and_a_new_copy_replaces_it(opened, harm):
    shards, store = make_shards(20), opened()
    put(store, shards)
    last = pack_files(store)[-1]
    if harm == "flip":
        spoil(store.folder, shards[-1])
    elif harm == "delete":
        last.unlink()
    else:
        last.write_bytes(last.read_bytes()[:-100] if harm == "truncate" else bytes(last.stat().st_size))
    put(store, shards[-1:])  # A receipt must not rest on the damaged copy.
    intact = held(store, shards)
    assert intact[-1] == shards[-1]
    assert store.blobs.totals.damaged == len(shards) - len(intact) < store.blobs.damage_found
    put(store, shards)
    assert (held(store, shards), store.blobs.totals.damaged) == (shards, 0)


def test_a_damaged_header_is_rewritten_so_that_a_rebuild_finds_the_blob(opened):
    shards, store = make_shards(2), opened()
    put(store, shards)
    packs.zero(pack_files(store)[0], [(10, 20)])
    assert held(store, shards) == shards
    (store.folder / "index.db").unlink()
    assert held(store, shards) == shards


def test_a_failed_sync_keeps_nothing_and_harms_nothing(opened, monkeypatch):
    first, second, store = make_shards(3), make_shards(20, seed=1), opened()
    put(store, first)

    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(store.index.disk, "sync", full)
        with pytest.raises(StorageError, match="No space"):
            put(store, second)
    assert held(opened(), first + second) == first
    assert not any(on_disk(store.folder, shard) for shard in second)
    assert put(store, second) == cids(second)


def test_compaction_returns_the_room_and_keeps_the_journal(opened):
    shards, store = make_shards(40), opened()
    put(store, shards)
    store.journal.publish()
    store.accept([token_blob(shard.token) for shard in shards[::2]])
    before, listed = store.blobs.totals.pack_bytes, store.page(Cursor()).held
    while store.blobs.compact():
        pass
    assert store.blobs.totals.pack_bytes == sum(path.stat().st_size for path in pack_files(store)) < 0.65 * before
    assert (held(store, shards), store.page(Cursor()).held) == (shards[1::2], listed)


def test_a_rebuilt_mirror_tells_its_readers_of_erasures_they_had_not_seen(opened):
    shards, vault = make_shards(5), opened(StudioVault)
    vault.add_shards(datas(shards))
    vault.add_record("log", b"entry")
    seen = vault.events()[-1].seq
    vault.add_tokens([shards[0].token])
    spoil(vault.mirror.folder, shards[1])
    with pytest.raises(UnreachableError, match="vault check"):
        vault.read(shards[1].cid)
    (vault.mirror.folder / "index.db").unlink()
    events = {event.cid: event.kind for event in vault.events(seen)}
    assert events == {shards[0].cid: "erased"} | dict.fromkeys(cids(shards[2:]), "arrived")
    assert vault.records("log") == [b"entry"]


def test_threads_with_vaults_of_their_own_share_a_folder(opened):
    groups = [make_shards(24, seed=seed) for seed in range(3)]

    def work(vault, shards):
        for number, shard in enumerate(shards):
            vault.add_shards([shard.data])
            if number % 2:
                vault.add_tokens([shard.token])
                vault.mirror.blobs.compact()

    threads = [threading.Thread(target=work, args=(opened(StudioVault), shards)) for shards in groups]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    mirror = opened(StudioVault).mirror
    assert [held(mirror, shards) for shards in groups] == [shards[::2] for shards in groups]


KILLED_IN_MID_WRITE = """
import os, pathlib, sys
from peerloom.datavault.store import packs
from peerloom.datavault.mirror import StudioVault
from peerloom.datavault.store.pack_writer import PackWriter
from tests.support.vaults import datas, lone_studio, make_shards
packs.PACK_BYTES = 5000
folder = pathlib.Path(sys.argv[1])
vault = StudioVault(folder / "vault", *lone_studio(folder))
vault.add_shards(datas(make_shards(3)))
PackWriter.prepare = lambda self: (self._close_pack(), os._exit(9))
vault.add_shards(datas(make_shards(20, seed=1)))
"""


def test_an_import_killed_before_its_commit_leaves_no_trace(opened, tmp_path, pytestconfig):
    assert (
        subprocess.run([sys.executable, "-c", KILLED_IN_MID_WRITE, tmp_path], cwd=pytestconfig.rootpath).returncode == 9
    )
    unfinished = make_shards(20, seed=1)
    assert all(on_disk(tmp_path, shard) for shard in unfinished)
    assert [event.cid for event in opened(StudioVault).events()] == cids(make_shards(3))
    assert not any(on_disk(tmp_path, shard) for shard in unfinished)


def test_an_edge_keeps_whole_blobs_past_the_end_of_its_index_and_overwrites_a_torn_one(opened):
    first, whole, torn = make_shards(3)
    store = opened()
    put(store, [first])
    store.close()
    (path,) = pack_files(store)
    with path.open("ab") as file:
        file.write(b"".join(packs.header(path.name, shard_blob(s.data)) + s.data for s in (whole, torn))[:-1])
    assert held(opened(), [first, whole, torn]) == [first, whole]
    assert torn.data[:100] not in path.read_bytes()


@settings(max_examples=12)
@given(st.randoms(use_true_random=False))
def test_tokens_and_orders_give_one_outcome_in_any_order_of_arrival(tmp_path_factory, rng):
    folder = tmp_path_factory.mktemp("order")
    trust, keys, seams = lone_studio(folder)
    kept, erased, retired, restored = shards = make_shards(4)

    def order(number, action, *named):
        body = VaultOrder(number, action, tuple((shard.cid, erasure_tag(shard.token)) for shard in named))
        return sign(BlobKind.ORDER, encode(body), keys.release, trust.current)

    blobs = [*map(shard_blob, datas(shards)), token_blob(erased.token)]
    blobs += [order(1, "archive", retired, restored, erased), order(2, "restore", restored, erased)]
    rng.shuffle(blobs)
    with contextlib.closing(EdgeStore(folder / "vault", trust, seams)) as store:
        for blob in blobs:
            store.accept([blob])
        put(store, shards)  # As repair would.
        assert held(store, shards) == [kept, restored]


@given(st.lists(st.tuples(st.integers(0, 2000), st.binary(max_size=90)), max_size=3), st.integers(0, 2100))
def test_a_pack_scan_yields_every_untouched_blob_and_nothing_else(scribbles, length):
    name, blobs = packs.pack_name(1, bytes(8)), [shard_blob(shard.data) for shard in make_shards(6, size=200)]
    records = [packs.header(name, blob) + blob.data for blob in blobs]
    content = bytearray(b"".join(records))
    for place, noise in scribbles:
        content[place : place + len(noise)] = noise
    content = bytes(content[:length])
    expected = [blob for blob, record in zip(blobs, records, strict=True) if record in content]
    assert [found.blob for found in packs.parse(name, content)] == expected


def test_a_header_from_another_pack_is_not_one_here_and_a_later_format_is_refused(monkeypatch):
    blob, name = shard_blob(make_shards(1)[0].data), packs.pack_name(1, random.Random(0).randbytes(8))
    assert not list(packs.parse(name, packs.header(packs.pack_name(1, bytes(8)), blob) + blob.data))
    with monkeypatch.context() as patch:
        patch.setattr(packs, "PACK_FORMAT", 2)
        later = packs.header(name, blob) + blob.data
    with pytest.raises(MalformedError, match="format 2"):
        list(packs.parse(name, later))
