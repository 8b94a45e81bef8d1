"""One import. The vault takes its shards only once the last row has passed, so it is all or nothing."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from peerloom.datavault.schema import schema_of
from peerloom.datavault.settings import suggest
from peerloom.datavault.tables import Dialect, RowError, read_rows
from peerloom.datavault.tables.formats import PLACES, format_of
from peerloom.datavault.tables.rows import Progress, standard_name
from peerloom.netflow.base.errors import UsageError
from peerloom.node.imports.batching import RowBatcher
from peerloom.node.imports.columns import Roles
from peerloom.node.imports.erasure import erased_players, first_tag, player_secret, record_import
from peerloom.node.imports.history import FileHistory
from peerloom.node.sidecar.sealing.sealer import Sealer
from peerloom.node.studio import Studio


@dataclass(frozen=True)
class ImportReport:
    stream: str
    samples: int
    episodes: int
    players: int  # Those with names.
    shards: int
    already_held: int  # Samples that an earlier import of this file, or the source of this export, had brought.
    idle_repeats: int
    columns: dict[str, str]  # Those that told the episode, its end and the player.
    ignored: list[str]  # Columns that the stream does not declare.
    erased: int  # Rows of players who had been erased.
    defaulted: list[str]  # Fields for which the file has no column.


@contextlib.contextmanager
def _placed(path: Path, format: str) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise UsageError(f"{path}, {PLACES[format]} {error.number}: {error}. Nothing was imported") from None


def _check_roles(roles: Roles, batcher: RowBatcher, path: Path) -> None:
    used = {standard_name(column) for column in batcher.columns.values()}
    for role, named in vars(roles).items():
        if named and standard_name(named) not in used:
            hint = suggest(named, [*batcher.ignored, *batcher.columns.values(), *batcher.found.values()])
            raise UsageError(f"{path} has no column {named!r} to tell the {role} by; {hint} Nothing was imported")


def import_file(
    studio: Studio,
    path: Path | str,
    stream: str,
    *,
    format: str | None = None,
    roles: Roles = Roles(),  # noqa: B008 (it is frozen)
    player: str | None = None,
    dialect: Dialect = Dialect(),  # noqa: B008
    quarantine_unfit: bool = False,
    include_erased: bool = False,
    progress: Progress = lambda share: None,
) -> ImportReport:
    """Add a file's samples to the studio's vault and its current dataset. The vault's next sync uploads them.

    `player` names the one player of the whole file. With `quarantine_unfit`, samples that are not finite or are
    out of range are counted and left out, as a device's are, instead of stopping the import. A player who has
    been erased from an earlier import is left out, unless `include_erased` is set.
    """
    path, trust, catalog = Path(path), studio.trust_store.current, studio.catalog
    declared, format = schema_of(trust).stream(stream), format or format_of(path)
    catalog.refresh()
    salt = studio.seams.rng.randbytes(16)
    shards: Counter[str | None] = Counter()
    with _placed(path, format):
        history = FileHistory(studio, path, format, stream, player, roles)
    batcher = RowBatcher(
        declared,
        schema_of(trust).version,
        roles,
        episode_id=history.start.episode_id,
        held=lambda id: [(start, start + rows) for _, start, rows, _ in catalog.segments(stream, id)],
        is_erased=(lambda name: False) if include_erased else erased_players(studio),
        player=player and player.strip(),
        refuse_unfit=not quarantine_unfit,
    )

    def sealed(sealer: Sealer) -> Iterator[bytes]:
        for name, batch in batcher.batches(history.new_rows(read_rows(path, format, declared, dialect, progress))):
            secret = player_secret(studio, salt, name)
            for shard in sealer.seal_under(batch, secret, shards[name], trust, studio.seams.now()):
                shards[name] += 1
                yield shard
        if shards:
            _check_roles(roles, batcher, path)
            history.record(salt, first_tag(studio, salt, next(iter(shards))))
            record_import(studio, salt, max(shards.values()))  # First, so that no shard is stored that none can erase.

    with contextlib.closing(studio.seams.disk.database(studio.home / "imports.db")) as db, _placed(path, format):
        studio.vault.add_shards(sealed(Sealer(db, studio.seams.rng, sender=studio.seams.hpke_sender)))
    catalog.refresh()
    counts = batcher.counts
    defaulted = [field.name for field in declared.fields if shards and field.name not in batcher.found]
    return ImportReport(
        stream, counts["samples"], counts["episodes"], len(shards.keys() - {None}), shards.total(),
        counts["already_held"] + history.skipped, counts["idle_repeats"], batcher.columns, list(batcher.ignored),
        counts["erased"], defaulted,
    )  # fmt: skip
