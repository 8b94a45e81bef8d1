import re
import subprocess
import sys
from pathlib import Path

import pytest

from peerloom.node.studio.project import read_project
from tests.support.processes import up

FOLDER = Path(__file__).resolve().parents[3] / "examples" / "tasks"


def test_each_task_has_an_example():
    tasks = {spec.task for spec in read_project(FOLDER / "peerloom.toml").models.values()}
    assert tasks == {path.stem for path in FOLDER.glob("*.py")} - {"common", "features"}
    assert len(tasks) == 7


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("task", "is_good"),
    [
        ("imitation", lambda error, agreed: error < 0.05 and agreed > 95),
        ("prediction", lambda expert, beginner: expert > 0.8 > 0.2 > beginner),
        ("reward", lambda players, bot: bot > players + 10),
        ("anomaly", lambda person, *bots: person < 2 < 3 < min(bots)),
        ("recommendation", lambda fallback, model, puzzles: (fallback, model) == (4, 27) and puzzles >= 9),
        ("segments", lambda *ids: sorted(ids) == [0, 1, 2]),
        ("difficulty", lambda *shares: all(55 < share < 75 for share in shares)),
    ],
)
def test_an_example_shows_what_it_says(tmp_path, task, is_good):
    with up(FOLDER / "peerloom.toml", tmp_path, "--edges", "1"):
        output = subprocess.check_output([sys.executable, FOLDER / f"{task}.py", tmp_path / "network.json"], text=True)
    print(output)
    assert is_good(*map(float, re.findall(r"\d+\.?\d*", output))), output
