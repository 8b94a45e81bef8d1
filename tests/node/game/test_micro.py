"""MicroNode with its sidecar, in real processes."""

import asyncio
import math
import os
import signal
import subprocess
import sys
import textwrap

import numpy as np
import psutil
import pytest

from peerloom.netflow.home import Home
from peerloom.node import MicroNode, UsageError
from tests.node.rig import steps
from tests.support.live import Live
from tests.support.processes import cli_json, run_cli, started, wait_for

OPENING = """
import os, sys
from peerloom.node import MicroNode
node = MicroNode(*sys.argv[1:3], consent=True, seal_after_s=0.05)
"""


def game(code, live, home, *arguments, **options):
    command = [sys.executable, "-P", "-c", OPENING + textwrap.dedent(code), live.network_file, home, *arguments]
    return started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_large_and_small_episodes_arrive_exactly(live, tmp_path):
    serials, frame = live.serials(), np.random.default_rng(1).integers(0, 256, (2, 64, 64), np.uint8)
    with MicroNode(live.network_file, tmp_path, consent=True) as node:
        with node.episode("steps") as episode:
            episode.outcome(won=True)
        with node.episode("steps") as episode:
            steps(episode, serials[:100_000])
        node.episode("frames").record(frame=frame)
        assert asyncio.run(asyncio.to_thread(node.flush, 120))
        assert np.array_equal(live.episodes("frames")[-1].columns["frame"], [frame]), "flush covers open episodes"

        status = cli_json("status", "--home", tmp_path)
        assert (status["running"], status["capture"]["samples"], status["device"]["outbox_shards"]) == (
            True,
            100_001,
            0,
        )
    assert ended(status["pid"])
    assert live.stored(serials) == list(serials[:100_000])
    assert any(len(episode) == 0 and episode.outcome == {"won": True} for episode in live.episodes("steps"))
    with pytest.raises(UsageError, match="closed"):
        node.episode("steps")


def test_close_may_wait_without_a_limit(live, tmp_path):
    serials = live.serials()[:3]
    node = MicroNode(live.network_file, tmp_path, consent=True)
    with node.episode("steps") as episode:
        steps(episode, serials)
    node.close(timeout=math.inf)
    assert node.status()["sidecar"]["pid"] is None
    assert live.stored(serials) == list(serials)


def test_killing_the_game_loses_nothing_and_takes_the_sidecar_along(live, tmp_path):
    serials = live.serials()
    code = """
        if not os.fork():  # A child that keeps the sidecar's pipe open, and may not touch the spool.
            try:
                node.episode("steps")
            except Exception:
                sys.stdin.read()
            os._exit(0)
        episode = node.episode("steps")
        for serial in range(int(sys.argv[3]), int(sys.argv[3]) + 10**6):
            episode.record(serial=serial, pair=[0, 0])
            os.write(1, b"%d\\n" % serial)
    """
    with game(code, live, tmp_path, serials[0]) as process:
        home, printed = Home(tmp_path), []

        def sending():
            printed.append(os.read(process.stdout.fileno(), 4096).decode())
            return home.read_status().get("counters", {}).get("shards_acknowledged")

        wait_for(sending)
        sidecar = home.read_status()["pid"]
        process.kill()
        wait_for(lambda: ended(sidecar))
        with MicroNode(live.network_file, tmp_path, consent=True) as node:
            assert node.flush(120)
        last = int(("".join(printed) + process.communicate()[0]).split()[-1])
    stored = live.stored(serials)
    assert stored in ([*range(serials[0], last + 1)], [*range(serials[0], last + 2)])
    assert [e.end for e in live.episodes("steps") if len(e) and e.columns["serial"][0] == serials[0]] == ["abandoned"]


def test_killing_the_sidecar_loses_and_doubles_nothing(live, tmp_path):
    serials, recorded = live.serials(), 0
    with MicroNode(live.network_file, tmp_path, consent=True, seal_after_s=0.05) as node:
        episode = node.episode("steps")

        def play_until_it_sends():
            nonlocal recorded
            recorded += len(steps(episode, serials[recorded : recorded + 200]))
            status = node.status()
            return status.get("pid") == status["sidecar"]["pid"] and status.get("counters", {}).get("samples_sealed")

        for restarts in (1, 2):
            wait_for(play_until_it_sends)
            node.flush(0)
            os.kill(node.status()["sidecar"]["pid"], signal.SIGKILL)
            wait_for(lambda: node.status()["sidecar"]["restarts"] == restarts)  # noqa: B023
        assert node.flush(120)
    assert live.stored(serials) == list(serials[:recorded])


def test_ctrl_c_reaches_the_game_alone_and_the_last_samples_go_out(live, tmp_path):
    serials = live.serials()
    code = """
        try:
            node.episode("steps").record(serial=int(sys.argv[3]), pair=[0, 0])
            node.flush(120)
            heavy = {"trio", "libp2p", "torch", "sqlite_utils", "pyarrow", "click"}
            print(sorted(heavy & set(sys.modules)), flush=True)
            sys.stdin.read()
        except KeyboardInterrupt:
            node.episode("steps").record(serial=int(sys.argv[3]) + 1, pair=[0, 0])
            node.close(timeout=120)
            print(node.status()["sidecar"]["restarts"])
    """
    interruptible = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with game(code, live, tmp_path, serials[0], **interruptible) as process:
        assert process.stdout.readline() == "[]\n"
        os.killpg(process.pid, signal.SIGINT)
        assert process.stdout.readline() == "0\n"
    assert live.stored(serials) == list(serials[:2])


