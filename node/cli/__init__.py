"""The `peerloom` command. Errors become messages here and nowhere else."""

import os
import sys

import click

from peerloom.netflow.base.errors import PeerloomError, first_cause
from peerloom.netflow.base.extras import install_advice
from peerloom.node.cli.common import LazyGroup, printable, with_home

_COMMANDS = {
    name: f"peerloom.node.cli.{name}:{name}"
    for name in ("data", "forget", "generate", "init", "network", "run", "status", "up", "vault")
}
_COMMANDS |= {name: f"peerloom.node.cli.operate:{name}" for name in ("dashboard", "doctor", "drain", "service")}
_COMMANDS |= {"codegen": "peerloom.node.cli.native:codegen", "native-sidecar": "peerloom.node.cli.native:sidecar"}
_COMMANDS |= {"build-sidecar": "peerloom.node.cli.shipping.command:build_sidecar"}


def _message(error: BaseException) -> str | None:
    """What to tell the user, or None if the error is a bug of ours and deserves its traceback."""
    if isinstance(error, PeerloomError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return install_advice(error.name)
    if isinstance(error, OSError) and error.strerror and not isinstance(error, BrokenPipeError):
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return None


class _Root(LazyGroup):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except (Exception, BaseExceptionGroup) as raised:
            error = first_cause(raised)
            if isinstance(error, KeyboardInterrupt | click.ClickException | click.exceptions.Exit):
                raise error from None
            message = _message(error)
            if message is None:
                raise
            raise click.ClickException("\n".join(map(printable, with_home(message).split("\n")))) from None


@click.group(cls=_Root, lazy=_COMMANDS, entry_points="peerloom.commands")
@click.version_option(package_name="peerloom")
def cli() -> None:
    """A peer-to-peer daemon that lets a game learn from its players.

    \b
    Example:
      peerloom up peerloom.toml --home dev
    """


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    cli(sys.argv[1:], prog_name="peerloom")
