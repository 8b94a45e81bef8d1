import contextlib
import gc
import json
import weakref

import pytest
import trio
from click.testing import CliRunner

from peerloom.node.cli.forget import forget
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.registry import Decision, Registry
from peerloom.trainer.tasks.deployed import Packager
from peerloom.trainer.training import learner as learner_module
from peerloom.trainer.training import scheduler as scheduler_module
from peerloom.trainer.training.process_group import ProcessGroup
from peerloom.trainer.training.scheduler import TrainingScheduler
from tests.support.processes import run_cli
from tests.support.releasing import linear
from tests.support.toy import STREAM, games, project

PATIENT = project(buffers="wait_s = 1e6")
BROKEN = '[models.other]\ntask = "anomaly"\nstream = "play"\ninputs = ["seen"]\nfeatures = ["own:Same"]\n'


def test_a_failed_model_stops_no_other_and_is_tried_again(offline_studio, tmp_path, monkeypatch):
    room = offline_studio(PATIENT + BROKEN)
    room.add(games(20))
    with contextlib.closing(TrainingScheduler(room.studio)) as scheduler:
        scheduler.turn()
        assert scheduler.reports["bot"]["state"] == "filling"
        assert scheduler.reports["other"]["state"] == "failed"
        assert "own.py" in scheduler.reports["other"]["error"]
        (tmp_path / "own.py").write_text(
            "import torch\nclass Same(torch.nn.Module):\n  def forward(self, x): return x['seen']"
        )
        monkeypatch.setattr(scheduler_module, "RETRY_S", 0)
        scheduler.turn()
        assert scheduler.reports["other"]["samples"]


def test_a_failed_export_keeps_the_buffers_and_is_tried_again(offline_studio, monkeypatch):
    def fail(self, rows):
        raise RuntimeError("no such operator")

    room = offline_studio(project())
    room.add(games(20))
    monkeypatch.setattr(Packager, "pack", fail)
    with contextlib.closing(TrainingScheduler(room.studio)) as scheduler:
        while scheduler.turn():
            pass
        assert scheduler.reports["bot"]["state"] == "failed"
        assert "cannot be exported: RuntimeError: no such operator" in scheduler.reports["bot"]["error"]
        assert scheduler.reports["bot"]["buffers"]["held"]
        assert list((room.studio.home / "training/bot/samples").rglob("*.rows"))
        learner = scheduler.learners["bot"]
        monkeypatch.setattr(Packager, "pack", lambda self, rows: (linear(0), {}))
        monkeypatch.setattr(learner_module, "EXPORT_RETRY_S", 0)
        scheduler.turn()
        assert (scheduler.reports["bot"]["state"], scheduler.learners["bot"]) == ("idle", learner)
        assert scheduler.candidates["bot"].is_final


async def test_a_candidate_that_came_too_early_is_offered_once_and_its_samples_go_with_its_model(
    offline_studio, caplog
):
    class Unconvinced:
        turns = offers = 0

        def accepts(self, name):
            self.turns += 1
            if self.turns == 3:
                scope.cancel()
            return True

        def unreleased_erasure(self, name, settings):
            return None

        async def submit(self, peer, name, candidate, judge):
            self.offers += 1
            return Decision("worse than the stable version", retry=True)

    room, registry = offline_studio(PATIENT), Unconvinced()
    caplog.set_level("INFO", "peerloom")
    room.add(games(20))
    with contextlib.closing(TrainingScheduler(room.studio)) as scheduler:
        scheduler.candidates["bot"] = Candidate(linear(0), is_final=False)
        candidate = weakref.ref(scheduler.candidates["bot"])
        with trio.CancelScope() as scope:
            await scheduler.run(None, registry)
    await trio.lowlevel.checkpoint()  # Until then trio holds the cancellation, and with it the frames of `run`.
    gc.collect()
    assert (registry.offers, candidate()) == (1, None)
    assert "a candidate for 'bot' was not released: worse than the stable version" in caplog.messages


async def test_under_torchrun_a_disk_error_within_a_turn_stops_the_process(offline_studio, monkeypatch):
    """One before the turn does not, since the other ranks only wait."""
    failures = ["before the turn"]

    def refresh():
        if failures:
            raise OSError(failures.pop())

    def step(self, name, spec, stream):
        raise OSError("within the turn")

    room = offline_studio(PATIENT)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(ProcessGroup, "join", lambda: ProcessGroup(alone=True))
    monkeypatch.setattr(room.catalog, "refresh", refresh)
    monkeypatch.setattr(TrainingScheduler, "_step", step)
    monkeypatch.setattr("peerloom.trainer.training.scheduler._DISK_RETRY_S", 0)
    with (
        contextlib.closing(Registry(room.studio)) as registry,
        pytest.raises(OSError, match="within"),
        trio.fail_after(60),
    ):
        await TrainingScheduler(room.studio).run(None, registry)


def test_a_live_change_is_adopted_and_a_removed_model_keeps_no_samples(offline_studio):
    room = offline_studio(PATIENT)
    room.add(games(20))
    samples = room.studio.home / "training" / "bot" / "samples"
    with contextlib.closing(TrainingScheduler(room.studio)) as scheduler:
        scheduler.turn()
        room.change(PATIENT.replace("classes = 3", "classes = 5"))
        scheduler.turn()
        assert len(scheduler.reports["bot"]["buffers"]["levels"]) == 5
        scheduler.learners["bot"].checkpoint()
        assert list(samples.rglob("*.rows"))
        room.change(STREAM.replace("classes = 3", "classes = 5"))
        scheduler.turn()
        assert not scheduler.reports
        assert not samples.exists()


def test_forgetting_an_imported_player_empties_a_stopped_trainers_buffers(offline_studio, tmp_path):
    room, file = offline_studio(PATIENT), tmp_path / "moves.jsonl"
    sample = {"seen": [1, 2, 3], "step": 0, "move": 2, "reward": 0}
    file.write_text("".join(json.dumps(sample | {"who": who, "game": who}) + "\n" for who in "abcdefgh"))
    home = ["--home", str(room.studio.home)]
    run_cli("data", "import", file, "--stream", "play", "--player", "who", "--episode", "game", "--offline", *home)
    room.catalog.refresh()
    with contextlib.closing(TrainingScheduler(room.studio)) as scheduler:
        scheduler.turn()
    assert list(room.studio.home.rglob("*.rows"))
    CliRunner().invoke(forget, [*home, "--player", "a", "--timeout", "0"])
    assert not list(room.studio.home.rglob("*.rows"))
    with contextlib.closing(TrainingScheduler(room.studio)) as scheduler:
        scheduler.turn()
        assert scheduler.reports["bot"]["samples"] + scheduler.reports["bot"]["held_out_samples"] == 7
