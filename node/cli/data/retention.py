"""`peerloom data archive`, `restore` and `retire`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from peerloom.netflow.base.errors import UsageError
from peerloom.node.cli.common import Number, report
from peerloom.node.cli.data.shared import data_options, open_studio, try_edges
from peerloom.node.cli.progress import progress_bar

if TYPE_CHECKING:
    from peerloom.datavault.mirror.retention import Moved
    from peerloom.node.studio import Studio

_AMOUNT = Number(min=0)
older_than_option = click.option(
    "--older-than", type=_AMOUNT, metavar="DAYS", help="Shards that the studio first saw this long ago."
)
keep_gb_option = click.option(
    "--keep-gb", type=_AMOUNT, metavar="GB", help="The oldest shards, until this much is left."
)


def _move(home: Path, offline: bool, as_json: bool, verb: str, work: "Callable[[Studio], Moved]") -> None:
    with open_studio(home) as studio:
        online = try_edges(studio, offline, "Going on with the shards that the studio holds.")
        with progress_bar("Working through the shards"):
            moved = work(studio)
            while studio.vault.mirror.blobs.compact():
                pass
        told = try_edges(studio, not online, "They will follow when the studio next reaches them.")
        studio.catalog.refresh()
    text = f"{verb.capitalize()} {moved.shards:,} shards ({moved.bytes:,} bytes)."
    later = "" if told or not moved.shards else " The edges have not been told yet."
    report({verb: moved.shards, "bytes": moved.bytes, "edges_told": told}, as_json, text + later)


@click.command()
@click.argument("url", required=False)
@older_than_option
@keep_gb_option
@click.option("--replace", is_flag=True, help="The archive that was there is gone for good: start a new one.")
@data_options
def archive(
    url: str | None,
    older_than: float | None,
    keep_gb: float | None,
    replace: bool,
    offline: bool,
    home: Path,
    as_json: bool,
) -> None:
    """Move shards, still sealed, from the edges and the studio to a folder or any fsspec URL.

    They stay listed and readable. With no limit given, the project's keep_days and keep_gb choose the shards, and
    with neither of those all are moved. URL is remembered, and the trainer then applies the project's limits there.

    \b
    Example:
      peerloom data archive s3://my-bucket/shards --older-than 90 --home studio
    """
    from peerloom.datavault.policy import policy_of

    def work(studio: "Studio") -> "Moved":
        retention, policy = studio.vault.retention, policy_of(studio.trust_store.current)
        if (target := retention.url if url is None else url) is None:
            raise UsageError("say where the archive is: a folder, or a URL such as s3://bucket/shards")
        choices = [(older_than, keep_gb), (policy.keep_days, policy.keep_gb), (None, 0.0)]
        days, gigabytes = next(pair for pair in choices if pair != (None, None))
        before = retention.url
        moved = retention.archive(target, retention.choose(days, gigabytes), replace=replace)
        if retention.url != before:
            click.echo("If systemd runs the trainer, install its unit again from `peerloom service`.", err=True)
        return moved

    _move(home, offline, as_json, "archived", work)


@click.command()
@click.option("--version", metavar="NAME", help="Only the shards of this dataset version.")
@data_options
def restore(version: str | None, offline: bool, home: Path, as_json: bool) -> None:
    """Bring archived shards back to the studio and the edges. The archive keeps its copies.

    \b
    Example:
      peerloom data restore --home studio
    """
    from peerloom.datavault.schema import schema_of

    def work(studio: "Studio") -> "Moved":
        cids = studio.vault.retention.archived()
        if version is not None:
            streams = schema_of(studio.trust_store.current).streams
            held = {cid for stream in streams for _, cid, _ in studio.catalog.listing(stream, version=version)}
            cids = [cid for cid in cids if cid in held]
        return studio.vault.retention.restore(cids)

    _move(home, offline, as_json, "restored", work)


@click.command()
@click.argument("cids", nargs=-1, metavar="[CID]...")
@click.option("--quarantined", is_flag=True, help="Shards that do not open, or that break the schema.")
@click.option("--retired-elsewhere", is_flag=True, help="Shards that another copy of this home has retired.")
@older_than_option
@keep_gb_option
@data_options
def retire(
    cids: tuple[str, ...],
    quarantined: bool,
    retired_elsewhere: bool,
    older_than: float | None,
    keep_gb: float | None,
    offline: bool,
    home: Path,
    as_json: bool,
) -> None:
    """Delete shards for good, from the edges and the studio, by a signed order.

    A shard of a version that `data commit` made, or of a benchmark, is never deleted this way: archive it instead.

    \b
    Example:
      peerloom data retire --quarantined --home studio
    """
    from peerloom.datavault.mirror.retention import Moved
    from peerloom.netflow.base.cid import parse_cid

    if not (cids or quarantined or retired_elsewhere) and older_than is None and keep_gb is None:
        raise UsageError("say which shards to retire: CIDs, --quarantined, --older-than or --keep-gb")
    given = [parse_cid(text) for text in cids]

    def work(studio: "Studio") -> "Moved":
        retention = studio.vault.retention
        old = retention.choose(older_than, keep_gb)
        junk = [cid for cid, _, _ in studio.catalog.quarantined()] if quarantined else []
        elsewhere = studio.vault.mirror.listing.retired_elsewhere() if retired_elsewhere else []
        chosen = retention.retire([*given, *junk, *elsewhere])
        aged, held_back = retention.retire_unkept(old)
        if held_back.shards:
            click.echo(f"Keeping {held_back.shards:,} old shards that a dataset version names.", err=True)
        return Moved(chosen.shards + aged.shards, chosen.bytes + aged.bytes)

    _move(home, offline, as_json, "retired", work)
