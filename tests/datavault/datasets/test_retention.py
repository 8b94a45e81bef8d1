"""Dataset versions against retention, and against a home that exists twice."""

import shutil
import subprocess
import sys
import threading

import pytest

from peerloom.datavault.datasets.records import LOG, is_kept
from peerloom.datavault.exchange.blob import BlobKind
from peerloom.netflow.base.errors import UsageError
from peerloom.node.studio import Studio
from tests.support.samples import PLAY, add, play, write_streams, xs

COMMIT = """
import sys
from peerloom.node.studio import Studio
with Studio(sys.argv[1]) as studio:
    studio.catalog
    print("ready", flush=True)
    sys.stdin.readline()
    print(studio.catalog.commit("", "launch").samples)
"""


def sample(studio, number, **options):
    return add(studio, play(studio, number, [number]), **options)[0]


def test_the_policy_takes_from_the_trainers_versions_and_not_from_a_persons(studio, tmp_path):
    catalog, retention = studio.catalog, studio.vault.retention
    kept = sample(studio, 1)
    assert catalog.commit("Training").name == "v1"
    assert catalog.commit("Mine", keep=True) == catalog.commit("Again", keep=True) == catalog.version("v2")
    sample(studio, 2, token=b"t" * 32)
    catalog.commit("Training")
    studio.update(write_streams(tmp_path, PLAY + "\n[vault]\nkeep_gb = 1e-9\n"))

    catalog.benchmarks = lambda: ["v3", "not-made-yet"]
    assert retention.apply_policy().shards == 0
    catalog.benchmarks = tuple
    assert retention.apply_policy().shards == 1
    catalog.refresh()
    assert (xs(studio), xs(studio, "v3"), catalog.unread("v3"), catalog.last_erasure("play")) == ([1], [1], 0, 0)
    with pytest.raises(UsageError, match="a dataset version names 1"):
        retention.retire([kept])

    studio.vault.add_tokens([b"t" * 32])  # A model has learned from the retired shard.
    catalog.refresh()
    assert catalog.last_erasure("play")
    status = studio.vault.status()
    assert (status["held_back_shards"], status["held_back_bytes"]) == (1, len(studio.vault.read(kept)))


def test_an_old_record_is_kept_unless_the_trainer_made_it():
    automatic = ["Training of bot, at step 40", "Refinement of bot", "Training of bot, at step 4 (part 1 of 2)"]
    assert not any(is_kept(None, False, message) for message in automatic)
    assert all(is_kept(None, False, message) for message in ("", "Training of the new bot"))


def test_a_commit_in_another_process_waits_for_a_retirement_that_has_begun(studio):
    doomed, _ = sample(studio, 1), sample(studio, 2)
    command = [sys.executable, "-c", COMMIT, studio.home]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        assert other.stdout.readline() == "ready\n"

        def named():
            before = studio.catalog.named()
            print(file=other.stdin, flush=True)
            with pytest.raises(subprocess.TimeoutExpired):
                other.wait(0.5)
            return before

        studio.vault.named = named
        studio.vault.retention.retire([doomed])
        assert other.stdout.readline() == "1\n"
    studio.catalog.refresh()
    assert xs(studio, "launch") == [2]


def test_racing_commits_and_retirements_leave_every_version_whole(studio):
    for number in range(8):
        cid = sample(studio, number)
        shards = [shard for shard in studio.vault.retention.choose(None, 0) if shard.cid == cid]
        retiring = threading.Thread(target=studio.vault.retention.retire_unkept, args=(shards,))
        retiring.start()
        version = studio.catalog.commit("", f"n{number}")
        retiring.join()
        studio.catalog.refresh()
        assert len(xs(studio, version.name)) == version.samples


def exchange(*studios):
    """Give each home the others' shards and records, as the edges would."""
    mirrors = [studio.vault.mirror for studio in studios]
    blobs = [mirror.blobs.load(stored) for mirror in mirrors for stored in mirror.blobs.after(0, 10**6)]
    blobs = [blob for blob in blobs if blob.kind != BlobKind.NOTE]
    for studio in studios:
        studio.vault.mirror.take(blobs)
        studio.catalog.refresh()


def test_two_homes_that_build_on_one_version_lose_neither_result(studio, tmp_path):
    bad, _ = sample(studio, 1), sample(studio, 2)
    studio.catalog.commit("")
    shutil.copytree(studio.home, tmp_path / "copy")
    with Studio(tmp_path / "copy") as copy:
        sample(studio, 3)
        studio.catalog.exclude([bad], "")
        ours = studio.catalog.commit("", "launch")
        sample(copy, 4)
        theirs = copy.catalog.commit("", "launch")
        exchange(studio, copy)
        assert studio.catalog.log() == copy.catalog.log()
        assert len(studio.vault.records(LOG)) == 5
        for each in (studio, copy):
            assert (sorted(xs(each, ours.id)), sorted(xs(each, theirs.id))) == ([2, 3], [1, 2, 4])
            assert (each.catalog.version("launch").id, each.catalog.version("launch+5").parent) == (ours.id, "v1")
            assert sorted(xs(each)) == [2, 3, 4]
        merged = copy.catalog.commit("")
        assert (merged.samples, sorted(xs(copy, merged.name))) == (3, [2, 3, 4])


def test_an_index_from_a_later_moment_than_the_vault_misses_no_shard(studio, tmp_path):
    sample(studio, 1)
    shutil.copytree(studio.home, tmp_path / "copy", ignore=shutil.ignore_patterns("datasets"))
    sample(studio, 2)
    shutil.copytree(studio.home / "datasets", tmp_path / "copy" / "datasets")
    with Studio(tmp_path / "copy") as copy:
        sample(copy, 3)
        exchange(studio, copy)
        assert sorted(xs(copy)) == [1, 2, 3]
