"""`peerloom data import` and `export`."""

import contextlib
import dataclasses
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from peerloom.node.cli.common import printable, report
from peerloom.node.cli.data.shared import data_options, open_studio, try_edges, version_option
from peerloom.node.cli.progress import progress_bar

if TYPE_CHECKING:
    from peerloom.datavault.batch import Batch
    from peerloom.node.imports import ImportReport

_FORMATS = ("jsonl", "csv", "parquet", "minari")
_FORMAT_HELP = "The default follows the name."


def _import_text(result: "ImportReport", uploaded: bool) -> str:
    lines = [f"Imported {result.samples:,} samples in {result.episodes:,} episodes into {result.stream}."]
    if result.already_held:
        lines.append(f"Skipped {result.already_held:,} samples that the dataset has, or an earlier import read.")
    if result.erased:
        lines.append(f"Left out {result.erased:,} rows of erased players; --include-erased takes them.")
    if result.idle_repeats:
        lines.append(f"Dropped {result.idle_repeats:,} idle repeats.")
    if result.samples:
        lines += [f"The {role} was read from column {column!r}." for role, column in result.columns.items()]
        if not result.columns.keys() & {"episode", "end", "timeout"}:
            lines.append("No column told episodes apart; --episode or --end names one.")
        if not result.players:
            lines.append("No player was named, so none can be erased by name; --player names the column.")
        if result.ignored:
            lines.append(f"Left out, as the stream does not declare them: {', '.join(result.ignored)}.")
        if result.defaulted:
            lines.append(f"Given their defaults, as no column has their names: {', '.join(result.defaulted)}.")
        lines.append("The edges have it." if uploaded else "The edges get it when the studio next reaches them.")
    return "\n".join(map(printable, lines))


@click.command("import")
@click.argument("file", type=click.Path(exists=True, path_type=Path))
@click.option("--stream", required=True, metavar="NAME", help="The stream that the rows belong to.")
@click.option("--format", type=click.Choice([*_FORMATS, "d4rl"], case_sensitive=False), help=_FORMAT_HELP)
@click.option("--episode", metavar="COLUMN", help="Tells episodes apart. Default: episode, game, match or session.")
@click.option("--end", metavar="COLUMN", help="Is true on an episode's last row. Default: done or terminated.")
@click.option("--player", metavar="COLUMN", help="Names the player, for erasure. Default: player, player_name or user.")
@click.option("--player-name", metavar="NAME", help="The one player of the whole file.")
@click.option("--encoding", default="utf-8-sig", metavar="NAME", help="Of a text file. The default is UTF-8.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark of a CSV file.")
@click.option("--quarantine-unfit", is_flag=True, help="Count and leave out rows that are not finite or out of range.")
@click.option("--include-erased", is_flag=True, help="Also take players who were erased, and have agreed again.")
@data_options
def import_(
    file: Path,
    stream: str,
    format: str | None,
    player_name: str | None,
    encoding: str,
    decimal: str | None,
    quarantine_unfit: bool,
    include_erased: bool,
    offline: bool,
    home: Path,
    as_json: bool,
    **roles: str | None,
) -> None:
    """Add a JSON Lines, CSV or Parquet file, or a Minari or D4RL dataset. One bad row stops it, and nothing is added.

    \b
    Example:
      peerloom data import backlog.jsonl.gz --stream moves --home studio
    """
    from peerloom.datavault.tables import Dialect
    from peerloom.node.imports import Roles, import_file

    with open_studio(home) as studio:
        # A home that was restored from a backup learns here of later imports and erasures.
        is_online = try_edges(
            studio, offline, "Only the imports and erasures that this home knows of are taken into account."
        )
        with progress_bar("Importing") as progress:
            result = import_file(
                studio, file, stream, format=format, roles=Roles(**roles), player=player_name,
                dialect=Dialect(encoding, decimal), quarantine_unfit=quarantine_unfit, include_erased=include_erased,
                progress=progress,
            )  # fmt: skip
        uploaded = try_edges(studio, not is_online, "The import is safe in the studio's home.")
    report({**dataclasses.asdict(result), "uploaded": uploaded}, as_json, _import_text(result, uploaded))


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that the unfinished file, which holds samples in the clear, is deleted."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


@click.command()
@click.argument("stream")
@click.option(
    "--output",
    "-o",
    required=True,
    type=click.Path(path_type=Path),
    help="A .jsonl, .csv (either with .gz) or .parquet file, or a Minari folder such as moves-v0.",
)
@version_option
@click.option("--where", metavar="SQL", help="A condition that picks the samples, such as \"_build >= '1.4'\".")
@click.option("--format", type=click.Choice(_FORMATS, case_sensitive=False), help=_FORMAT_HELP)
@click.option("--action", "actions", multiple=True, metavar="FIELD", help="A field of Minari's action space.")
@data_options
def export(
    stream: str,
    output: Path,
    version: str | None,
    where: str | None,
    format: str | None,
    actions: tuple[str, ...],
    offline: bool,
    home: Path,
    as_json: bool,
) -> None:
    """Write a stream's samples, episode by episode. It first catches up with the edges.

    \b
    Example:
      peerloom data export moves --output moves.parquet --home studio
    """
    from peerloom.datavault.tables import write_batches
    from peerloom.datavault.tables.formats import format_of, is_outlet
    from peerloom.node.studio.dataset import picker, prepare

    format = format or format_of(output).replace("d4rl", "minari")  # The one HDF5 layout that is written.
    counts = {"read": 0, "written": 0}
    with open_studio(home) as studio:
        declared = studio.catalog.stream(stream)
        for name in actions:
            declared.field(name)
        pick = picker(studio.catalog, stream, version, where)
        prepare(studio, version, offline)
        status = studio.catalog.status(stream)
        if status["quarantined_shards"] or status["dropped_samples"].keys() - {"duplicate"}:
            click.echo(f"Some samples are quarantined; `peerloom data stats {stream}` says why.", err=True)
        total = sum(rows for _, _, rows in studio.catalog.listing(stream, version=version))
        with _unwinding_on_sigterm(), progress_bar("Exporting") as progress:

            def counted(batches: "Iterable[Batch]", key: str) -> "Iterator[Batch]":
                for batch in batches:
                    yield batch
                    counts[key] += batch.rows
                    progress(counts["read"] / max(total, 1))

            picked = pick(counted(studio.catalog.ordered(stream, version), "read"))
            write_batches(output, format, declared, counted(picked, "written"), actions)
    samples = counts["written"]
    document = {"stream": stream, "samples": samples, "output": str(output), "format": format, "version": version}
    if not is_outlet(output):  # Else the samples themselves may be on standard output.
        report(document, as_json, printable(f"Exported {samples:,} samples of {stream} to {output}."))
