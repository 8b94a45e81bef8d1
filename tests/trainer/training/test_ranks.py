import shutil

import numpy as np
import pytest

from peerloom.netflow.home import Home
from tests.support.live_training import is_done, network_of, released, torchrun, wait_for_training
from tests.support.processes import cli_json
from tests.support.toy import games, project
from tests.support.training import accuracy, merged


def noisy(seen, rng):
    return (seen + rng.normal(0, 0.3, seen.shape)).argmax(1)


def samples_read(home, rank):
    (path,) = (home.path / "training/bot/samples" / str(rank)).glob("*.npz")
    with np.load(path) as state:
        return int(state["place"][-1])


def test_two_ranks_share_the_shards_and_the_first_publishes(offline_studio):
    room = offline_studio(project())
    room.add(games(200, move=noisy), shard_rows=100)
    with network_of(room, trainer=False) as network, torchrun(network.studio, ranks=2) as launchers:
        home = network.studio
        status = wait_for_training(home, "bot", is_done, launchers)
    assert status["ranks"] == 2
    assert accuracy(released(home, "bot"), merged(games(50, seed=1)), "move") > 0.9
    assert min(shares := [samples_read(home, rank) for rank in (0, 1)]) > 0
    assert sum(shares) + status["held_out_samples"] == 2000
    assert "scheduler.py" not in network.log_file(home).read_text(), "no rank may end in a traceback"

    alone = room.learner()
    assert f"resumed at step {status['steps']}, and adopted a change of ranks" == alone.status()["start"]
    assert not (home.path / "training/bot/samples/1").exists()


@pytest.mark.slow
def test_a_second_machine_gets_its_shards_from_the_edges_and_both_resume(offline_studio):
    room = offline_studio(project())
    with network_of(room, trainer=False) as network:
        home, second = network.studio, Home(room.folder / "second")
        shutil.copytree(home.keys, second.keys)
        shutil.copy(home.network_file, second.network_file)
        for seed in (1, 2):
            room.add(games(200, seed=seed, move=noisy), shard_rows=100)
            with torchrun(home, second, ranks=1) as launchers:
                status = wait_for_training(
                    home,
                    "bot",
                    lambda now, seed=seed: is_done(now) and now["samples"] + now["held_out_samples"] == 2000 * seed,
                    launchers,
                )
            assert samples_read(home, 0) + samples_read(second, 1) == status["samples"]
    assert status["start"].startswith("resumed")
    assert accuracy(released(home, "bot"), merged(games(50, seed=3)), "move") > 0.9


@pytest.mark.slow
def test_two_ranks_train_afresh_together_after_an_erasure(offline_studio):
    room = offline_studio(project() + "[models.bot.rollout]\nerase_within_days = 1e-4\n")
    tokens = room.add(games(200, move=noisy), shard_rows=100)
    with network_of(room, trainer=False) as network, torchrun(network.studio, ranks=2) as launchers:
        home = network.studio
        wait_for_training(home, "bot", is_done, launchers)
        room.studio.vault.add_tokens(tokens[:5])

        def is_retrained(now):
            is_left = now["samples"] + now["held_out_samples"] == 1500  # Counted since the weights were drawn.
            return is_left and is_done(now) and not now["erasure"]

        wait_for_training(home, "bot", is_retrained, launchers)
        log = cli_json("model", "log", "bot", "--home", home.path)
    (first,) = (entry for entry in log if entry["reason"].endswith("hold from this release"))
    assert first["added"]["payload"] == "snapshot"
    assert accuracy(released(home, "bot"), merged(games(50, seed=1)), "move") > 0.9
    assert "scheduler.py" not in network.log_file(home).read_text(), "no rank may end in a traceback"
