"""Makes, reopens and rates results, each with its picture and the judge's verdict."""

import dataclasses
from typing import Annotated, Any

import msgspec

from peerloom.netflow.base.wire import Label, Message
from peerloom.node.models.generators.generator import SEEDS
from peerloom.node.releases.model_spec import ModelSpec
from peerloom.node.studio import Studio
from peerloom.simnet.levels.judge import fault
from peerloom.simnet.levels.playground.generators import Generators
from peerloom.simnet.levels.playground.kinds import Content, Result, grid_of, picture_of, targets_of, with_content
from peerloom.simnet.levels.playground.play import is_dungeon
from peerloom.simnet.levels.playground.ratings import Outcome, Ratings, episode_id, prompt_to_store
from peerloom.trainer import user_code
from peerloom.trainer.tasks.levels.judging import Referee, settings_of

GALLERY_MAX = 12


class _Request(Message, kw_only=True):
    model: Label
    prompt: str = ""
    inputs: dict[str, int | float] = msgspec.field(default_factory=dict)


class GenerateRequest(_Request, kw_only=True):
    seed: int | None = None  # Of the first result. The others count up from it.
    keep: Content | None = None
    count: Annotated[int, msgspec.Meta(ge=1, le=GALLERY_MAX)] = 1


class Saved(_Request, kw_only=True):
    """A result as a link or a file holds it. It does not depend on the version that made it."""

    content: Content
    seed: int = 0
    version: Annotated[str, msgspec.Meta(max_length=64)] = ""


class RateRequest(Saved, kw_only=True):
    outcome: Outcome


class PlaygroundResults:
    def __init__(self, studio: Studio, generators: Generators) -> None:
        self._studio, self._generators, self._ratings = studio, generators, Ratings(studio)

    def generate(self, request: GenerateRequest) -> list[dict[str, Any]]:
        spec, sampler = self._generators.open(request.model)
        first = request.seed
        seeds = [first, *(None if first is None else (first + step) % SEEDS for step in range(1, request.count))]
        made = [sampler.level(request.prompt, seed, request.keep, request.inputs) for seed in seeds]
        return [self._document(spec, request, each) for each in made]

    def open(self, saved: Saved) -> dict[str, Any]:
        spec, made = self._restore(saved)
        return self._document(spec, saved, made)

    def rate(self, request: RateRequest) -> dict[str, Any]:
        spec, made = self._restore(request)
        sample, prompt = _sample(spec, request, made), made.prompt
        episode = episode_id(sample, prompt)
        if name := settings_of(spec).prompt:
            field = self._studio.catalog.stream(spec.stream).field(name)
            prompt = sample[name] = prompt_to_store(prompt, made.understood, field)
        return {"status": self._ratings.store(spec.stream, episode, sample, request.outcome), "prompt": prompt}

    def _restore(self, saved: Saved) -> tuple[ModelSpec, Result]:
        """The sampler checks the request and reads the prompt. What it generates is then replaced."""
        spec, sampler = self._generators.open(saved.model)
        made = sampler.level(saved.prompt, saved.seed, saved.content, saved.inputs)
        return spec, dataclasses.replace(with_content(made, saved.content), version=saved.version)

    def _document(self, spec: ModelSpec, request: _Request, made: Result) -> dict[str, Any]:
        episode = episode_id(_sample(spec, request, made), made.prompt)
        judge = user_code.load(settings_of(spec).judge, user_code.project_folder_of(self._studio))
        grid, picture = grid_of(made), picture_of(made)
        verdict, content = Referee(judge, made.legend).ask(grid), made.legend.for_judge(grid)
        why_not = fault(content) if is_dungeon(made.legend) else None
        return {
            "model": request.model,
            "inputs": request.inputs,
            "content": content,
            "document": made.document(),
            "picture": picture,  # JSON carries bytes as base64.
            "verdict": verdict._asdict() | {"reason": verdict.reason or why_not},
            "can_play": why_not == "",
            "id": episode.hex(),
            "outcome": self._ratings.outcome(spec.stream, episode),
        }


def _sample(spec: ModelSpec, request: _Request, made: Result) -> dict[str, Any]:
    """The result as a row of its stream, less the prompt."""
    inputs = {trait.name: request.inputs.get(trait.name, trait.default) for trait in made.legend.traits}
    return inputs | targets_of(made, spec)
