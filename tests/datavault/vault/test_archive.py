import contextlib
import shutil
import subprocess
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from peerloom.datavault.exchange.blob import BlobKind
from peerloom.datavault.mirror import StudioVault, archive, storage
from peerloom.netflow.base.errors import UnreachableError, UsageError
from tests.support.processes import started
from tests.support.vaults import cids, datas, lone_studio, make_shards, on_disk, spoil

SYSTEM_PYTHON = Path("/usr/bin/python3")


@pytest.fixture
def vault(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "BUNDLE_SHARDS_MAX", 8)
    with contextlib.closing(StudioVault(tmp_path / "vault", *lone_studio(tmp_path, keep_gb=1e-9))) as opened:
        yield opened


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path / "archive")


@pytest.fixture
def s3(tmp_path, monkeypatch):
    pytest.importorskip("s3fs")
    if not SYSTEM_PYTHON.exists() or subprocess.run([SYSTEM_PYTHON, "-c", "import swift"]).returncode:
        pytest.skip("the S3 server is missing: install Debian's python3-swift")
    with started(
        [SYSTEM_PYTHON, "-I", Path(__file__).with_name("s3_server.py"), tmp_path / "s3"], stdout=subprocess.PIPE
    ) as server:
        endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setitem(
            fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "studio:archivist", "secret": "test-secret"}
        )
        fsspec.filesystem("s3").mkdir("archive")
        yield "s3://archive/shards"


def archive_all(vault, url):
    return vault.retention.archive(url, vault.retention.choose(None, 0))


def test_the_archive_is_asked_for_bundles_rather_than_for_shards(vault, folder, monkeypatch):
    shards, requests = make_shards(8), []
    vault.add_shards(datas(shards))
    archive_all(vault, folder)
    cat_file = LocalFileSystem.cat_file

    def counted(filesystem, path, **span):
        requests.extend([path] * path.endswith(".pack"))
        return cat_file(filesystem, path, **span)

    monkeypatch.setattr(LocalFileSystem, "cat_file", counted)
    assert [vault.read(cid) for cid in cids(shards)] == datas(shards)
    assert len(requests) == 2

    vault.retention.restore(cids(shards))
    archive_all(vault, folder)
    assert len(requests) == 4

    vault.retention.restore(cids(shards))
    shutil.rmtree(folder)  # What was read ahead must not pass for a copy there.
    archive_all(vault, folder)
    assert all(on_disk(Path(folder), shard) for shard in shards)


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_archived_shards_stay_readable_and_erasure_reaches_them(vault, place, request):
    url, shards = request.getfixturevalue(place), make_shards(20)
    filesystem, root = fsspec.core.url_to_fs(url, use_listings_cache=False)
    vault.add_shards(datas(shards))
    assert archive_all(vault, url).shards == 20
    assert len(vault.events()) == 20
    assert not any(on_disk(vault.mirror.folder, shard) for shard in shards)
    assert [vault.read(cid) for cid in cids(shards)] == datas(shards)

    vault.add_tokens([shards[0].token])
    assert vault.retention.restore(vault.retention.archived()).shards == 19
    vault.add_tokens([shards[9].token])  # The archive keeps its copy of a restored shard.
    assert archive_all(vault, url).shards == 18
    bundles = [filesystem.cat_file(path) for path in filesystem.find(root) if not path.endswith(".json")]
    assert len(bundles) == 3
    assert [shard for shard in shards if not any(shard.data in bundle for bundle in bundles)] == [shards[0], shards[9]]


def test_an_erasure_waits_for_an_archive_that_is_away(vault, folder, tmp_path):
    shards = make_shards(2)
    vault.add_shards(datas(shards))
    archive_all(vault, folder)
    Path(folder).rename(tmp_path / "unmounted")
    vault.add_tokens([shards[0].token])
    assert vault.status()["archive_erasures_pending"] == 1
    with pytest.raises(UnreachableError):
        vault.read(shards[1].cid)
    (tmp_path / "unmounted").rename(folder)
    (vault.mirror.folder / "index.db").unlink()
    vault.add_tokens([])
    assert (on_disk(Path(folder), shards[0]), vault.read(shards[1].cid)) == (False, shards[1].data)


@pytest.mark.parametrize("mount_point_stays", [False, True])
def test_nothing_goes_to_the_mount_point_of_a_disk_that_is_away(vault, folder, tmp_path, mount_point_stays):
    shards, place = make_shards(3), Path(folder)
    vault.add_shards(datas(shards[:2]))
    archive_all(vault, folder)
    place.rename(tmp_path / "unmounted")
    if mount_point_stays:
        place.mkdir()
    vault.add_shards([shards[2].data])
    for attempt in (vault.retention.apply_policy, lambda: archive_all(vault, folder)):
        with pytest.raises(UnreachableError, match="is not there; mount its disk"):
            attempt()
    vault.add_tokens([shards[0].token])
    assert (place.exists(), list(place.glob("*"))) == (mount_point_stays, [])
    assert vault.status()["archive_erasures_pending"] == 1

    (tmp_path / "unmounted").replace(place)
    vault.add_tokens([])
    assert vault.retention.apply_policy().shards == 1
    assert [on_disk(place, shard) for shard in shards] == [False, True, True]


