"""What people write: tables to import, project files, settings and times."""

import functools
import gzip
import math
import tomllib

from peerloom.datavault.schema import times
from peerloom.datavault.tables import Dialect, read_rows
from peerloom.datavault.tables.formats import write_batches
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.home import Home
from peerloom.node.daemon.settings import load_settings
from peerloom.node.imports.batching import RowBatcher
from peerloom.node.imports.columns import Roles
from peerloom.node.imports.scaffold.draft import project_text
from peerloom.node.imports.scaffold.from_file import file_draft
from peerloom.node.studio.project import read_project
from peerloom.simnet.demo.dungeon import PROJECT_FILE
from peerloom.trainer.registry.rollout import times as schedule
from tests.fuzz.target import Target, target, text, written
from tests.fuzz.targets.samples import BATCH, STREAM, STREAMS

_TYPED = (
    b"Results\nX;grid_0;grid_1;grid_2;grid_3;On;At;Episode;Done;Score\n"
    b"1,5;0;1;2;3;yes;31.03.2024 18:30;a;no;\n\n2;0;1;2;3;no;0;a;yes;7\n"
)


def _import(path, format, data, place=None):
    written(place or path, data)
    gatherer = RowBatcher(STREAM, 1, Roles(), episode_id=lambda number: number.to_bytes(16), held=lambda id: [])
    batches = gatherer.batches(read_rows(path, format, STREAM, Dialect(), lambda share: None))
    assert sum(batch.rows for _, batch in batches) == gatherer.counts["samples"]


def _exported(path, format):
    write_batches(path, format, STREAM, [BATCH], ["x"])
    return path


def _table(path, format, *seeds):
    seeds = [_exported(path, format).read_bytes(), *seeds]
    return Target(functools.partial(_import, path, format), seeds, UsageError)


@target
def csv(folder):
    yield _table(folder / "table.csv", "csv", _TYPED)


@target
def jsonl(folder):
    lines = _exported(folder / "table.jsonl", "jsonl").read_bytes().splitlines()
    plain = b'{"X": "1", "grid": [[0, 1], [2, 3]], "at": "2024-03-31", "player": "a", "done": true, "score": 2}'
    yield _table(folder / "table.jsonl", "jsonl", lines[0], lines[2], plain)


@target
def gzipped(folder):
    yield _table(folder / "table.csv.gz", "csv", gzip.compress(_TYPED, 0, mtime=0))


@target
def parquet(folder):
    yield _table(folder / "table.parquet", "parquet")


@target
def minari_metadata(folder):
    described = _exported(folder / "play-v0", "minari") / "data" / "metadata.json"
    parse = functools.partial(_import, folder / "play-v0", "minari", place=described)
    yield Target(parse, [described.read_bytes()])


@target
def draft_from_table(folder):
    def parse(data):
        path = written(folder / ("table.jsonl" if data.startswith(b"{") else "table.csv"), data)
        tomllib.loads(project_text("game", file_draft(path, "play", Dialect()), "bot"))

    yield Target(parse, [_TYPED, b'{"x": [[1.5]], "at": "2024-03-31", "say": "a", "action": 1}'], UsageError)


@target
def project_file(folder):
    seeds = [PROJECT_FILE.read_bytes(), f'name = "a"\n{STREAMS}\n[vault]\ncopies = 2\n'.encode()]
    yield Target(lambda data: read_project(written(folder / "peerloom.toml", data)).sections(None), seeds, UsageError)


@target
def settings_file(folder):
    def parse(data):
        settings = load_settings(Home(written(folder / "node.toml", data).parent))
        return settings.limits, settings.quota_bytes

    seed = b'listen = ["0.0.0.0:1"]\nannounce = ["a.example:1"]\nquota_gb = 1.5\nupload_mbit = 9\nlog_level = "info"\n'
    yield Target(parse, [seed], UsageError)


@target
def sample_time(_):
    def parse(data):
        assert math.isfinite(times.seconds_of(text(data)))

    yield Target(parse, [b"2024-03-31T18:30:00+01:00", b"31/03/2024 6:30 PM", b"March 31, 2024, 18:30:01"], ValueError)


@target
def release_time(_):
    def parse(data):
        assert math.isfinite(schedule.seconds_of(text(data)))

    yield Target(parse, [b"2030-06-01 18:00 UTC", b"+1.5 h", b"1900000000.5"], UsageError)
