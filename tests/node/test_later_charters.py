"""What a later studio declares must not break a game that shipped with this version, or with 0.2.0."""

import random
import typing
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from peerloom.datavault.policy import VaultPolicy
from peerloom.datavault.schema import DTYPES, ROW_BYTES_MAX, Field, Schema, Stream, schema_of, schema_sections
from peerloom.datavault.schema import fields as limits
from peerloom.datavault.schema.declaration import conflicts
from peerloom.netflow.base.errors import UsageError
from peerloom.netflow.base.wire import encode
from peerloom.netflow.charter import Member, Role
from peerloom.node.releases.model_spec import ModelSpec, model_names, models_of
from peerloom.node.studio.project import Project, read_project
from tests.node import reader_0_2_0
from tests.support.networks import Keys, make_trust

KEYS = Keys.generate(random.Random(0))
PROJECTS = sorted(Path(__file__).parents[2].glob("[est]*/**/peerloom.toml"))
X = Field("x", "float32")


class LaterField(Field):
    """Stands for a field of a later version, which may have any dtype and one more key."""

    later_key: int | None = None

    def __post_init__(self):
        pass

    size = 4


def trust_of(streams, models=None, members=()):
    return make_trust(KEYS, members, Project("later", streams, models or {}, VaultPolicy()).sections(None))


def as_0_2_0_reads(trust):
    return reader_0_2_0.read_charter(encode(trust.charter))


@pytest.mark.parametrize("path", PROJECTS, ids=lambda path: path.parent.name)
def test_0_2_0_reads_the_charter_of_every_project_file_here(path):
    project = read_project(path)
    trust = make_trust(KEYS, sections=project.sections(None))
    generators = [name for name, spec in project.models.items() if spec.generator]
    _, models = as_0_2_0_reads(trust)
    assert list(models) == model_names(trust) == list(project.models)
    assert [name for name in models if models[name].generator] == model_names(trust, generators_only=True) == generators
    assert (models_of(trust), schema_of(trust, whole=True).streams) == (project.models, project.streams)


def test_0_2_0_reads_every_role_and_dtype_and_the_largest_schema():
    members = [Member(role, role, bytes([number]) * 32) for number, role in enumerate(typing.get_args(Role))]
    streams = [Stream(dtype, (X, Field("it", dtype))) for dtype in DTYPES]
    streams += [
        Stream("wide", tuple(Field(f"f{number}", "bool") for number in range(limits.FIELDS_MAX))),
        Stream("deep", (Field("f", "bool", (1,) * limits.DIMENSIONS_MAX),)),
        Stream("long", (Field("f", "text", max_bytes=limits.TEXT_BYTES_MAX),)),
        Stream("large", (Field("f", "uint8", (ROW_BYTES_MAX,)),)),
    ]
    streams += [Stream(f"s{number}", (X,)) for number in range(limits.STREAMS_MAX - len(streams))]
    schema, _ = as_0_2_0_reads(trust_of({stream.name: stream for stream in streams}, members=members))
    assert {"float32", "text", "wide", "deep", "long", "large"} <= set(schema.streams)


def test_a_later_task_costs_a_device_nothing():
    models = {"old": ModelSpec("imitation"), "new": ModelSpec("telepathy", history=1000)}
    trust = trust_of({}, models)
    assert list(as_0_2_0_reads(trust)[1]) == model_names(trust) == ["old", "new"]
    assert model_names(make_trust(KEYS, sections={"models": encode(models)})) == ["old", "new"]


LATER = st.sampled_from([LaterField("it", "quaternion"), LaterField("it", "float32", later_key=64)])


@given(LATER, st.sampled_from([False, True, ("x",), ("x", "it")]))
def test_a_later_kind_of_field_spoils_at_most_its_own_stream(later, drop_repeats):
    streams = {
        "plain": Stream("plain", (X,)),
        "grown": Stream("grown", (X, replace(later, default=())), (later,), drop_repeats, 5),
        "needs": Stream("needs", (X, later)),
        "only": Stream("only", (replace(later, default=0),)),
    }
    trust = trust_of(streams)
    grown = Stream("grown", (X,), (), drop_repeats != ("x", "it") and drop_repeats, 5)
    assert schema_of(trust) == Schema(1, {"plain": streams["plain"], "grown": grown})
    assert not list(conflicts(grown, streams["grown"])), "the studio reads what such a game records"
    old = as_0_2_0_reads(trust)[0].streams
    assert {name: [field.name for field in old[name].fields] for name in old} == {"plain": ["x"], "grown": ["x"]}
    with pytest.raises(UsageError, match="upgrade"):
        schema_of(trust, whole=True)


def test_0_2_0_records_a_stream_that_has_gained_a_list():
    units = Field("units", "float32", (6,), max_items=64)
    streams = {"grown": Stream("grown", (X, replace(units, default=())), (units,)), "new": Stream("new", (X, units))}
    trust = trust_of(streams)
    [old] = as_0_2_0_reads(trust)[0].streams.values()
    assert (old.name, [field.name for field in old.fields], old.outcome) == ("grown", ["x"], [])
    assert schema_of(trust, whole=True).streams == streams


def test_a_schema_that_0_2_0_knows_is_written_once_and_as_it_was():
    schema = Schema(3, {"play": Stream("play", (X,), (Field("won", "bool"),), ("x",))})
    assert schema_sections(schema) == {"schema": encode(schema)}
