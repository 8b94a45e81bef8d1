import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from peerloom.netflow.base.errors import MalformedError, PeerloomError, RefusedError, UntrustedError, UsageError
from peerloom.netflow.base.wire import encode
from peerloom.netflow.charter import Member
from peerloom.netflow.invite import accept_invite
from peerloom.netflow.signing import SigningKey
from peerloom.node.models import encode_snapshot
from peerloom.trainer.data.examples import EPISODE, SOURCE
from peerloom.trainer.training.refinement import protocol, rounds
from peerloom.trainer.training.refinement.rounds import RoundSettings, cut, opened_answer, run_round
from peerloom.trainer.training.refinement.worker import Worker
from tests.support.releasing import linear, open_world
from tests.support.toy import games, project
from tests.support.training import OfflineStudio, accuracy, merged

PROJECT = project(training="first_release_steps = 2\nlearning_rate = 0.005")
KEY, NETWORK, JOB = SigningKey(b"k" * 32), b"n" * 32, b"j" * 16
WORKER = Member("first", "worker", KEY.public)
BASE = linear(0)


async def start_worker(world, name):
    invite = world.studio.invite(name, "worker", [f"/ip4/{world.machine(name).host}/tcp/4001"])
    accept_invite(world.folder / name, invite)
    worker = Worker(world.folder / name, world.seams(name))
    return await world.host(name, world.folder / name, worker.peer, worker, worker.run)


async def test_two_workers_improve_on_the_version_they_started_from(tmp_path, autojump_clock, monkeypatch):
    monkeypatch.setattr(protocol, "PART_BYTES", 3000)
    async with open_world(tmp_path, edges=1, daemon=False, project=PROJECT) as world:
        room = OfflineStudio(tmp_path, world.studio)
        room.add(played := games(300), shard_rows=1000)
        learner, test = room.learner(), merged(games(50, seed=1))
        first = learner.step()
        learner.close()
        await world.registry.submit(world.trainer.peer, "bot", first)

        async def refine(*workers):
            return await run_round(
                world.studio, world.trainer.peer, world.registry, RoundSettings("bot", workers, steps=80)
            )

        with pytest.raises(UsageError, match="has no worker"):
            await refine()
        workers = [await start_worker(world, name) for name in ("first", "second", "third")]
        await workers[2].stop()
        result = await refine()

        assert result["released"]
        assert [bool(worker["error"]) for worker in result["workers"]] == [False, False, True]
        assert result["scores"]["log_likelihood"] > result["from"]["scores"]["log_likelihood"] + 0.3
        assert accuracy(world.registry.version("bot"), test, "move") > max(0.9, accuracy(first.version, test, "move"))
        assert world.registry.log("bot")[0]["added"]["settings"]["refined_by"] == ["first", "second"]
        homes = [running.home for running in (*workers, *world.edges)]
        stored = b"".join(path.read_bytes() for home in homes for path in home.rglob("*") if path.is_file())
        assert not any(row.tobytes() in stored for row in merged(played)["seen"][::10])

        monkeypatch.setattr(rounds, "merged", lambda *_: first.version)
        worse = await refine("first")
        assert not worse["released"]
        assert "held-out score" in worse["reason"]
        with pytest.raises(UsageError, match="'edge-1' is not a worker"):
            await refine("edge-1")
        with pytest.raises(UsageError, match="no worker gave a result: third"):
            await refine("third")

        with pytest.raises(RefusedError):
            await workers[1].peer.call(workers[0].peer.key, protocol.SEND, protocol.JobPart(JOB, 0, b"job"))
        await world.trainer.peer.call(workers[0].peer.key, protocol.SEND, protocol.JobPart(JOB, 0, b"junk"))
        with pytest.raises(RefusedError, match="not a valid Job"):
            await world.trainer.peer.read_feed(workers[0].peer.key, protocol.RUN, protocol.JobStart(JOB), None)
        assert workers[0].part.status() == {"name": "first", "job": None, "jobs_done": 2}


def test_segments_are_whole_episodes_with_none_held_out(offline_studio):
    room = offline_studio(project(inputs='["seen", "step"]'))
    room.add(games(100), shard_rows=64)
    learner = room.learner()
    one, other = cut(learner.task.examples, room.catalog, room.catalog.commit("all").name, 2, seed=0)
    both = np.concatenate([one, other])
    assert not set(one[EPISODE]) & set(other[EPISODE])
    assert not learner.task.examples.is_held_out(both).any()
    assert not both[SOURCE].any()
    assert 800 < len(set(both["step"])) == len(both) < 1000


def test_only_the_workers_own_answer_to_this_job_with_sound_weights_is_merged():
    base, changed = linear(0), linear(1)

    def opened(version, key=KEY, job=JOB):
        signed = key.sign(protocol.PURPOSE, NETWORK, encode(protocol.Answer(job, encode_snapshot(version))))
        return opened_answer(signed, WORKER, NETWORK, JOB, base)

    assert opened(changed).hash == changed.hash
    for forged in ({"key": SigningKey(b"x" * 32)}, {"job": b"o" * 16}):
        with pytest.raises(UntrustedError):
            opened(changed, **forged)
    with pytest.raises(UntrustedError, match="graph"):
        opened(linear(1, name="other"))
    with pytest.raises(MalformedError):
        opened(dataclasses.replace(changed, tensors={"w": changed.tensors["w"] * np.nan}))
    mean = rounds.merged(base, [base, changed], [1, 3]).tensors["w"]
    assert mean == pytest.approx(0.25 * base.tensors["w"] + 0.75 * changed.tensors["w"], abs=1e-6)


@given(st.binary(max_size=200), st.booleans())
def test_an_answer_of_any_bytes_is_refused(data, in_answer):
    payload = encode(protocol.Answer(JOB, data)) if in_answer else data
    with pytest.raises(PeerloomError):
        opened_answer(KEY.sign(protocol.PURPOSE, NETWORK, payload), WORKER, NETWORK, JOB, BASE)
