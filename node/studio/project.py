"""The project file: a studio's streams, models and vault policy, which become the charter's sections."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec

from peerloom.datavault.policy import VaultPolicy
from peerloom.datavault.schema import Schema, Stream, evolve, parse_streams, schema_sections
from peerloom.datavault.settings import convert, read_toml
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import Message, encode
from peerloom.node.releases.model_checks import parse_models
from peerloom.node.releases.model_spec import ModelSpec, model_sections


class _Tables(Message):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=128)]
    streams: dict[str, Any] = {}  # noqa: RUF012
    models: dict[str, Any] = {}  # noqa: RUF012
    vault: dict[str, Any] = {}  # noqa: RUF012


@dataclass(frozen=True)
class Project:
    name: str
    streams: dict[str, Stream]
    models: dict[str, ModelSpec]
    vault: VaultPolicy

    def sections(self, live: Schema | None) -> dict[str, bytes]:
        """The charter's sections, if the streams can follow the `live` schema and each `where` is sound."""
        for name, spec in self.models.items():
            if spec.where is not None:
                from peerloom.datavault.sql import SampleFilter  # DuckDB is slow to load.

                try:
                    SampleFilter(self.streams[spec.stream], spec.where, for_training=True)
                except UsageError as error:
                    raise UsageError(f"models.{name}: {error}") from error
        return {
            **schema_sections(evolve(live, self.streams)),
            **model_sections(self.models),
            "vault": encode(self.vault),
        }


def read_project(path: Path | str) -> Project:
    document = read_toml(Path(path))
    try:
        tables = convert(document, _Tables, "")
        streams = parse_streams(tables.streams)
        return Project(
            tables.name, streams, parse_models(tables.models, streams), convert(tables.vault, VaultPolicy, "vault")
        )
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
