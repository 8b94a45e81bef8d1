"""The graph that picks a player's next setting from their rounds so far. `fitting.py` describes the model of skill."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from peerloom.datavault.schema import Field
from peerloom.node.models import Version
from peerloom.node.releases.live_ops_spec import DifficultySpec
from peerloom.trainer.data.examples import Array
from peerloom.trainer.export.building import END, GraphBuilder, GraphValue

ROUNDS_MAX = 128  # The newest ones inform a choice.
LAPSE = 0.01  # The chance of a win is never nearer than this to 0 or 1.
READING_MAX = 4.0  # In standard deviations of an input.
TAILS = 8.0  # Degrees of freedom of an input's noise, which is Student's t.
GRID = 192


def skill_grid(hardness: Array, points: int) -> Array:
    """The starting skills that are told apart. Beyond them, every setting is lost or won alike."""
    return np.linspace(hardness[0] - 6, hardness[-1] + 4, points, dtype=np.float32)


def rules_of(spec: DifficultySpec, target: Field) -> dict[str, Array]:
    """What the project file sets, as a version's tensors."""
    settings = np.array(spec.settings_of(target), np.float64 if "float" in target.dtype else np.int64)
    rules = {"goal": spec.goal, "explore": spec.explore, "step": spec.step_of(target)}
    return {"settings": settings} | {name: np.array(value, np.float32) for name, value in rules.items()}


def choice_version(
    spec: DifficultySpec, target: Field, inputs: Sequence[str], solution: Mapping[str, Array]
) -> Version:
    graph, rules = GraphBuilder(), rules_of(spec, target)
    tables = {name: graph.tensor(name, array) for name, array in (dict(solution) | rules).items()}
    grid, places = graph.tensor("grid", skill_grid(solution["hardness"], GRID)), np.arange(len(rules["settings"]))
    given = {name: graph.input(name, "float32", (-1,)) for name in (target.name, spec.result, *inputs)}
    count = graph.Shape(given[target.name], start=1).cast()
    # A round of padding comes first, so that no axis is empty.
    recent = {
        name: graph.Slice(graph.Pad(each, [0, 1, 0, 0]), [-ROUNDS_MAX], [END], [1]) for name, each in given.items()
    }
    # A setting that is no longer declared counts as the nearest one that is.
    played = graph.ArgMin(graph.Abs(recent[target.name].unsqueeze(2) - tables["settings"].cast()), axis=2, keepdims=0)
    age = graph.Range(graph.Squeeze(graph.Shape(played, start=1)), 0, -1).cast()

    def skill_after(rounds: GraphValue) -> GraphValue:
        gain = (1.0 - graph.Exp(graph.Neg(rounds) / tables["rounds"])) * tables["rounds"] * tables["rate"]
        return gain.unsqueeze(1) + grid

    def chance_at(margin: GraphValue) -> GraphValue:
        return graph.Sigmoid(margin) * (1 - 2 * LAPSE) + LAPSE

    skill, hardness = skill_after(count - age), graph.Gather(tables["hardness"], played).unsqueeze(2)
    won, chance = recent[spec.result] > 0.5, chance_at(skill - hardness)
    evidence = graph.Log(graph.Where(won.unsqueeze(2), chance, 1.0 - chance))
    if inputs:
        readings = graph.Concat(*(recent[name].unsqueeze(2) for name in inputs), axis=2)
        readings = graph.Clip((readings - tables["mean"]) / tables["scale"], -READING_MAX, READING_MAX)
        level, by_skill, by_hardness, noise = (
            graph.Gather(tables[name], won.cast("int64")) for name in ("level", "by_skill", "by_hardness", "noise")
        )
        error = (readings - level - by_hardness * hardness).unsqueeze(3) - by_skill.unsqueeze(3) * skill.unsqueeze(1)
        error /= noise.unsqueeze(3)
        evidence -= graph.Log(error * error / TAILS + 1.0).sum(2) * ((TAILS + 1) / 2)
    weights = graph.Where(age > count, 0.0, graph.Pow(tables["kept"], age))
    deviation = (grid - tables["start"]) / tables["spread"]
    belief = graph.Softmax((evidence * weights.unsqueeze(1)).sum(1) - deviation * deviation / 2.0)

    chances = chance_at(graph.Transpose(skill_after(count)) - tables["hardness"])  # By skill and setting.
    misses, win_chances = graph.MatMul(belief, graph.Abs(chances - tables["goal"])), graph.MatMul(belief, chances)
    last = graph.Slice(played, [-1], [END], [1])
    is_far = (graph.Abs(last - places).cast() > tables["step"]) & (count > 0.0)
    best = graph.ArgMin(misses + is_far.cast(), axis=1)
    near = ((graph.Abs(best - places) < 2) & ~is_far).cast()
    policy = (
        graph.Equal(best, places).cast() * (1.0 - tables["explore"]) + near / near.sum(1, keep=True) * tables["explore"]
    )
    # The winner of an exponential race, which no rounding can give to a setting whose chance is 0.
    race = graph.Neg(graph.Log(graph.RandomUniformLike(policy, low=1e-9, high=1 - 1e-6)))
    drawn = graph.ArgMax(policy / race, axis=1)

    def of_drawn(values: GraphValue) -> GraphValue:
        return graph.Squeeze(graph.GatherElements(values, drawn, axis=1), [1])

    version = graph.version(
        choice=graph.Gather(tables["settings"], graph.Squeeze(drawn, [1])),
        propensity=of_drawn(policy),
        win_chance=of_drawn(win_chances),
        win_chances=win_chances,
    )
    # The others follow a draw, though so seldom that they may look fixed on the probes.
    return dataclasses.replace(version, probes={"win_chances": version.probes["win_chances"]})