def test_forget_erases_one_player_and_then_the_device(live, tmp_path, caplog):
    serials = live.serials()
    with MicroNode(live.network_file, tmp_path, consent=True) as node:
        for serial, player in zip(serials, ["ada", "bob", "cy", None], strict=False):
            steps(node.episode("steps", player), [serial])
        assert node.flush(120)
        node.consent = False
        with pytest.raises(UsageError, match="player='ada'"):
            node.forget("ada")
        assert node.forget(120, player="ada")
        assert not caplog.text
        assert not node.forget(120, player="Bob")
        assert "found no player of that name" in caplog.text
        assert node.erasure_code("bob") == node.erasure_code("bob") != node.erasure_code()
        assert cli_json("forget", "--home", tmp_path, "--player", "bob") == {
            "player": "bob", "found": True, "accepted": True,
        }  # fmt: skip
        assert "of 'Cy' was found" in run_cli("forget", "--home", tmp_path, "--player", "Cy", ok=False).stderr
        assert live.stored(serials) == list(serials[2:4])
    run_cli("forget", "--home", tmp_path)
    assert live.stored(serials) == []
    assert "--player" in run_cli("forget", "--home", live.edges[0].path, ok=False).stderr


def test_offline_play_and_an_offline_erasure_wait_for_the_network(tmp_path):
    with Live(tmp_path) as network:
        network.stop()
        with MicroNode(network.network_file, tmp_path / "game", consent=True) as node:
            for serial, player in enumerate(["ada", "bob"]):
                steps(node.episode("steps", player), [serial])
            wait_for(lambda: not node.flush(0.1) and node.status().get("device", {}).get("problem"))
            assert node.status()["device"]["outbox_shards"] == 0, "an old charter may name a revoked key"
            assert not node.forget(0.1, player="ada"), "a copy of this home may have sent more of hers"
        network.start(*network.edges)
        with MicroNode(network.network_file, tmp_path / "game") as node:
            assert not node.flush(None), "consent is off unless given"
            assert network.stored(range(9)) == []
            node.consent = True
            assert node.flush(120)
        assert network.stored(range(9)) == [1]


def test_a_damaged_copy_of_the_network_file_does_not_stop_the_game(live, tmp_path):
    (tmp_path / "network.json").write_bytes(bytes(100))
    with MicroNode(live.network_file, home=tmp_path):
        assert (tmp_path / "network.json").read_bytes().startswith(b"{")


def test_an_outbox_that_is_beyond_reading_stops_no_upload_and_forget_owns_up(live, tmp_path, caplog):
    serials = live.serials()
    (tmp_path / "spool").mkdir()
    (tmp_path / "spool" / "outbox.db").write_bytes(b"not a database" * 999)
    with MicroNode(live.network_file, tmp_path, consent=True) as node:
        steps(node.episode("steps"), serials[:1])
        assert node.flush(120)
        assert (live.stored(serials), node.status()["counters"]["outbox_rebuilt"]) == ([serials[0]], 1)
        assert not node.forget(120)
    assert "cannot be erased" in caplog.text
    assert live.stored(serials) == []


def test_a_home_of_another_kind_is_refused(live, tmp_path):
    with pytest.raises(UsageError, match="folder of its own"):
        MicroNode(live.network_file, live.studio.path)
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="as a home"):
        MicroNode(live.network_file, tmp_path / "file")
    with pytest.raises(UsageError, match="no sidecar at"):
        MicroNode(live.network_file, tmp_path, sidecar=tmp_path / "missing")


def test_a_model_arrives_without_consent_is_swapped_and_is_there_after_a_restart(live, tmp_path):
    serials = live.serials()
    with MicroNode(live.network_file, tmp_path, build="2.0") as node:
        echo = node.model("echo", fallback=lambda pair: {"scaled": pair})
        first = live.publish("echo", [2, 3])
        wait_for(lambda: echo.version == first)
        second = live.publish("echo", [4, 5])
        assert echo.wait(120, newer_than=first)
        assert node.flush(120), "nothing waits to be sent"
        node.consent = True
        steps(node.episode("steps", bot=True), serials[:1])
        node.close(timeout=120)
    [context] = [e.context for e in live.episodes("steps") if len(e) and e.columns["serial"][0] == serials[0]]
    assert (context.build, context.bot, context.versions) == ("2.0", True, {"echo": second})
    with MicroNode(live.network_file, tmp_path, sidecar=sys.executable) as node:  # This sidecar only ever fails.
        assert node.model("echo")(pair=[1, 1])["scaled"].tolist() == [4, 5]


def test_the_studio_forgets_an_imported_player(live, tmp_path):
    serials, file = live.serials(), tmp_path / "backlog.csv"
    file.write_text(f'game,player,serial,pair\n1,ada,{serials[0]},"[0,0]"\n2,bob,{serials[1]},"[0,0]"\n')
    run_cli("data", "import", file, "--stream", "steps", "--home", live.studio.path)
    run_cli("forget", "--home", live.studio.path, "--player", "ada")
    assert live.stored(serials) == [serials[1]]
