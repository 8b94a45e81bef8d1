import dataclasses
import shutil

import numpy as np
import pytest
import torch

from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import encode
from peerloom.node.models import Session
from peerloom.node.models.checks import with_probes
from peerloom.node.models.generators.generator import Generator, Sampler
from peerloom.trainer.candidate import Score
from peerloom.trainer.diffs import make_diff
from peerloom.trainer.registry.gate import held_out_gate
from peerloom.trainer.tasks.levels import diffusion
from peerloom.trainer.tasks.levels.network import LevelLogits
from tests.node.models.examples import scaled_sum
from tests.support.training import OfflineStudio
from tests.trainer.levels.conftest import PROJECT, columns, is_rich, rated, sketches


def levels(version, prompt, count=100):
    sampler = Sampler(Session(version), version.hash)
    return np.array([sampler.level(prompt, seed, None, {}).grid for seed in range(count)])


def test_a_generator_of_0_2_0_is_replaced_only_by_one_whose_drafts_are_as_good(room):
    def changed(version, change):
        return dataclasses.replace(version, tensors={name: change(name, t) for name, t in version.tensors.items()})

    def without_critic(name, tensor):
        if not name.endswith(".legend"):
            return tensor
        return np.frombuffer(tensor.tobytes().replace(b'"has_critic":true', b'"has_critic":false')[:-1], np.uint8)

    learner = room.learner()
    learner.step()
    new = learner.task.pack(learner.state.live)[0]
    judge = room.task().judge(room.catalog)
    old, ours = judge(changed(new, without_critic)), judge(new)
    assert "reward" not in old.totals
    assert old.value > 0
    assert ours.means()["reward"] != ours.means()["draft_reward"] == old.value
    assert ours.gain_over(old).mean == 0


@pytest.mark.slow
def test_a_generator_learns_obeys_edits_and_follows_its_players(room):
    learner = room.learner()
    first = room.finish(learner)
    assert min(first.scores.values()) > 0.85
    assert learner.status()["replay"]["unplayable"] > 0
    assert is_rich(levels(first.version, "Rich!")).mean() > 0.9 > 0.1 > is_rich(levels(first.version, "poor")).mean()
    assert (levels(first.version, "", 5) == levels(first.version, "", 5)).all()

    sampler = Sampler(Session(first.version), first.version.hash)
    poor = sampler.level("poor", 0, None, {})
    edited = sampler.level("rich", 0, poor, {})
    assert set(zip(poor.grid.ravel(), edited.grid.ravel(), strict=True)) - {(n, n) for n in range(4)} == {(0, 3)}

    for _ in range(4):
        room.add(rated(200, rich=True))
        later = room.finish(learner)
    assert is_rich(levels(later.version, "")).mean() > is_rich(levels(first.version, "")).mean() + 0.2
    assert not learner.judge(first.version).at_least(learner.judge(later.version))

    shipped = make_diff(first.version, later.version, later.samples)
    assert not shipped.is_snapshot
    judge = room.task().judge(room.catalog)
    assert judge(shipped.version).value == pytest.approx(later.scores["reward"], rel=0.15)

    blind = {name: -t if ".critic.2." in name else t for name, t in later.version.tensors.items()}
    gate = held_out_gate(judge, later.version)
    verdict = gate(dataclasses.replace(later.version, tensors=blind))
    assert (verdict.passes, "playable" in verdict.reason) == (False, True)
    assert judge(scaled_sum(1)) is None
    with pytest.raises(UsageError, match="is no generator"):
        Sampler(Session(scaled_sum(1)), "")

    learner.settle()
    learner.close()
    resumed = room.learner()
    assert room.finish(resumed) is None
    assert resumed.status()["start"] == f"resumed at step {later.settings['steps']}"
    resumed.close()


def test_a_restart_adopts_new_settings_and_survives_a_damaged_checkpoint(room):
    def restart():
        learner = room.learner()
        learner.close()
        return learner.status()["start"]

    assert restart() == "new"
    room.change(PROJECT + "practice = false")
    assert "adopted a change of the settings" in restart()
    room.change(PROJECT.replace("width = 8", "width = 12"))
    assert "needs a new model" in restart()
    (room.studio.home / "training" / "levels" / "checkpoint.npz").write_bytes(b"PK")
    assert restart().startswith("new, because")


def test_a_checkpoint_of_version_0_2_0_resumes(room):
    """It has the live and averaged parameters under the network's own names, and its steps in the plan.

    Its network had other layers, so only those that fit are taken, and all the steps are due again.
    """
    learner = room.learner()
    learner.close()
    weights = {name: each.numpy(force=True) for name, each in learner.state.live.network.named_parameters()}
    old = {
        f"{copy}.{name}": each + shift
        for copy, shift in (("live", 1), ("average", 2))
        for name, each in weights.items()
    }
    plan = {"steps": 300, "due": 400, "offered_at": 250, "examples": 9, "played": 0, "phrases": ["rich"]}
    path = room.studio.home / "training" / "levels" / "checkpoint.npz"
    with np.load(path) as new:
        header = new["_header"]
    misfits = {"live.blocks.0.near.weight": np.ones((8, 40)), "live.actions": np.ones(3)}
    np.savez(path, **old | misfits, plan=np.frombuffer(encode(plan), np.uint8), _header=header)

    resumed = room.learner()
    resumed.close()
    assert (resumed.status()["start"], resumed.status()["steps_due"]) == ("resumed at step 300", 700)
    for copy, source in (("live", "live"), ("average", "average"), ("best", "average")):
        for name, each in getattr(resumed.state, copy).network.named_parameters():
            assert (each.numpy(force=True) == old[f"{source}.{name}"]).all() != (f"{source}.{name}" in misfits)


