"""Compiles programs that use the Unity package, with Mono's compiler. It is the package's linter too."""

import functools
import shutil
import subprocess
import tempfile
import tomllib
from pathlib import Path

import pytest

from peerloom.datavault.schema import parse_streams
from peerloom.node.studio.codegen import csharp_file
from tests.clients.c_build import C, shared_library
from tests.clients.runner import SUITE

UNITY = C.parent / "unity"
IN_UNITY = ("-define:UNITY_5_3_OR_NEWER,UNITY_EDITOR", UNITY / "Tests~" / "UnityStandIn.cs")


def compile_csharp(folder, project_text, *arguments):
    """The command that runs a program made of the package, the project's generated structs and `arguments`."""
    if shutil.which("mcs") is None:
        pytest.skip("Mono's compiler is not installed")
    streams, program = folder / "Streams.cs", folder / "game.exe"
    streams.write_text(csharp_file(list(parse_streams(tomllib.loads(project_text)["streams"]).values())), "utf-8")
    options = ["-unsafe", "-warn:4", "-warnaserror", "-codepage:utf8", f"-out:{program}"]
    sources = [*(UNITY / "Runtime").glob("*.cs"), streams]
    done = subprocess.run(["mcs", *options, *sources, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    shutil.copy(shared_library(), folder)
    return ["mono", program]


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def suite_program(name):
    """A program of the package's tests, for the conformance suite's project."""
    (folder := Path(_folder().name, name)).mkdir(exist_ok=True)
    return compile_csharp(folder, (SUITE / "peerloom.toml").read_text(), UNITY / "Tests~" / f"{name}.cs")