def test_another_archive_at_the_same_place_is_taken_only_on_request(vault, folder, tmp_path):
    shards = make_shards(3)
    vault.retention.archive(str(tmp_path / "other"), [])
    vault.add_shards(datas(shards[:2]))
    archive_all(vault, folder)
    shutil.rmtree(folder)
    (tmp_path / "other").rename(folder)
    vault.add_tokens([shards[0].token])
    vault.add_shards([shards[2].data])
    with pytest.raises(UnreachableError, match="is not the one"):
        archive_all(vault, folder)
    assert vault.status()["archive_erasures_pending"] == 1
    vault.retention.archive(folder, [], replace=True)
    vault.add_tokens([])
    assert (vault.status()["archive_erasures_pending"], vault.retention.apply_policy().shards) == (0, 1)


def test_an_archive_without_its_marker_is_known_by_its_bundles(vault, folder):
    shards = make_shards(2)
    vault.add_shards([shards[0].data])
    archive_all(vault, folder)
    (marker,) = Path(folder).glob("*.json")
    content = marker.read_bytes()
    marker.unlink()
    (vault.mirror.folder / "index.db").unlink()
    vault.add_shards([shards[1].data])
    assert (vault.retention.apply_policy().shards, marker.read_bytes()) == (1, content)


def test_a_mistyped_bucket_is_not_made_and_old_versions_are_erased(vault, s3, monkeypatch):
    shards, store = make_shards(3), fsspec.filesystem("s3", use_listings_cache=False, version_aware=True)
    vault.add_shards(datas(shards))
    with pytest.raises(UsageError, match="does not exist"):
        archive_all(vault, "s3://arhcive/shards")
    assert store.ls("") == ["archive"]

    def kept():
        versions = store.call_s3("list_object_versions", Bucket="archive")["Versions"]
        contents = [store.cat_file(f"archive/{each['Key']}?versionId={each['VersionId']}") for each in versions]
        return [sum(shard.data in content for content in contents) for shard in shards]

    def forbidden(*_):
        raise PermissionError("Access Denied")

    store.call_s3("put_bucket_versioning", Bucket="archive", VersioningConfiguration={"Status": "Enabled"})
    with monkeypatch.context() as patch:
        patch.setattr(storage, "_delete_old_versions", forbidden)
        for _ in range(2):
            with pytest.raises(UnreachableError, match="keeps old versions"):
                archive_all(vault, s3)
    assert kept() == [0, 0, 0]
    archive_all(vault, s3)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "_delete_old_versions", forbidden)
        vault.add_tokens([shards[0].token])
    assert (vault.status()["archive_erasures_pending"], kept()[0] > 0) == (1, True)
    vault.add_tokens([])
    assert (vault.status()["archive_erasures_pending"], kept()) == (0, [0, 1, 1])


def test_nothing_leaves_until_the_archive_has_given_it_back(vault, folder, tmp_path, monkeypatch):
    shards = make_shards(3)
    vault.add_shards(datas(shards))
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="nowhere"):
        archive_all(vault, "nowhere://user:password@host/path")
    with pytest.raises(UnreachableError, match="cannot reach the archive"):
        archive_all(vault, str(tmp_path / "file" / "folder"))
    with pytest.raises(UsageError, match="does not outlast"):
        archive_all(vault, "memory://shards")
    with monkeypatch.context() as patch:
        patch.setattr(
            vault.mirror.index.disk, "sync", lambda path: path.suffix == ".part" and path.write_bytes(b"cut short")
        )
        with pytest.raises(UnreachableError, match="did not return"):
            archive_all(vault, folder)
        spoil_bundles = lambda path: path.name.endswith(".pack.part") and path.write_bytes(b"cut short")  # noqa: E731
        patch.setattr(vault.mirror.index.disk, "sync", spoil_bundles)
        with pytest.raises(UnreachableError, match="did not return"):
            archive_all(vault, folder)
    assert (vault.status()["shards"], vault.retention.url) == (3, None)
    assert archive_all(vault, folder).shards == 3


def test_a_restore_brings_back_what_is_intact_and_names_what_is_not(vault, folder):
    shards = make_shards(3)
    vault.add_shards(datas(shards))
    archive_all(vault, folder)
    spoil(Path(folder), shards[1])
    with pytest.raises(UnreachableError, match="missing from the archive"):
        vault.retention.restore(vault.retention.archived())
    assert vault.retention.archived() == [shards[1].cid]


def test_retiring_takes_no_record_of_the_history(vault):
    vault.add_record("log", b"entry")
    (record,) = vault.mirror.blobs.of_kind(BlobKind.RECORD)
    vault.retention.retire([record.cid])
    assert vault.mirror.blobs.get(record.cid)
