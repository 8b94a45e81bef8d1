"""The C library beyond the conformance suite: hostile games and machines, and models as files."""

import itertools
import json
import os
import random
import signal
import subprocess
from pathlib import Path

import numpy as np
import psutil
import pytest

from peerloom.netflow.home import Home
from peerloom.node import MicroNode
from peerloom.node.models.session import onnx_runtime
from tests.clients.c_build import ADDRESS, THREAD, C, compile_c, program
from tests.clients.drivers.c import Driver
from tests.clients.runner import CASES
from tests.support.mounts import with_mounts
from tests.support.processes import run_cli, wait_for

OPEN, FLUSH, CLOSE = {"do": "open", "consent": True}, {"do": "flush"}, {"do": "close"}
BEGIN = {"do": "begin", "episode": "a", "stream": "moves"}


def record(turn, expect="ok"):
    return {"do": "record", "episode": "a", "values": {"turn": turn, "action": 0}, "expect": expect}


def turns(runner):
    return sorted([row["turn"] for row in episode] for episode in runner.exported("moves"))


def dropped(runner):
    return {reason: count for reason, count in runner.status()["dropped"].items() if count}


def mounted(mounts):
    return type("Mounted", (Driver,), {"command": lambda self: with_mounts(mounts, *Driver.command(self))})


