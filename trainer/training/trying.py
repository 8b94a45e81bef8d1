"""Trains a model afresh with changed settings, as the trainer would, and scores it beside the live version.

Nothing is released, and neither the dataset's history nor the trainer's checkpoints change. This blocks.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from peerloom.netflow.base.errors import UsageError
from peerloom.node.cli.status_text import training_text
from peerloom.node.models import Version
from peerloom.node.releases.model_spec import ModelSpec, models_of
from peerloom.node.studio import Studio
from peerloom.trainer.candidate import Score
from peerloom.trainer.playing.match import play_match
from peerloom.trainer.playing.playtest import Playtest
from peerloom.trainer.registry.play_gate import PlaytestRecord, game_text
from peerloom.trainer.registry.released import released_version
from peerloom.trainer.tasks import load_task
from peerloom.trainer.training.compare import PlainInterval, mean_scores, paired_gains, verdict_of
from peerloom.trainer.training.learner import Learner
from peerloom.trainer.training.scratch import scratch_folder
from peerloom.trainer.user_code import project_folder_of

_IDLE_S = 0.05


def try_settings(
    studio: Studio,
    name: str,
    spec: ModelSpec,
    *,
    seeds: int = 1,
    seconds: float | None = None,
    tell: Callable[[str], None] = lambda doing: None,
) -> dict[str, Any]:
    """Each of `seeds` runs ends when the trainer's would, or after `seconds`. `tell` hears what is being done."""
    catalog, folder, live = studio.catalog, project_folder_of(studio), released_version(studio, name)
    own = models_of(studio.trust_store.current)[name]  # Which knows the live version's inputs and held-out episodes.
    live_score = load_task(name, own, catalog.stream(own.stream), folder).judge(catalog)(live) if live else None
    played: list[tuple[Score | None, Score | None]] = []
    held_out, statuses = [], []
    for seed in range(seeds):
        training = replace(spec.training, seed=(spec.training.seed or 0) + seed)
        run = f"Run {seed + 1} of {seeds}"
        version, score, status = _train(studio, name, replace(spec, training=training), seconds, run, tell)
        held_out.append((score, live_score))
        statuses.append(status)
        if spec.evaluate:
            tell(f"{run}: playing")
            played.append(_play(studio, name, spec, version, live))
    ours: dict[str, PlainInterval] = {}
    theirs: dict[str, PlainInterval] = {}
    difference: dict[str, PlainInterval] = {}
    for pairs in (played, held_out):
        ours |= mean_scores([score for score, _ in pairs if score])
        theirs |= mean_scores([score for _, score in pairs[:1] if score])
        difference |= paired_gains([(new, old) for new, old in pairs if new and old])
    if not ours:
        raise UsageError(f"{name!r} cannot be scored: no episode is held out, and it has no `evaluate`")
    measure = next(iter(ours))
    return {
        "measure": measure,
        "score": ours[measure]["mean"],
        "scores": ours,
        "live": live and {"version": live.hash, "score": theirs.get(measure, {}).get("mean"), "scores": theirs},
        "difference": difference,
        "verdict": verdict_of(difference[measure]) if measure in difference else None,
        "seeds": seeds,
        "steps": round(sum(status["steps"] for status in statuses) / seeds),
        "samples": statuses[0]["samples"],
        "curve": statuses[0]["curve"],
    }


def _train(
    studio: Studio, name: str, spec: ModelSpec, seconds: float | None, run: str, tell: Callable[[str], None]
) -> tuple[Version, Score | None, dict[str, Any]]:
    task = load_task(name, spec, studio.catalog.stream(spec.stream), project_folder_of(studio))
    released = functools.partial(released_version, studio)
    with (
        scratch_folder(studio.home) as folder,
        contextlib.closing(Learner(task, studio.catalog, folder, released=released, dry_run=True)) as learner,
    ):
        began = time.monotonic()
        while True:
            learner.step()
            is_late = seconds is not None and time.monotonic() - began >= seconds
            status = learner.status()
            tell(f"{run}: {training_text(status)}")
            if status["state"] in ("idle", "no data") and not spec.actors:
                break
            if is_late and (learner.state.steps or learner.idle):
                break
            time.sleep(_IDLE_S * learner.idle)
        if not learner.state.steps:
            raise UsageError(f"the stream {spec.stream!r} has no sample that {name!r} can train on")
        if learner.progress.evaluated_at < learner.state.steps:
            learner.evaluate()
        version, _ = task.pack(learner.state.best)
        return version, learner.judge(version), learner.status()


def _play(
    studio: Studio, name: str, spec: ModelSpec, version: Version, live: Version | None
) -> tuple[Score | None, Score | None]:
    """Every game is played, so that all the runs of a sweep are scored on the same seeds."""
    with contextlib.closing(Playtest(name, spec, project_folder_of(studio))) as playtest:
        match = play_match(playtest, version, live, stops_early=False)
    if game := match.failure:
        raise UsageError(f"{game_text(game)}; `{PlaytestRecord(studio, name).keep(version, game.seed)}` repeats it")
    return match.score, match.rival_score
