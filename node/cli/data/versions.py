"""`peerloom data commit`, `log`, `diff`, `rollback` and `exclude`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from peerloom.netflow.base.cid import cid_text, parse_cid
from peerloom.netflow.base.errors import UsageError
from peerloom.node.cli.common import printable, report
from peerloom.node.cli.data.shared import data_options, open_studio, try_edges

if TYPE_CHECKING:
    from peerloom.datavault.datasets import Catalog, DatasetVersion
    from peerloom.datavault.datasets.records import VersionShard

message_option = click.option("--message", "-m", default="", metavar="TEXT", help="Why, for the log.")


def _change(home: Path, offline: bool, as_json: bool, change: "Callable[[Catalog], DatasetVersion]") -> None:
    import msgspec

    with open_studio(home) as studio:
        online = try_edges(studio, offline, "The version is made of what the studio holds.")
        before = studio.catalog.newest()
        version = change(studio.catalog)
        try_edges(studio, not online, "The edges get the version when the studio next reaches them.")
    start = f"Nothing has changed since {version.name}" if version == before else f"Made {version.name}"
    text = f"{start}: {version.samples:,} samples."
    report({**msgspec.to_builtins(version), "samples": version.samples, "new": version != before}, as_json, text)


@click.command()
@click.argument("name", required=False, default="")
@message_option
@data_options
def commit(name: str, message: str, offline: bool, home: Path, as_json: bool) -> None:
    """Make the current dataset a version, which never changes. Without a name, it is v1, v2 and so on.

    The version is kept: unlike the trainer's own, it loses no shard to keep_days or keep_gb.

    \b
    Example:
      peerloom data commit launch-week -m "The first week of play" --home studio
    """
    _change(home, offline, as_json, lambda catalog: catalog.commit(message, name, keep=True))


@click.command()
@click.argument("version")
@message_option
@data_options
def rollback(version: str, message: str, offline: bool, home: Path, as_json: bool) -> None:
    """Return the dataset to an older version. This is a new version, so it can be undone too.

    \b
    Example:
      peerloom data rollback launch-week --home studio
    """
    _change(home, offline, as_json, lambda catalog: catalog.rollback(version, message))


@click.command()
@click.argument("what", nargs=-1, required=True, metavar="VERSION|CID...")
@message_option
@data_options
def exclude(what: tuple[str, ...], message: str, offline: bool, home: Path, as_json: bool) -> None:
    """Leave out the shards that a version added, or shards by their CIDs, and keep all that came later.

    \b
    Example:
      peerloom data exclude v12 -m "A build with swapped controls" --home studio
    """

    def change(catalog: "Catalog") -> "DatasetVersion":
        cids = []
        for word in what:
            if word.startswith("bafkrei"):
                cids.append(parse_cid(word))
            else:
                cids += [member.cid for member in catalog.added_by(word)]
        return catalog.exclude(cids, message or f"Leave out {' '.join(what)[:200]}")

    _change(home, offline, as_json, change)


def _log_lines(entry: dict[str, Any]) -> list[str]:
    if entry["kind"] == "version":
        samples = sum(counts["samples"] for counts in entry["counts"].values())
        change = f"+{entry['shards_added']:,} -{entry['shards_removed']:,} shards"
        name = entry["name"] + " (kept)" * entry["kept"]
        line, verb = f"{name}  {samples:,} samples ({change})  {entry['message']}", "trained"
    else:
        line, verb = (
            f"{entry['kind']} of {entry['samples']:,} samples in {entry['shards']:,} shards",
            "had trained on them",
        )
    models = [f"    {verb}: {model['model']} {model['version']}" for model in entry["models"]]
    return [f"{entry['at']}  {line}".rstrip(), *models]


@click.command()
@click.option("--limit", "-n", type=click.IntRange(1, 2**31), help="Show only this many of the newest entries.")
@data_options
def log(limit: int | None, offline: bool, home: Path, as_json: bool) -> None:
    """List versions, erasures and retirements, newest first, with the model versions that each concerns.

    \b
    Example:
      peerloom data log --home studio
    """
    with open_studio(home) as studio:
        try_edges(studio, offline, "Recent erasures may be missing.")
        entries = studio.catalog.log(limit)
    lines = [printable(line) for entry in entries for line in _log_lines(entry)]
    report(entries, as_json, "\n".join(lines) or "There are no versions yet; `peerloom data commit` makes one.")


def _side(members: "Sequence[VersionShard]") -> dict[str, Any]:
    streams: dict[str, int] = {}
    for member in members:
        streams[member.stream] = streams.get(member.stream, 0) + member.samples
    return {"samples": sum(streams.values()), "streams": streams, "shards": [cid_text(each.cid) for each in members]}


@click.command()
@click.argument("old", required=False)
@click.argument("new", required=False)
@data_options
def diff(old: str | None, new: str | None, offline: bool, home: Path, as_json: bool) -> None:
    """Say what one version adds to another, and what it lacks. The defaults are the newest and the current dataset.

    \b
    Example:
      peerloom data diff v3 v7 --home studio
    """
    with open_studio(home) as studio:
        try_edges(studio, offline, "This compares with what the studio holds.")
        start = studio.catalog.version(old) if old else studio.catalog.newest()
        if start is None:
            raise UsageError("there is no version to compare with; `peerloom data commit` makes one")
        sides = dict(zip(("added", "removed"), map(_side, studio.catalog.diff(start, new)), strict=True))
    lines = [f"From {start.name} to {new or 'the current dataset'}:"]
    for word, side in sides.items():
        streams = ", ".join(f"{name} {count:,}" for name, count in side["streams"].items())
        lines.append(
            f"  {word} {side['samples']:,} samples in {len(side['shards']):,} shards" + f" ({streams})" * bool(streams)
        )
    report({"old": start.name, "new": new, **sides}, as_json, "\n".join(map(printable, lines)))
