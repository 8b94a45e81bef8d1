"""The C library as studios build it, its generated structs, and its arithmetic beside Python's."""

import ctypes
import hashlib
import os
import random
import re
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from peerloom.node.daemon.native.onnx_files import misfit
from peerloom.node.daemon.native.pipe import ModelRequest
from peerloom.node.models import Port, Signature
from peerloom.node.studio.local_network import LocalNetwork
from tests.clients.c_build import C, compile_c
from tests.clients.lines import SIDECAR
from tests.support.processes import run_cli

AWKWARD_PROJECT = """
name = "awkward"
[streams."über-play".fields]
class = { dtype = "uint8", classes = 3 }
"pos.x" = { dtype = "float16", shape = [2, 2] }
pos_x = { dtype = "float64", default = 1.0 }
"猫" = { dtype = "text", shape = [2] }
stream = { dtype = "identifier" }
[streams."über-play".outcome]
new = { dtype = "timestamp" }
bag = { dtype = "text", max_items = 2 }
bag_count = "uint8"
"""


def needs(tool):
    return pytest.mark.skipif(shutil.which(tool) is None, reason=f"there is no {tool}")


@pytest.fixture(scope="module")
def internals():
    library = ctypes.CDLL(compile_c("internals.so", [C / "test" / "internals.c"], ("-shared", "-fPIC", "-pthread")))
    library.test_xxh3.restype, library.test_to_half.restype = ctypes.c_uint64, ctypes.c_uint16
    library.test_characters.restype = ctypes.c_ssize_t
    return library


def test_the_hashes_are_right_at_every_length(internals):
    rng, digest = random.Random(0), ctypes.create_string_buffer(32)
    for size in [*range(2200), 100_800]:
        data, seed, length = rng.randbytes(size), rng.getrandbits(64), ctypes.c_size_t(size)
        assert internals.test_xxh3(data, length, ctypes.c_uint64(seed)) == xxh3_64_intdigest(data, seed)
        internals.test_sha256(data, length, digest)
        assert digest.raw == hashlib.sha256(data).digest()


def test_float16_rounds_as_numpy_does_at_every_tie(internals):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(float)
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate([halves, -ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), [5e-324, -np.inf, np.nan]])
    ours = [internals.test_to_half(ctypes.c_double(value)) for value in values.tolist()]
    assert ours == values.astype(np.float16).view(np.uint16).tolist()


@given(st.lists(st.sampled_from(b"a\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xed\xf0\xf4\xf5"), max_size=4), st.text())
def test_text_is_valid_where_python_says_so(internals, noise, text):
    for data in (bytes(noise), text.replace("\0", "").encode()):
        is_valid = data.decode(errors="ignore").encode() == data
        assert internals.test_characters(data) == (len(data.decode()) if is_valid else -1)


@pytest.mark.parametrize(
    ("inputs", "outputs", "why"),
    [
        ("board in:0 unused", "action", None),
        ("board:float32[8, 8], in:0:[5]", "action:int64[]", None),
        ("board", "", "it takes in:0:bool[-1]"),
        ("board:uint8 in:0", "", "it takes board:float32[8,8]"),
        ("board:[64] in:0", "", "it takes board"),
        ("board in:0", "action:[4]", "the game reads action:[4]"),
        ("board in:0", "logits", "it gives action:int64[]"),
    ],
)
def test_a_version_fits_only_what_the_game_feeds_and_reads(inputs, outputs, why):
    signature = Signature(
        (Port("board", "float32", (8, 8)), Port("in:0", "bool", (-1,))), (Port("action", "int64", ()),)
    )
    found = misfit(signature, ModelRequest(1, inputs, outputs, ""))
    assert why in found if why else found is None


@needs("c++")
def test_structs_compile_whatever_the_names_and_never_replace_another_file(tmp_path):
    (project := tmp_path / "peerloom.toml").write_text(AWKWARD_PROJECT, encoding="utf-8")
    header = tmp_path / "streams.h"
    assert "does not match" in run_cli("codegen", project, "--output", header, "--check", ok=False).stderr
    run_cli("codegen", project, "--output", header)
    run_cli("codegen", project, "--output", header, "--check")
    (source := tmp_path / "game.c").write_text(
        '#include "streams.h"\nuber_play_sample s = {2, {{1, 2}, {3, 4}}, 5, {"a", "b"}, "ada"};\n'
        "int play(void) { return uber_play_record(0, 1, &s) + s.class_; }\n"
    )
    for language in (["cc", "-std=c99"], ["c++", "-xc++", "-std=c++11"]):
        subprocess.run(
            [*language, "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-fsyntax-only", f"-I{C}", source], check=True
        )
    header.write_text("/* Mine. */")
    assert "was not written by" in run_cli("codegen", project, "--output", header, ok=False).stderr


@needs("cppcheck")
@pytest.mark.parametrize("system", ["__linux__", "__APPLE__", "_WIN32"])
def test_the_linter_finds_nothing(system):
    options = ["--quiet", "--std=c99", "--enable=warning,portability,performance", "--error-exitcode=1", f"-D{system}"]
    subprocess.run(["cppcheck", *options, C / "peerloom.c"], check=True)


def test_it_builds_for_windows():
    flags = ("-shared", "-static", "-DPEERLOOM_EXPORT")
    library = compile_c("peerloom.dll", [C / "peerloom.c"], flags, "x86_64-w64-mingw32-gcc")
    listing = subprocess.check_output(["x86_64-w64-mingw32-objdump", "-p", library], text=True)
    assert set(re.findall(r"DLL Name: (\S+)", listing)) == {"KERNEL32.dll", "msvcrt.dll"}
    declared = re.findall(r"PEERLOOM_API [^(\n]*\b(peerloom_\w+)\(", (C / "peerloom.h").read_text())
    assert set(re.findall(r"\] (peerloom_\w+)", listing)) == set(declared)


@needs("cmake")
def test_the_quick_start_works(tmp_path):
    page = (C.parents[1] / "docs" / "c.md").read_text()
    *files, commands = re.findall(r"```\w+\n(.*?)```", page[: page.index("## Calls")], re.DOTALL)
    for text in files:
        (tmp_path / text.split()[1]).write_text(text)
    shutil.copytree(C, tmp_path / "peerloom", ignore=shutil.ignore_patterns("build"))
    with LocalNetwork(tmp_path / "peerloom.toml", tmp_path / "dev", edges=1, trainer=False):
        environment = os.environ | {"PATH": f"{SIDECAR.parent}:{os.environ['PATH']}"}
        subprocess.run(["sh", "-ec", commands], cwd=tmp_path, env=environment, check=True)
    rows = (tmp_path / "play.jsonl").read_text().splitlines()
    assert len(rows) == 100
    assert all(part in rows[-1].replace(" ", "") for part in ('"ball":[0.99', '"won":true', '"terminated"'))