@pytest.mark.parametrize("sanitizer", [ADDRESS, THREAD], ids=["address", "thread"])
def test_a_hostile_game_leaks_nothing_and_each_stored_sample_arrives_once(game, sanitizer):
    runner = game("c")
    command = [program(C / "test" / "stress.c", sanitizer), *runner.driver.arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    episodes = turns(runner)
    assert all(episode == list(range(episode[0], episode[-1] + 1)) for episode in episodes)
    assert sum(map(len, episodes)) == len({*itertools.chain(*episodes)}) == int(done.stdout) > 0


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("sanitizer", [ADDRESS, THREAD], ids=["address", "thread"])
def test_no_conformance_case_leaks_or_races(game, sanitizer, case):
    command = [program(C / "test" / "driver.c", sanitizer)]
    game(type("Sanitized", (Driver,), {"command": lambda _: command})).play(CASES[case]["steps"])


def test_open_names_what_is_wrong(game, network, tmp_path):
    (damaged := tmp_path / "network.json").write_text("{}")
    (broken := tmp_path / "broken").write_text("#!/bin/sh\necho no such module >&2")
    broken.chmod(0o755)
    for place, argument, cause in [
        (0, damaged, "not a valid network file"),
        (1, network.studio.path, "the home of a trainer"),
        (1, damaged / "home", "Not a directory"),
        (2, "x" * 129, "at most 128"),
        (3, tmp_path / "absent", "cannot start the sidecar"),
        (3, broken, "no such module"),
    ]:
        driver = game("c").driver
        driver.arguments[place] = argument
        result, text = driver.do(OPEN)
        assert result in ("refused", "failed")
        assert cause in text
    assert "spool_bytes must be" in game("c").driver.do(OPEN | {"spool_bytes": 5})[1]


def test_a_second_instance_gets_models_forgets_and_takes_the_home_over(game, network, tmp_path):
    second = game("c")
    with MicroNode(network.network_file, tmp_path / "home", consent=True, build=second.build) as first:
        first.episode("moves", "ada").record(turn=1, action=0)
        first.episode("moves", "bob").record(turn=2, action=0)
        assert first.flush(120)
        second.play([OPEN, BEGIN, record(3, "dropped"), FLUSH | {"expect": "withheld"}])
        second.play([{"do": "forget", "player": "ada"}, {"do": "forget", "player": "eve", "expect": "not_found"}])
        second.do_publish("bot", "one")
        second.do_model("bot", "one")
        assert dropped(second) == {"home_in_use": 1}
    wait_for(lambda: second.driver.do(record(4))[0] == "ok")
    second.play([FLUSH])
    assert turns(second) == [[2], [4]]
    with MicroNode(network.network_file, tmp_path / "home") as third:
        assert not third.flush(0)
        assert f"bot-{second.build}" in run_cli("status", "--home", third.home).stdout


def test_the_sidecar_keeps_none_of_the_games_files_and_leaves_when_it_is_killed(game, tmp_path):
    (save := tmp_path / "save").touch()
    holding = ["sh", "-c", f'exec "$@" 9<{save}', "sh"]
    runner = game(type("Holding", (Driver,), {"command": lambda self: [*holding, *Driver.command(self)]}))
    runner.play([OPEN, BEGIN, record(1)])
    sidecar = psutil.Process(runner.status()["sidecar_pid"])
    assert str(save) in {file.path for file in sidecar.parent().open_files()}
    assert str(save) not in {file.path for file in sidecar.open_files()}
    runner.do_kill()
    wait_for(lambda: not sidecar.is_running() or sidecar.status() == psutil.STATUS_ZOMBIE)


def test_a_model_is_a_plain_file_that_fits_the_build_and_outlasts_damage_offline(game):
    def scale(path):
        session = onnx_runtime().InferenceSession(Path(path).read_bytes())
        return session.run(["scaled"], {"pair": np.ones((1, 2), np.float32)})[0].tolist()

    runner = game("c")
    runner.play([OPEN])
    runner.versions["one"] = runner.network.publish(runner.model_name("bot"), [3, 4])
    path = runner.do_model("bot", "one")
    assert scale(path) == [[3, 4]]
    runner.do_publish("bot", "two", takes="other")
    wait_for(lambda: "it takes other:float32[2], which the game does not give" in runner.status()["problem"])
    runner.play([CLOSE, {"do": "offline"}])
    Path(path).write_bytes(Path(path).read_bytes()[:-4] + bytes(4))
    runner.play([OPEN])
    assert scale(runner.do_model("bot", "one")) == [[3, 4]]


def test_a_read_only_home_has_its_models_and_gets_new_ones(game, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    home, before = tmp_path / "home", game("c")
    before.do_publish("bot", "one")
    before.play([OPEN, {"do": "model", "name": "bot", "version": "one"}, CLOSE])
    runner = game(mounted(f"mount --bind -o ro {home} {home}"))
    runner.versions = before.versions
    runner.play([OPEN, BEGIN, record(1, "dropped"), FLUSH | {"expect": "withheld"}])
    runner.ask(do="forget", expect="failed", names="read-only")
    runner.do_model("bot", "one")
    runner.do_publish("bot", "two")
    assert Path(runner.do_model("bot", "two")).is_relative_to(tmp_path / "cache")
    assert dropped(runner) == {"read_only": 1}


def test_a_game_starts_on_a_full_disk_and_records_once_there_is_room(game, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    runner = game(
        mounted(f"mount -t tmpfs -o size=16m none {disk} && (cat /dev/zero >{disk}/filler; true)"), disk / "a"
    )
    runner.play([OPEN, BEGIN, record(1, "dropped")])
    runner.ask(do="forget", expect="failed", names="must be made again")
    assert dropped(runner) == {"disk_full": 1}
    Path(f"/proc/{runner.driver.process.pid}/root{disk}/filler").unlink()
    wait_for(lambda: runner.driver.do(record(2))[0] == "ok")
    runner.play([record(3), FLUSH])
    assert turns(runner) == [[2, 3]]


def test_a_full_spool_cuts_the_episode_and_keeps_to_its_size(game, tmp_path):
    runner, batch = game("c"), {"do": "batch", "episode": "a", "values": {"turn": [1] * 1000, "action": [0] * 1000}}
    runner.play([{"do": "offline"}, OPEN | {"spool_bytes": 2**18}, BEGIN])
    stored = 1000 * [runner.driver.do(batch)[0] for _ in range(40)].count("ok")
    assert dropped(runner) == {"spool_full": 40_000 - stored}
    assert 0 < sum(map(os.path.getsize, tmp_path.glob("home/spool/*.spool"))) <= 2**18
    runner.play([{"do": "online"}, FLUSH, record(2), {"do": "end", "episode": "a"}, FLUSH])
    episodes = runner.exported("moves")
    assert {episode[-1]["turn"]: episode[-1]["_end"] for episode in episodes} == {1: "truncated", 2: "terminated"}
    assert sum(map(len, episodes)) == stored + 1


def test_a_write_that_fails_costs_samples_and_damages_nothing(game, tmp_path):
    """As on a file system that copies on write, where the zeros that a segment starts as claim no space."""
    (disk := tmp_path / "disk").mkdir()
    runner = game(mounted(f"mount -t tmpfs -o size=16m none {disk}"), disk / "a")
    runner.play([OPEN, BEGIN, record(1), FLUSH])
    inside = Path(f"/proc/{runner.driver.process.pid}/root{disk}")
    [segment] = inside.glob("a/spool/*.spool")
    subprocess.run(["fallocate", "--punch-hole", "--offset=4096", "--length=1MiB", segment], check=True)
    subprocess.run(f"cat /dev/zero >{inside}/filler", shell=True, capture_output=True)
    runner.ask(do="batch", episode="a", values={"turn": [2] * 1000, "action": [0] * 1000}, expect="dropped")
    assert dropped(runner) == {"disk_full": 1000}
    (inside / "filler").unlink()
    wait_for(lambda: runner.driver.do(record(3))[0] == "ok")
    runner.play([FLUSH])
    assert turns(runner) == [[1], [3]]
    assert "spool_damaged" not in Home(inside / "a").read_status()["counters"]


@pytest.mark.slow
def test_killing_game_and_sidecar_together_at_any_moment_loses_and_repeats_nothing(game, tmp_path):
    runner, rng, returned = game("c"), random.Random(0), []
    for first in range(0, 800_000, 100_000):
        steps = [OPEN, {"do": "status"}, BEGIN]
        for turn in range(first, first + 20_000):
            steps += [record(turn), *[FLUSH] * (turn % 5000 == 2000)]
        (script := tmp_path / "steps").write_text("".join(runner.driver.encode(step) + "\n" for step in steps))
        command = [*runner.driver.command(), *runner.driver.arguments]
        with (
            script.open() as lines,
            subprocess.Popen(command, stdin=lines, stdout=subprocess.PIPE, text=True) as process,
        ):
            answers = [process.stdout.readline() for _ in range(rng.randrange(10, 8000))]
            process.kill()
            os.kill(json.loads(answers[1].split("\t")[1])["sidecar_pid"], signal.SIGKILL)
            answers += process.stdout
        assert all(answer.startswith("ok") for answer in answers)
        returned.append([step["values"]["turn"] for step in steps[: len(answers)] if step["do"] == "record"])
    runner.play([OPEN, FLUSH])
    for known, stored in zip(returned, turns(runner), strict=True):
        assert stored in (known, [*known, known[-1] + 1])  # The last call may have been stored, and not have returned.


@pytest.mark.slow
def test_any_allocation_may_fail(game, tmp_path):
    driver = game("c").driver
    outcome, model = {"do": "outcome", "episode": "a", "values": {"won": True}}, {"do": "model", "name": "bot"}
    steps = [OPEN, model | {"version": None}, BEGIN | {"player": "ada"}, record(1), outcome, {"do": "status"}]
    steps += [{"do": "forget", "timeout_s": 0}, {"do": "end", "episode": "a"}, BEGIN | {"stream": "idle"}]
    script = "".join(driver.encode(step) + "\n" for step in steps)
    command = [compile_c("no_memory", [C / "test" / "no_memory.c"], (*ADDRESS, "-pthread", "-w")), *driver.arguments]
    for number in itertools.count(1):
        environment = os.environ | {"FAIL_AT": str(number), "ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run(command, input=script, capture_output=True, text=True, env=environment)
        assert (done.returncode, len(done.stdout.splitlines())) == (0, len(steps)), done.stderr
        if "an allocation has failed" not in done.stderr:
            break
    assert number > 20
