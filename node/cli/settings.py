"""The flags and environment variables of a daemon's settings, made from the fields of Settings."""

import functools
import typing
from collections.abc import Callable
from typing import Any

import click
import msgspec

from peerloom.node.daemon.settings import Settings


def _option(name: str, kind: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    described = msgspec.inspect.type_info(kind)
    assert isinstance(described, msgspec.inspect.Metadata)
    plain = described.type.types[0] if isinstance(described.type, msgspec.inspect.UnionType) else described.type
    click_types = {msgspec.inspect.IntType: click.INT, msgspec.inspect.FloatType: click.FLOAT}
    choices = isinstance(plain, msgspec.inspect.LiteralType) and click.Choice(plain.values, case_sensitive=False)
    return click.option(
        f"--{name.replace('_', '-')}",
        type=choices or click_types.get(type(plain), click.STRING),
        multiple=isinstance(plain, msgspec.inspect.VarTupleType),
        envvar=f"PEERLOOM_{name.upper()}",
        show_envvar=True,
        help=typing.get_args(kind)[-1].description,
    )


def settings_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags. The command gets those that were given, or set in the environment, as `overrides`."""
    fields = msgspec.structs.fields(Settings)

    @functools.wraps(command)
    def with_overrides(**arguments: Any) -> None:
        values = {field.name: arguments.pop(field.name) for field in fields}
        command(**arguments, overrides={name: value for name, value in values.items() if value not in (None, ())})

    wrapped: Callable[..., None] = with_overrides
    for field in reversed(fields):
        wrapped = _option(field.name, field.type)(wrapped)
    return wrapped
