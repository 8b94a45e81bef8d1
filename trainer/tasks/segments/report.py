"""What sets each segment apart, and the segments' sizes over time, by one version's view of today's dataset."""

import datetime
from typing import Any

import numpy as np

from peerloom.datavault.datasets import Catalog
from peerloom.node.models import Session, Version
from peerloom.trainer.data.episodes import Episodes, EpisodeStore
from peerloom.trainer.data.examples import SOURCE, Array, source_of
from peerloom.trainer.tasks.segments import Segments
from peerloom.trainer.tasks.segments.graph import answer_each, summary_names

EPISODES_MAX = 50_000  # A random sample of a larger dataset is described.
TRAITS_MAX, TRAITS_OF_FIELD_MAX = 4, 2
EFFECT_MIN = 0.5  # In standard deviations over all episodes: what Cohen calls a medium effect.


def segment_report(
    task: Segments, version: Version, catalog: Catalog, today: datetime.date, days: int
) -> dict[str, Any]:
    """Sizes are counted in periods of `days`, by when an episode first joined a dataset version."""
    episodes = Episodes(EpisodeStore(task.examples, catalog).read_all().rows).first(EPISODES_MAX)
    if not len(episodes):
        return {"version": version.hash, "episodes": 0, "segments": [], "periods": []}
    labels, summaries = answer_each(Session(version), "segment", episodes), np.nan_to_num(task.summaries(episodes))
    ids, names = np.unique(labels).tolist(), summary_names(task.examples.inputs)
    segments = [
        {"id": id, "share": float((labels == id).mean()), "traits": _traits(summaries, labels == id, names)}
        for id in ids
    ]
    arrivals = _arrivals(catalog)
    ages = np.array(
        [(today - arrivals.get(source, today)).days for source in episodes.rows[SOURCE][episodes.starts].tolist()]
    )
    periods = [
        {
            "until": str(today - datetime.timedelta(age * days)),
            "episodes": len(members := labels[ages // days == age]),
            "shares": {str(id): float((members == id).mean()) for id in ids},
        }
        for age in np.unique(ages // days)[::-1].tolist()
    ]
    return {"version": version.hash, "episodes": len(labels), "segments": segments, "periods": periods}


def report_text(report: dict[str, Any]) -> list[str]:
    lines = [f"Version {report['version'][:12]}, on {report['episodes']:,} episodes"]
    for segment in report["segments"]:
        lines += ["", f"Segment {segment['id']}: {segment['share']:.0%} of episodes"]
        for trait in segment["traits"]:
            style = ".0%" if trait["name"].startswith("share of") else ".3g"
            lines.append(
                f"  {trait['name']}: {trait['value']:{style}}, against {trait['others']:{style}} in the others"
            )
        lines += [] if segment["traits"] else ["  near the average in every input"]
    lines += ["", f"{'Until':10}  {'Episodes':>8}" + "".join(f"{each['id']:>6}" for each in report["segments"])]
    for period in report["periods"]:
        shares = "".join(f"{share:>6.0%}" for share in period["shares"].values())
        lines.append(f"{period['until']}  {period['episodes']:>8,}{shares}")
    return lines


def _traits(summaries: Array, members: Array, names: list[tuple[str, str]]) -> list[dict[str, Any]]:
    """The values in which the members differ most from the other episodes."""
    if members.all():
        return []
    own, others = summaries[members].mean(0), summaries[~members].mean(0)
    effects = (own - others) / np.maximum(summaries.std(0), 1e-6 * np.abs(own) + 1e-12)
    traits: list[dict[str, Any]] = []
    for at in np.argsort(-np.abs(effects), kind="stable"):
        field, name = names[at]
        if abs(effects[at]) >= EFFECT_MIN and sum(each["field"] == field for each in traits) < TRAITS_OF_FIELD_MAX:
            figures = {"value": own[at], "others": others[at], "effect": effects[at]}
            traits.append({"field": field, "name": name} | {key: float(value) for key, value in figures.items()})
    return traits[:TRAITS_MAX]


def _arrivals(catalog: Catalog) -> dict[int, datetime.date]:
    """The day on which each shard, by its source, first joined a dataset version."""
    arrivals: dict[int, datetime.date] = {}
    for entry in catalog.log():  # Newest first.
        if entry["kind"] == "version":
            day = datetime.date.fromisoformat(entry["at"][:10])
            arrivals.update((source_of(shard.cid), day) for shard in catalog.added_by(entry["name"]))
    return arrivals
