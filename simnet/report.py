"""A run as one HTML page, with no script and nothing from elsewhere."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from html import escape
from typing import Any

from peerloom.simnet.result import Result

Series = Mapping[str, Sequence[tuple[float, float]]]

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 900, 200, 64, 8, 176
_COLOURS = ("#2f7ed8", "#e07b00", "#2a9d62", "#c4477f", "#8667d0", "#00a0a8", "#a08a00", "#7d8590")
_SERIES_MAX = 16
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>
<style>
:root {{ color-scheme: light dark; font: 14px/1.45 system-ui, sans-serif }}
body {{ max-width: 940px; margin: 24px auto; padding: 0 16px }}
h2 {{ font-size: 16px; margin: 24px 0 4px }}
svg text {{ fill: currentColor; font-size: 12px }}
td {{ padding-right: 20px; vertical-align: top; white-space: pre-wrap }}
</style>
<h1>{title}</h1>{body}</html>
"""


def _plot(title: str, series: Series, end_s: float, healed_s: float) -> str:
    series = dict(list(series.items())[-_SERIES_MAX:])
    highest = max((value for points in series.values() for _, value in points), default=0) or 1

    def x(at_s: float) -> float:
        return round(_LEFT + at_s / end_s * (_WIDTH - _LEFT - 24), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - value / highest * (_BOTTOM - _TOP), 1)

    parts, legend = [], []
    for value in (0, highest / 2, highest):
        parts.append(f'<path d="M{_LEFT} {y(value)}H{x(end_s)}" stroke="#8884"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{value:,.4g}</text>')
    for at_s in (end_s * step / 6 for step in range(7)):
        parts.append(f'<text x="{x(at_s)}" y="{_HEIGHT - 6}" text-anchor="middle">{at_s:.0f} s</text>')
    parts.append(f'<path d="M{x(healed_s)} {_TOP}V{_BOTTOM}" stroke="#888" stroke-dasharray="4"/>')
    for (name, points), colour in zip(series.items(), itertools.cycle(_COLOURS), strict=False):
        path = " ".join(f"{x(at_s)},{y(value)}" for at_s, value in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        legend.append(f'<span style="color: {colour}">■</span>&nbsp;{escape(name)}')
    picture = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(parts)}</svg>'
    return f"<h2>{title}</h2><p>{' &ensp; '.join(legend)}</p>{picture}"


def _table(title: str, rows: Sequence[Sequence[object]]) -> str:
    cells = "".join("<tr>" + "".join(f"<td>{escape(str(cell))}" for cell in row) for row in rows)
    return f"<h2>{title}</h2><table>{cells}</table>" if rows else ""


def report_page(result: Result, name: str) -> str:
    moments, events = result.moments, result.trace.events
    healed_s = next(event["at_s"] for event in events if event["event"] == "healed")

    def plot(title: str, values: Sequence[Mapping[Any, float]], label: Callable[[Any], str] = str) -> str:
        keys = dict.fromkeys(key for each in values for key in each)
        pairs = list(zip(moments, values, strict=False))
        series = {label(key): [(moment.at_s, each.get(key, 0)) for moment, each in pairs] for key in keys}
        return _plot(title, series, result.virtual_seconds, healed_s)

    rates = [
        {
            role: (sent - a.sent_bytes.get(role, 0)) / 1000 / max(b.at_s - a.at_s, 1)
            for role, sent in b.sent_bytes.items()
        }
        for a, b in itertools.pairwise(moments)
    ]
    faults = [(f"{e['at_s']:.1f} s", e["kind"], ", ".join(e["on"])) for e in events if e["event"] == "fault"]
    body = [
        f"<p>{result.nodes} nodes, {result.virtual_seconds:.0f} virtual seconds, {result.samples:,} samples "
        "acknowledged. The dashed line marks the end of the faults.</p>",
        _table("Violations", result.violations),
        plot("Shards, by their copies on running edges", [m.copies for m in moments], lambda n: f"with {n}"),
        plot("Version adoption: games on each release", [m.adoption for m in moments]),
        plot("Traffic: kB a second sent, by role", rates),
        _table("Faults", faults),
        _table("Counters, over all nodes", list(result.counters.items())),
    ]
    return _PAGE.format(
        title=escape(f"{name}, seed {result.seed}: {'ok' if result.ok else 'failed'}"), body="".join(body)
    )
