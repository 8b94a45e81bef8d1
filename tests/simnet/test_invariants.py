"""Each checker is shown a fault of its kind, planted in the product or its files, and must fire."""

import pytest
import trio
from msgspec.structs import replace

from peerloom.datavault.edge.repair import Repair
from peerloom.datavault.mirror.archive import Archive
from peerloom.datavault.shard import envelope
from peerloom.datavault.store.blobs import BlobStore
from peerloom.netflow.methods import Empty
from peerloom.node.edge.probes import CLOCK
from peerloom.node.models import Assignment, VersionStore, write_assignments
from peerloom.node.sidecar.releases.follower import Follower
from peerloom.simnet import made_up_version, simulate
from peerloom.simnet.world.workload import MADE_UP_MODEL
from peerloom.trainer.training.scheduler import TrainingScheduler
from tests.support.projects import WITH_MODEL, write_project

SAMPLE = {"state": list(range(32)), "action": 1}


def found(story, **options):
    result = simulate(story=story, **{"games": 1, "settle_s": 20} | options)
    return "\n".join(f"{violation.invariant}: {violation.detail}" for violation in result.violations)


async def record(net):
    with net.games[0].episode("play") as episode:
        episode.record(**SAMPLE)
    assert await net.games[0].flush()


def test_nothing_fires_when_nothing_is_planted():
    async def story(net):
        await record(net)
        await net.studio.publish("bot", made_up_version(1))

    assert found(story) == ""


def test_a_lost_sample():
    async def story(net):
        async with net.fault("stop", "studio"):
            await record(net)
            async with net.fault("wipe", "edges"):
                pass

    assert "exactly_once: 1 acknowledged samples of game-1 are missing from the dataset" in found(story)


def test_a_doubled_sample():
    async def story(net):
        await record(net)
        with net.games[0].capture.episode("play") as behind_the_ledger:
            behind_the_ledger.record(**SAMPLE)

    assert "exactly_once: the dataset has 1 more samples of game-1" in found(story)


def test_copies_that_do_not_return(monkeypatch):
    async def idle(self, *_):
        return 0

    async def story(net):
        await record(net)
        await net.sleep(5)
        monkeypatch.setattr(Repair, "round", idle)
        async with net.fault("wipe", "edge-2"):
            pass

    assert "copies: 1 shards have fewer than 3 copies" in found(story)


def test_an_unsigned_version_and_an_older_release():
    async def story(net):
        game, rogue = net.games[0], made_up_version(9)
        for seed in (1, 2):
            await net.studio.publish("bot", made_up_version(seed))
        await net.until(lambda: game.assignments.get("bot") and game.assignments["bot"].release == 2)
        async with game.down():
            VersionStore(game.home / "models").put(rogue)
            write_assignments(game.home / "models", game.disk, {"bot": Assignment(rogue.hash, 1)})

    violations = found(story)
    assert "which the studio never signed" in violations
    assert "only_signed: game-1 went back from release 2 of bot to 1" in violations


def test_a_game_that_is_left_behind(monkeypatch):
    monkeypatch.setattr(Follower, "run", lambda self: trio.sleep_forever())

    async def story(net):
        await net.studio.publish("bot", made_up_version(1))

    assert found(story) == "converged: game-1 does not run release 1 of bot"


def test_shards_that_are_only_compressed(monkeypatch):
    monkeypatch.setattr(envelope, "seal_bytes", lambda plaintext, **_: plaintext + bytes(envelope.OVERHEAD_BYTES))
    assert "no_plaintext: edge-1 holds a sample" in found(record)


def test_an_edge_that_notes_who_called():
    async def story(net):
        (net.edges[0].home / "callers.txt").write_text(f"from {net.games[0].machine.host}:1234")

    assert found(story) == "no_plaintext: edge-1 holds a game's address in the clear, in callers.txt"


def test_leaked_tasks_and_a_spool_past_its_cap():
    async def story(net):
        for _ in range(1000):
            net.edges[0].start_soon(trio.sleep_forever)
        await record(net)
        net.games[0].options = replace(net.games[0].options, spool_bytes=2**18)
        spool = next((net.games[0].home / "spool").glob("0*"))
        spool.with_name("9" + spool.name[1:]).write_bytes(bytes(2**19))

    violations = found(story)
    assert "bounded: edge-1 has 1" in violations
    assert "bounded: the spool of game-1 is past its cap" in violations


def test_an_erasure_that_is_ignored(monkeypatch):
    monkeypatch.setattr(BlobStore, "erase", lambda self, tag: None)

    async def story(net):
        await record(net)
        assert await net.games[0].forget()

    assert "erased: an edge still has 1 forgotten samples of game-1" in found(story)


@pytest.mark.parametrize("where", ["handler", "task"])
def test_a_bug_that_raises(where):
    async def bug(*_):
        raise ZeroDivisionError

    async def story(net):
        edge = net.edges[0]
        if where == "task":
            return edge.start_soon(bug)
        edge.peer.serve(CLOCK, bug)
        with pytest.raises(Exception, match="failed"):
            await net.games[0].peer.call(edge.key, CLOCK, Empty())

    assert found(story).startswith("no_crash: ")


def test_an_erasure_that_misses_the_archive(monkeypatch):
    monkeypatch.setattr(Archive, "apply_erasures", lambda self: None)

    async def story(net):
        await record(net)
        await net.studio.archive()
        assert await net.games[0].forget()

    assert found(story) == "erased: the archive still has 1 forgotten samples of game-1"


@pytest.mark.parametrize("ignored", [False, True])
def test_an_erasure_that_misses_the_trainer(tmp_path, monkeypatch, ignored):
    async def story(net):
        for start in range(0, 200, 20):
            with net.games[0].episode("steps") as episode:
                for serial in range(start, start + 20):
                    episode.record(serial=serial, pair=[serial % 7, serial % 5], above=serial % 2)
        assert await net.games[0].flush()
        await net.sleep(5)
        if ignored:
            monkeypatch.setattr(TrainingScheduler, "turn", lambda self: False)
        assert await net.games[0].forget()

    violations = found(story, project=write_project(tmp_path, WITH_MODEL), train=True)
    assert ("erased: the trainer still has samples of" in violations) == ignored, violations


def test_a_studio_that_puts_an_older_model_live():
    async def story(net):
        for seed in (1, 2):
            await net.studio.publish(MADE_UP_MODEL, made_up_version(seed), everyone=True)
            await net.sleep(6)
        await net.studio.publish(MADE_UP_MODEL, made_up_version(1), everyone=True)
        await net.sleep(6)

    assert found(story) == "only_signed: release 3 of made-up put an older version live again"
