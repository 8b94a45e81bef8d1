"""An experiment's report, as a JSON-able document. Its `summary` is the sentence that a person came to read."""

import json
from typing import Any

from peerloom.node.releases.experiment import OutcomeMetric
from peerloom.trainer.registry.experiments.records import ARM_LETTERS, ExperimentRecord
from peerloom.trainer.registry.experiments.results import POWER, RATIO_ALPHA, Results
from peerloom.trainer.registry.rollout.intervals import PLAYERS_MIN
from peerloom.trainer.registry.rollout.times import time_text


def describe_experiment(record: ExperimentRecord, results: Results, deviation: float, now: float) -> dict[str, Any]:
    """`deviation` is the metric's standard deviation before the experiment, or 0 if that is unknown."""
    experiment, ending = record.experiment, record.ending
    conclusion, winner = results.conclusion()
    counts = [group.players.count for group in results.deciding]
    needed, seconds_left = results.players_needed(deviation), None
    if needed and min(counts) >= PLAYERS_MIN and not ending:
        seconds_left = max(0.0, now - experiment.started) * max(0.0, needed / sum(counts) - 1)
    breaches, ratio_p_value = results.breaches(), results.ratio_p_value()
    report = {
        "name": record.name,
        "id": experiment.id.hex(),
        "summary": "",
        "conclusion": conclusion,
        "winner": None if winner is None else ARM_LETTERS[winner],
        "kind": "model" if record.is_of_model else "value",
        "started": time_text(experiment.started),
        "stopped": ending and {"time": time_text(ending.at), "action": ending.action, "reason": ending.reason},
        "stream": experiment.stream,
        "alpha": experiment.alpha,
        "players": sum(counts),
        "arms": [
            {
                "arm": ARM_LETTERS[index],
                "label": record.label(index),
                **({"version": arm.choice} if record.is_of_model else {"value": json.loads(arm.choice)}),
                "percent": arm.percent,
                "players": counts[index],
                "episodes": results.deciding[index].episodes.count,
            }
            for index, arm in enumerate(experiment.arms)
        ],
        "metric": _describe_metric(results, experiment.metric),
        "guardrails": [
            _describe_metric(results, guardrail)
            | {"tolerance": guardrail.tolerance}
            | {"breached_by": [ARM_LETTERS[each.arm] for each in breaches if each.guardrail == guardrail]}
            for guardrail in experiment.guardrails
        ],
        "sample_ratio": {"as_planned": ratio_p_value >= RATIO_ALPHA, "p_value": ratio_p_value},
        "estimate": {
            "effect": results.effect() or None,
            "power": POWER,
            "players": needed,
            "seconds_left": seconds_left,
        },
    }
    return report | {"summary": _summary(report)}


def _describe_metric(results: Results, metric: OutcomeMetric) -> dict[str, Any]:
    """For each arm, its mean and the interval of that less the control's."""
    arms = {}
    for index, group in enumerate(results.groups[metric.name]):
        found = results.compared(metric, index) if index else None
        mean = group.players.mean if group.players.count else None
        arms[ARM_LETTERS[index]] = {"mean": mean, "low": found and found.low, "high": found and found.high}
    return {"name": metric.name, "direction": metric.direction, "arms": arms}


def _summary(report: dict[str, Any]) -> str:
    labels, metric = {arm["arm"]: arm["label"] for arm in report["arms"]}, report["metric"]

    def against_control(measured: dict[str, Any], arm: str) -> str:
        ours, control = measured["arms"][arm], measured["arms"]["A"]
        means = f"{measured['name']} is {ours['mean']:.4g} against the control's {control['mean']:.4g}"
        return f"{means}, and the true difference lies between {ours['low']:+.3g} and {ours['high']:+.3g}."

    match report["conclusion"], report["winner"]:
        case "guardrail", _:
            guardrail = next(each for each in report["guardrails"] if each["breached_by"])
            arm = guardrail["breached_by"][0]
            return f"{labels[arm]} breaches a guardrail: {against_control(guardrail, arm)}"
        case "sample_ratio", _:
            counts = ", ".join(f"{arm['arm']} has {arm['players']:,}" for arm in report["arms"])
            causes = "An arm may crash the game, or keep episodes from reporting the metric."
            return f"Do not trust these results: the groups' sizes are not as planned ({counts}). {causes}"
        case "winner", "A":
            return f"The control, {labels['A']}, wins: every other arm is worse on {metric['name']}."
        case "winner", arm:
            return f"{labels[arm]} wins: {against_control(metric, arm)}"
        case "no_gain", _:
            return f"No arm beats the control by {report['estimate']['effect']:.3g} or more on {metric['name']}."
    opening = "It stopped with no winner." if report["stopped"] else "No winner yet."
    return f"{opening} {_outlook(report)}"


def _outlook(report: dict[str, Any]) -> str:
    estimate, players, name = report["estimate"], report["players"], report["metric"]["name"]
    if estimate["players"] is None:
        return f"The time needed can be estimated once players have reported {name}."
    gain = f"{estimate['effect']:.3g}" if estimate["effect"] else "a tenth of a standard deviation"
    if estimate["players"] <= players:
        return f"With {players:,} players, a gain of {gain} on {name} would most likely have shown."
    rounded = float(f"{estimate['players']:.2g}")
    needs = f"Finding a gain of {gain} on {name} takes about {rounded:,.0f} players"
    sentence = f"{needs}, and {players:,} {'has' if players == 1 else 'have'} reported."
    if estimate["seconds_left"] is None:
        return sentence
    return f"{sentence} At the pace so far, that is {_duration_text(estimate['seconds_left'])} more."


def _duration_text(seconds: float) -> str:
    for unit, length_s in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds / length_s:,.0f} {unit}"
    return "a minute or two"
