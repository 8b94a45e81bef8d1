from peerloom.netflow.base.cid import cid_of
from peerloom.netflow.base.disk import Disk
from peerloom.node.releases.payload_store import PayloadStore


def test_a_damaged_payload_counts_as_missing(tmp_path):
    store = PayloadStore(tmp_path / "payloads", Disk())
    sound, damaged = store.put(b"sound"), store.put(b"damaged")
    store.path(damaged).write_bytes(b"dam")
    assert [store.get(cid) for cid in (sound, damaged, cid_of(b"absent"))] == [b"sound", None, None]
    assert store.read_all() == {sound: b"sound"}


def test_pruning_leaves_the_other_files_of_a_shared_folder(tmp_path):
    (tmp_path / "releases.bin").write_bytes(b"not a chunk")
    store = PayloadStore(tmp_path, Disk(), ".chunk")
    kept, _ = store.put(b"kept"), store.put(b"pruned")
    store.prune([kept])
    assert set(tmp_path.iterdir()) == {tmp_path / "releases.bin", store.path(kept)}
