"""The Unity package, as far as Mono can show. The conformance suite covers what it records."""

import json
import os
import re
import subprocess

from peerloom.node.studio.local_network import LocalNetwork
from tests.clients.lines import SIDECAR
from tests.clients.mono_build import IN_UNITY, UNITY, compile_csharp, suite_program
from tests.clients.test_c_builds import AWKWARD_PROJECT


def test_frames_allocate_nothing_and_a_domain_reload_frees_the_home(network, tmp_path):
    command = [*suite_program("Lifetime"), network.network_file, tmp_path / "home", "lifetime", SIDECAR]
    printed = dict(map(str.split, subprocess.check_output(command, text=True, timeout=200).splitlines()))
    assert printed == {"allocated": "0", "samples": "1010", "refusals": "3", "flush": "0", "flush_when_closed": "1"}
    [left_open] = [episode for episode in network.episodes("moves") if episode.context.build == "lifetime"]
    assert (left_open.columns["turn"].tolist(), left_open.end) == ([-1], "abandoned")


def test_the_sample_compiles_and_so_do_structs_whatever_the_names(tmp_path):
    sample = UNITY / "Samples~" / "Chase"
    project = (sample / "peerloom.toml").read_text() + AWKWARD_PROJECT.replace('name = "awkward"', "")
    compile_csharp(tmp_path, project, *IN_UNITY, sample / "Chase.cs")


def test_the_package_has_unitys_layout_and_nothing_that_il2cpp_lacks():
    manifest = json.loads((UNITY / "package.json").read_text())
    assert all((UNITY / sample["path"]).is_dir() for sample in manifest["samples"])
    imported = [path for path in UNITY.rglob("*") if "~" not in str(path.relative_to(UNITY))]
    metas = {path for path in imported if path.suffix == ".meta"}
    assert metas == {path.with_name(f"{path.name}.meta") for path in set(imported) - metas}
    assert len({re.search(r"guid: ([0-9a-f]{32})\n", meta.read_text())[1] for meta in metas}) == len(metas)
    for source in (UNITY / "Runtime").glob("*.cs"):
        lacking = r"Reflection|GetType\(|Activator|Diagnostics|\bdynamic\b|\bnew\s*\{|\bdelegate\b|Linq"
        assert not re.findall(lacking, source.read_text()), source


def test_the_quick_start_works(tmp_path):
    page = (UNITY.parents[1] / "docs" / "unity.md").read_text()
    project, script, *commands = re.findall(r"```\w+\n(.*?)```", page[: page.index("## Calls")], re.DOTALL)
    (tmp_path / "Assets").mkdir()
    (tmp_path / "peerloom.toml").write_text(project)
    (tmp_path / "Assets" / "Pong.cs").write_text(script)
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": f"{SIDECAR.parent}:{os.environ['PATH']}"}, "check": True}
    game = compile_csharp(tmp_path, project, *IN_UNITY, tmp_path / "Assets" / "Pong.cs")
    with LocalNetwork(tmp_path / "peerloom.toml", tmp_path / "dev", edges=1, trainer=False):
        subprocess.run(["sh", "-ec", commands[0]], **options)
        assert (tmp_path / "Assets" / "Streams.cs").read_text() == (tmp_path / "Streams.cs").read_text()
        for _ in range(5):  # Quitting waits three seconds. On a busy machine, a later run sends the rest.
            subprocess.run([*game, "Pong"], **options)
            subprocess.run(["sh", "-c", commands[1]], **options | {"check": False})
            if (export := tmp_path / "play.jsonl").exists() and export.stat().st_size:
                break
    rows = [json.loads(line) for line in export.read_text().splitlines()]
    assert [row["move"] for row in rows] == [frame % 3 for frame in range(100)] * max(len(rows) // 100, 1)
