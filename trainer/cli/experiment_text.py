"""Experiments' reports as text. Each leads with its conclusion."""

import json
from typing import Any

from peerloom.node.cli.common import printable


def experiment_text(report: dict[str, Any]) -> str:
    metrics = [report["metric"], *report["guardrails"]]
    rows = [["arm", "share", "players", "episodes"]]
    rows[0] += [title for metric in metrics for title in (metric["name"], "against A")]
    for arm in report["arms"]:
        rows.append([arm["label"], f"{arm['percent']:.3g}%", f"{arm['players']:,}", f"{arm['episodes']:,}"])
        for figures in (metric["arms"][arm["arm"]] for metric in metrics):
            mean = "" if figures["mean"] is None else f"{figures['mean']:.4g}"
            rows[-1] += [mean, "" if figures["low"] is None else f"{figures['low']:+.3g} to {figures['high']:+.3g}"]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    notes = [f"{metrics[0]['name']} decides, and {metrics[0]['direction']} is better."]
    for guardrail in report["guardrails"]:
        state = f"breached by {', '.join(guardrail['breached_by'])}" if guardrail["breached_by"] else "no harm is shown"
        notes.append(f"Guardrail {guardrail['name']}, {guardrail['direction']} is better: {state}.")
    notes.append(f"The groups' sizes are {'as' if report['sample_ratio']['as_planned'] else 'not as'} planned.")
    notes.append(f"The intervals hold with {100 * (1 - report['alpha']):.10g}% confidence, however often you look.")
    notes.append(f"Experiment {report['id'][:8]} started at {report['started']}.")
    if stopped := report["stopped"]:
        cause = stopped["reason"] if stopped["action"] == "experiment" else f"with the model's {stopped['action']}."
        notes.append(f"It stopped at {stopped['time']}, {cause}")
    elif report["winner"]:
        notes.append(f"`peerloom experiment stop {report['name']} --keep winner` gives the winner to everyone.")
    return "\n".join(map(printable, [report["summary"], "", *table, "", *notes]))


def overview_text(overview: dict[str, Any]) -> str:
    lines = [
        f"{each['name']} ({each['id'][:8]}, {'stopped' if each['stopped'] else 'running'}): {each['summary']}"
        for each in overview["experiments"]
    ] or ["No experiment is running."]
    lines += [
        f"{name} is set to {json.dumps(value, ensure_ascii=False)}." for name, value in overview["values"].items()
    ]
    return "\n".join(map(printable, lines))