def test_a_checkpoint_owes_no_more_steps_where_the_same_examples_have_other_numbers(room, tmp_path):
    def due_once_training(room):
        learner = room.learner()
        while learner.status()["state"] != "training":
            learner.step()
        learner.close()
        return learner.status()["steps_due"]

    assert due_once_training(room) == 400
    with OfflineStudio(tmp_path / "rebuilt", PROJECT) as rebuilt:
        shutil.copy(tmp_path / "judge.py", rebuilt.folder)
        shutil.copytree(room.studio.home / "training", rebuilt.studio.home / "training")
        rebuilt.add([(columns(sketches(600)), {})], shard_rows=100)
        assert due_once_training(rebuilt) == 400


@pytest.mark.parametrize(
    ("symmetry", "shape", "count"), [("none", (2, 2), 1), ("mirror", (2, 2), 2), ("all", (2, 3), 4), ("all", (2, 2), 8)]
)
def test_levels_are_turned_only_as_the_rules_allow(symmetry, shape, count):
    grids = np.tile(np.arange(np.prod(shape)).reshape(shape), (200, 1, 1))
    assert len(np.unique(diffusion.turn(grids, symmetry, np.random.default_rng(0)), axis=0)) == count


def test_the_loss_is_least_when_pieces_stop_as_often_as_in_the_examples():
    grids = np.repeat(np.uint8([[[1, 0, 0, 0, 0, 0]], [[1, 1, 1, 1, 1, 0]]]), 10_000, axis=0)
    masked = diffusion.mask(grids, [1], np.random.default_rng(0))
    has_one = (masked == 1).sum(axis=(1, 2)) == 1
    count, upcoming = has_one.sum(), torch.zeros(2, requires_grad=True)
    heads = LevelLogits(torch.zeros(count, 6, 2), upcoming.expand(count, 2), None)
    batch = diffusion.DiffusionBatch(masked[has_one], grids[has_one], np.ones(count))
    diffusion.loss(heads, batch, [1]).backward()
    assert upcoming.grad.abs().max() < 0.1  # Half stop at one piece, as the logits say. Edits account for a little.


def test_a_part_of_a_description_is_followed_by_the_rest_and_then_by_nothing():
    descriptions = np.tile(np.uint8([5, 2, 0, 0, 0, 0, 0, 0]), (200, 1))
    prompts, rest = diffusion.partial_prompts(descriptions, np.random.default_rng(0))
    found = {(tuple(prompt[prompt > 0]), tuple(np.flatnonzero(row))) for prompt, row in zip(prompts, rest, strict=True)}
    assert found == {((), (2, 5)), ((5,), (2,)), ((2,), (5,)), ((5, 2), (0,))}


def test_a_sampled_score_is_refused_only_if_it_is_significantly_lower():
    def score(failures, **kind):
        return Score(np.arange(256), np.ones(256), {"reward": 1.0 - np.isin(np.arange(256), failures)}, **kind)

    assert not score(range(8)).at_least(score(range(8, 14)))
    assert score(range(8), is_sampled=True).at_least(score(range(8, 14)))
    assert not score(range(20, 50), is_sampled=True).at_least(score(range(8, 14)))


def test_masking_hides_but_never_misleads():
    grids = sketches(500)
    masked = diffusion.mask(grids, [2, 3], np.random.default_rng(0))
    assert (masked == grids)[masked >= 0].all()
    assert set(grids[masked == diffusion.OPEN]) == {0, 2, 3}
    assert set(grids[masked == diffusion.HIDDEN]) == {0, 1, 2, 3}


@pytest.mark.slow
def test_a_generator_that_is_rated_worse_is_rolled_back(room, simnet):
    room.change(PROJECT.replace('inputs = ["skill"]', 'inputs = ["skill"]\nrollout = { metric = "rating" }'))
    learner = room.learner()
    while not learner.state.steps:
        learner.step()
    learner.evaluate()
    good = learner.pack().version
    learner.close()
    tensors = {name: t * 2 if name.endswith("sharpness") else t for name, t in good.tensors.items()}
    bad = with_probes(dataclasses.replace(good, tensors=tensors))[0]

    async def story(net):
        await net.studio.publish("levels", good)
        generators = [Generator(game.model("levels")) for game in net.games]
        await net.until(lambda: all(each.version for each in generators))
        await net.studio.publish("levels", bad)
        await net.until(lambda: any(each.version == bad.hash for each in generators))
        while any(each.version == bad.hash for each in generators):
            for game, generator in zip(net.games, generators, strict=True):
                with game.episode("levels") as episode:
                    level = generator.generate()
                    episode.record(grid=level.grid, skill=0.5)
                    episode.outcome(rating=game.rng.randint(1, 2) + 3 * (level.version == good.hash))
            await net.sleep(30)
        assert net.studio.newest()["levels"]["live"] == {good.hash: 100}

    simnet(story=story, project=room.folder / "peerloom.toml", games=100, edges=1)
