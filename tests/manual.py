"""Writes docs/cli.md from the commands' own help."""

from pathlib import Path

import click

from peerloom.node.cli import cli

ROOT = Path(__file__).resolve().parents[1]
REFERENCE = ROOT / "docs" / "cli.md"


def contexts(command=cli, name="peerloom", parent=None):
    context = click.Context(command, parent, name, terminal_width=110, max_content_width=110)
    yield context
    for inner in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from contexts(command.get_command(context, inner), inner, context)


def reference():
    sections = [f"## {each.command_path}\n\n```text\n{each.get_help()}\n```\n" for each in contexts()]
    return "\n".join(["# Command reference\n\nThis page is made from the commands' own `--help`.\n", *sections])


if __name__ == "__main__":
    REFERENCE.write_text(reference())
