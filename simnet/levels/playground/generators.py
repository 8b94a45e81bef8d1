"""The project's generators: what each can be asked for or, until its first release, how its training is going."""

import shlex
from typing import Any

import msgspec

from peerloom.netflow.base.errors import UsageError
from peerloom.node.models import Session
from peerloom.node.models.generators.drawing import colours_of
from peerloom.node.models.generators.generator import Sampler
from peerloom.node.models.generators.legend import Legend
from peerloom.node.releases.model_spec import ModelSpec, models_of
from peerloom.simnet.levels.playground.ratings import rating_field
from peerloom.trainer.role import Trainer


def _phrases(legend: Legend) -> list[list[str]]:
    """Words to put in a prompt, in groups: the judge's phrases, then those of each number and each slot."""
    amounts = legend.amounts
    groups = {"": [phrase for phrase in legend.known_phrases if phrase not in amounts]}
    for phrase in sorted(amounts, key=amounts.__getitem__):
        groups.setdefault(amounts[phrase][0], []).append(phrase)
    for slot in legend.slots:
        values = slot.options or sorted({slot.low, (slot.low + slot.high) // 2, slot.high})
        groups[slot.name] = [f"{slot.name}: {str(value).replace('_', ' ')}" for value in values if value != ""]
    return list(groups.values())


class Generators:
    def __init__(self, trainer: Trainer) -> None:
        self._studio, self._registry, self._scheduler = trainer.studio, trainer.registry, trainer.scheduler
        self._samplers: dict[str, Sampler] = {}

    def specs(self) -> dict[str, ModelSpec]:
        return {name: spec for name, spec in models_of(self._studio.trust_store.current).items() if spec.generator}

    def open(self, name: str) -> tuple[ModelSpec, Sampler]:
        """The generator's settings, and its stable version."""
        if (spec := self.specs().get(name)) is None:
            raise UsageError(f"the project has no generator {name!r}")
        if (stable := self._releases(name).get("stable")) is None:
            raise UsageError(f"no version of {name!r} has been released yet")
        if name not in self._samplers or self._samplers[name].version != stable:
            self._samplers[name] = Sampler(Session(self._registry.version(name, stable)), stable)
        return spec, self._samplers[name]

    def describe(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "kind": spec.task}
            | (self._form(name) if self._releases(name).get("stable") else {"progress": self._progress(name, spec)})
            for name, spec in self.specs().items()
        ]

    def _releases(self, name: str) -> dict[str, Any]:
        return dict(self._registry.status().get(name, {}))

    def _form(self, name: str) -> dict[str, Any]:
        try:
            spec, sampler = self.open(name)
        except UsageError as error:  # A person has published a model that is no generator.
            return {"progress": {"problem": str(error)}}
        legend, stream = sampler.legend, self._studio.catalog.stream(spec.stream)
        rating = rating_field(spec, stream)
        return {
            "version": sampler.version,
            "phrases": _phrases(legend),
            "traits": [
                msgspec.structs.asdict(trait) | {"is_whole": "int" in stream.field(trait.name).dtype}
                for trait in legend.traits
            ],
            "stars": rating and {"field": rating.name, "min": rating.min, "max": rating.max},
            "ground": "".join(legend.tiles[:1]),
            "pieces": legend.pieces,
            "colours": colours_of(legend),
        }

    def _progress(self, name: str, spec: ModelSpec) -> dict[str, Any]:
        assert spec.generator is not None
        report, every = self._scheduler.status().get(name, {}), spec.generator.release_every_steps
        steps, problem = report.get("steps", 0), report.get("error") or report.get("judge_error")
        if report.get("unplayable_examples") and report["state"] == "no data":
            problem = problem or f"The judge refuses all {report['unplayable_examples']:,} examples."
        command = ["peerloom", "data", "import", "FILE", "--stream", spec.stream, "--home", str(self._studio.home)]
        return {
            "state": report.get("state", "starting"),
            "steps": steps,
            "candidate_at": min(report.get("steps_due", 0), (steps // every + 1) * every),
            "last_candidate": self._releases(name).get("last_candidate"),
            "import_command": shlex.join(command),
            "problem": problem,
        }
