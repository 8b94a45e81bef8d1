"""pyproject.toml declares what the source imports, the lock file satisfies it, and a missing extra is named."""

import ast
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from peerloom.netflow.base.extras import EXTRAS

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
GROUPS = {None: PROJECT["dependencies"], **PROJECT["optional-dependencies"]}
REQUIREMENTS = [
    (Requirement(line), extra) for extra, lines in GROUPS.items() for line in lines if not line.startswith("peerloom[")
]
LOADED_BY_OTHERS = {"onnxscript", "s3fs", "alembic", "sqlalchemy"}  # By torch's exporter, fsspec and MLflow.
OUTSIDE = {"peerloom", "pytest", *sys.stdlib_module_names}  # Only pytest itself loads simnet's plugin.


def imported_libraries():
    for folder in ("netflow", "datavault", "node", "trainer", "simnet"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    names = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                    yield from {name.partition(".")[0] for name in names} - OUTSIDE


def test_what_is_imported_is_declared_and_what_is_declared_is_imported():
    declared = {canonicalize_name(requirement.name): extra for requirement, extra in REQUIREMENTS}
    owners, used = packages_distributions(), set()
    for library in {*imported_libraries(), *EXTRAS}:
        names = {canonicalize_name(name) for name in owners[library]} & set(declared)
        assert names, f"pyproject.toml does not declare {owners[library]}, which gives {library}"
        assert {declared[name] for name in names} == {EXTRAS.get(library)}, f"EXTRAS is wrong about {library}"
        used |= names
    assert set(declared) - used <= LOADED_BY_OTHERS


def test_the_lock_file_has_an_allowed_version_of_each_requirement():
    pins = (line.split("==") for line in (ROOT / "requirements.lock").read_text().splitlines() if "==" in line)
    locked = {canonicalize_name(name): version for name, version in pins}
    for requirement, _ in REQUIREMENTS:
        assert locked[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def without_extras(code, *arguments):
    hide = f"import sys; sys.modules.update(dict.fromkeys({list(EXTRAS)}))\n"
    return subprocess.run([sys.executable, "-P", "-c", hide + code, *arguments], capture_output=True, text=True)


@pytest.mark.parametrize(("arguments", "extra"), [(["--gym", "CartPole-v1"], "gym"), (["--sample", "{file}"], "data")])
def test_a_command_that_lacks_a_library_names_the_extra(arguments, extra, tmp_path):
    (file := tmp_path / "moves.parquet").touch()
    done = without_extras(
        "from peerloom.node.cli import main; main()", "init", *(each.format(file=file) for each in arguments)
    )
    assert done.returncode == 1
    assert f"pip install '.[{extra}]'" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_help_of_every_command_needs_no_extra():
    done = without_extras("""
import click
from peerloom.node.cli import cli

def visit(command):
    context = click.Context(command)
    command.get_help(context)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        visit(command.get_command(context, name))

visit(cli)
""")
    assert done.returncode == 0, done.stderr
