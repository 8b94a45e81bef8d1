"""`peerloom data stats`."""

from pathlib import Path
from typing import Any

import click

from peerloom.netflow.base.cid import cid_text
from peerloom.node.cli.common import printable, report
from peerloom.node.cli.data.shared import data_options, open_studio, try_edges, version_option
from peerloom.node.cli.progress import progress_bar

_LISTED_MAX = 20


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{name or '(none)'} {count:,}" for name, count in counts.items()) or "none"


def _field_line(name: str, summary: dict[str, Any]) -> str:
    figures = [f"{key} {value:.6g}" for key, value in summary.items() if key not in ("type", "classes")]
    if classes := summary.get("classes"):
        figures.append(
            f"{sum(map(bool, classes))} of {len(classes)} classes, the commonest {max(classes) / sum(classes):.1%}"
        )
    return f"  {name:<20} {summary['type']:<16} {', '.join(figures)}"


def _stream_lines(summary: dict[str, Any]) -> list[str]:
    length = summary["episode_length"]
    return [
        f"{summary['stream']}: {summary['samples']:,} samples, {summary['episodes']:,} episodes, "
        f"{summary['shards']:,} shards",
        f"Episode length: {length['min']:,} to {length['max']:,}, mean {length['mean']:.1f}",
        f"Endings: {_counts(summary['ends'])}",
        f"Samples by build: {_counts(summary['builds'])}; by bots: {summary['bot_samples']:,}",
        "Fields:",
        *(_field_line(*item) for item in summary["fields"].items()),
        *(["Outcome:"] if summary["outcome"] else []),
        *(_field_line(*item) for item in summary["outcome"].items()),
    ]


@click.command()
@click.argument("stream", required=False)
@version_option
@data_options
def stats(stream: str | None, version: str | None, offline: bool, home: Path, as_json: bool) -> None:
    """Summarize a stream's samples, and count what was dropped or quarantined. With no stream, summarize each.

    \b
    Example:
      peerloom data stats moves --home studio
    """
    from peerloom.datavault.datasets.stats import stream_stats
    from peerloom.datavault.schema import schema_of
    from peerloom.node.studio.dataset import prepare

    with open_studio(home) as studio:
        catalog = studio.catalog
        names = [catalog.stream(stream).name] if stream else list(schema_of(studio.trust_store.current).streams)
        try_edges(studio, offline, "These figures are of what the studio holds.")
        prepare(studio, version, offline=True)
        with_figures = {}
        for name in names:
            with progress_bar(f"Reading {name}") as progress:
                with_figures[name] = stream_stats(catalog, name, version, progress)
        status = catalog.status(stream)
        refused = [(cid_text(cid), *why) for cid, *why in catalog.quarantined()[-_LISTED_MAX:]]
    document = {
        **(with_figures[stream] if stream else {"streams": with_figures}),
        "dropped_samples": status["dropped_samples"],
        "quarantined_shards": status["quarantined_shards"],
        "latest_quarantined": [dict(zip(("cid", "reason", "detail"), each, strict=True)) for each in refused],
    }
    lines = [line for summary in with_figures.values() for line in (*_stream_lines(summary), "")]
    lines.append(f"Samples dropped or quarantined: {_counts(status['dropped_samples'])}")
    lines.append(f"Shards quarantined, of any stream: {_counts(status['quarantined_shards'])}")
    lines += [f"  {cid}: {detail}" for cid, _, detail in refused]
    report(document, as_json, "\n".join(map(printable, lines)))
