import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from peerloom.netflow.base.errors import UsageError
from peerloom.simnet import simulate
from tests.support.browser import browser_page
from tests.support.processes import run_cli
from tests.support.projects import WITH_MODEL, write_project

GUIDE = Path(__file__).resolve().parents[2] / "docs" / "simnet.md"
EVERY_TYPE = """
name = "types"
[streams.all.fields]
flag = { dtype = "bool", shape = [2] }
wide = { dtype = "uint64" }
bounded = { dtype = "int8", min = -3, max = 3 }
half = { dtype = "float16", shape = [2, 2], max = -5 }
note = { dtype = "text", max_bytes = 5 }
who = { dtype = "identifier" }
when = { dtype = "timestamp" }
"""


def test_one_seed_gives_one_trace_in_any_process(tmp_path):
    traces = []
    for hash_seed in ("1", "2"):
        trace = tmp_path / f"{hash_seed}.jsonl"
        run_cli("sim", "run", "chaos", "--seed", 3, "--trace", trace, env=os.environ | {"PYTHONHASHSEED": hash_seed})
        traces.append(trace.read_bytes())
    assert traces[0] == traces[1]
    assert traces[0].count(b'"fault"') > 20


def test_another_seed_gives_another_trace_and_any_schema_plays(tmp_path):
    project = write_project(tmp_path, EVERY_TYPE)
    one, other = (simulate(seed=seed, project=project, edges=1, games=2, seconds=20) for seed in (1, 2))
    assert one.ok
    assert one.samples > 0
    assert one.trace.text() != other.trace.text()


def test_a_failure_gives_its_command_its_trace_and_a_report(tmp_path):
    name = "<img src=x> doom"
    (tmp_path / f"{name}.toml").write_text(
        "seconds = 40\nsettle_s = 10\nfaults = ["
        '{ kind = "stop", on = "studio", at_s = 2, for_s = 40 }, { kind = "wipe", count = 3, at_s = 30, for_s = 1 }]'
    )
    done = run_cli("sim", "run", f"{name}.toml", "--seed", 5, "--json", "--report", "r.html", ok=False, cwd=tmp_path)
    result = json.loads(done.stdout)
    assert (result["ok"], result["seed"], result["nodes"]) == (False, 5, 8)
    assert "exactly_once" in {violation["invariant"] for violation in result["violations"]}
    assert f"peerloom sim run '{name}.toml' --seed 5" in done.stderr
    assert '"wiped"' in (tmp_path / f"{name}-5.trace.jsonl").read_text()
    with browser_page() as page:
        page.goto((tmp_path / "r.html").as_uri())
        assert page.locator("h1").inner_text() == f"{name}, seed 5: failed"
        assert page.locator("svg:has(polyline)").count() == 3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"egdes": 2}, "did you mean 'edges'"),
        ({"faults": [{"kind": "partiton"}]}, "did you mean 'partition'"),
        ({"faults": [{"kind": "kill", "on": "edge-9"}]}, "no node or group is named 'edge-9'"),
        ({"faults": [{"kind": "wipe", "on": "games"}]}, "this fault is for edges"),
        ({"scenario": "choas"}, "did you mean 'chaos'"),
    ],
)
def test_a_mistake_in_a_scenario_is_named(changes, cause):
    with pytest.raises(UsageError, match=cause):
        simulate(**{"games": 1} | changes)


def test_the_guide_runs_in_a_project_of_its_own(tmp_path):
    blocks = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    for name, text in blocks.items():
        (tmp_path / name).write_text(text)
    write_project(tmp_path, WITH_MODEL)
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True)
    assert "3 passed" in done.stdout, done.stdout
