"""A generator from its examples to a game, the command and the HTTP API, on a real network."""

import base64
import json
import shutil
import subprocess
import sys
import urllib.error
import urllib.request

import pytest
from PIL import Image

from peerloom.netflow.base.errors import UsageError
from peerloom.node import MicroNode
from peerloom.node.daemon.roles import API_FILE
from peerloom.node.models import NoModelError
from peerloom.node.studio.local_network import LocalNetwork
from peerloom.simnet.heroes.judge import judge
from peerloom.simnet.levels import PROJECT_FILE
from tests.support.processes import cli_json, run_cli, wait_for

TORCHLESS_GAME = """
import sys
from peerloom.node import MicroNode
with MicroNode(sys.argv[1], sys.argv[2]) as node:
    node.generator("levels").wait(200)
    print(node.generator("levels").generate("many enemies", seed=7))
assert not {"torch", "onnx", "trio", "click", "PIL"} & set(sys.modules)
"""


def post(home, path, body):
    access = json.loads((home.path / API_FILE).read_text())
    headers = {"Authorization": f"Bearer {access['token']}", "Content-Type": "application/json"}
    try:
        with urllib.request.urlopen(
            urllib.request.Request(access["url"] + path, json.dumps(body).encode(), headers)
        ) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        return json.load(error)


def test_levels_reach_every_interface_and_ratings_reach_the_trainer(tmp_path):
    table = "[models.levels.generator]\n"
    (tmp_path / "peerloom.toml").write_text(PROJECT_FILE.read_text().replace(table, f"{table}width = 8\nsteps = 40\n"))
    shutil.copy(PROJECT_FILE.with_name("judge.py"), tmp_path)
    examples = subprocess.check_output([sys.executable, "-m", "peerloom.simnet.levels", "200"])
    (tmp_path / "examples.jsonl").write_bytes(examples)
    with (
        LocalNetwork(tmp_path / "peerloom.toml", tmp_path / "dev", 1) as network,
        MicroNode(network.network_file, tmp_path / "game", consent=True) as node,
    ):
        generator = node.generator("levels")
        with pytest.raises(NoModelError, match="no version has arrived"):
            generator.generate()
        run_cli("data", "import", tmp_path / "examples.jsonl", "--stream", "levels", "--home", network.studio.path)
        assert generator.wait(200), network.log_file(network.studio).read_text()

        level = generator.generate("lots of monsters, and lava", seed=7)
        assert (level.understood, level.unknown_words) == (("many enemies",), ("lava",))
        assert str(level) != str(generator.generate("many enemies", seed=8))
        with pytest.raises(UsageError, match="seed"):
            generator.generate(seed=-1)
        game = [sys.executable, "-c", TORCHLESS_GAME, network.network_file, tmp_path / "other"]
        assert subprocess.check_output(game, text=True) == f"{level}\n"

        done = run_cli("generate", "many enemies, lava", "--seed", 7, "--home", tmp_path / "dev")
        assert (done.stdout, "Not understood: lava" in done.stderr) == (f"{level}\n", True)
        keep = [*level.rows[:8], "?" * 9]
        (tmp_path / "keep.txt").write_text("\r\n".join(keep), "utf-8-sig")
        edited = cli_json("generate", "--keep", tmp_path / "keep.txt", "--png", tmp_path / "a.png", "--home", node.home)
        assert (edited["rows"][:8], Image.open(tmp_path / "a.png").size) == (keep[:8], (288, 288))

        path, edge = "/v1/models/levels/generate", network.edges[0]
        wait_for(lambda: post(edge, path, {"keep": keep, "seed": edited["seed"]}) == edited)
        assert "'skill'" in post(edge, path, {"inputs": {"skil": 1}})["message"]

        with node.episode("levels") as episode:
            episode.record(grid=level.grid, prompt=level.prompt)
            episode.outcome(finished=True, time_s=9.0, rating=2)
        assert node.flush(120)
        wait_for(lambda: network.studio.read_status()["training"]["levels"]["played"] == 1)


@pytest.mark.slow
def test_characters_reach_every_interface_with_their_sprites(tmp_path):
    folder, prompt = tmp_path / "heroes", "an elf in a red robe, with a staff"
    subprocess.check_call([sys.executable, "-m", "peerloom.simnet.heroes", folder, "1000"])
    with (folder / "peerloom.toml").open("a") as project:
        project.write("steps = 100\n")
    with (
        LocalNetwork(folder / "peerloom.toml", tmp_path / "dev", 1) as network,
        MicroNode(network.network_file, tmp_path / "game", consent=True) as node,
    ):
        run_cli("data", "import", folder / "examples.jsonl", "--stream", "heroes", "--home", network.studio.path)
        assert node.generator("heroes").wait(200), network.log_file(network.studio).read_text()
        elf = node.generator("heroes").generate(prompt, seed=7)
        assert (elf["armour"], elf["weapon"], elf.sprite.shape) == ("robe_red", "staff", (32, 32, 4))
        assert judge(node.generator("heroes").generate("a dwarf", check=judge))[0]

        (tmp_path / "elf.json").write_text(run_cli("generate", prompt, "--seed", 7, "--home", node.home).stdout)
        assert json.loads((tmp_path / "elf.json").read_text()) == elf.record
        options = "--keep", tmp_path / "elf.json", "--png", tmp_path / "elf.png", "--home", node.home
        archer = cli_json("generate", "give her a bow and a jetpack", *options)
        assert (archer["record"]["weapon"], archer["record"]["body"]) == ("bow", elf["body"])
        assert 'This game cannot express "a jetpack".' in archer["problems"]
        assert base64.b64decode(archer["sprite"]) == (tmp_path / "elf.png").read_bytes()

        request = {"prompt": archer["prompt"], "keep": elf.record, "seed": archer["seed"]}
        wait_for(lambda: post(network.edges[0], "/v1/models/heroes/generate", request) == archer)

        with node.episode("heroes") as episode:
            episode.record(**elf, prompt=elf.prompt)
            episode.outcome(rating=5)
        assert node.flush(120)
        wait_for(lambda: network.studio.read_status()["training"]["heroes"]["played"] == 1)
