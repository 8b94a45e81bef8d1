"""A game on a machine that is against it. Mounts are made in a namespace that ends with the test's process."""

import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

from peerloom.netflow.home import Home
from peerloom.node import MicroNode
from peerloom.node.game import micro_node as micro
from tests.node.rig import Rig, steps
from tests.support.mounts import with_mounts
from tests.support.processes import PEERLOOM, started, wait_for


def python(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *arguments]


def test_a_disk_that_does_not_honour_claimed_space_costs_samples_and_not_the_game(tmp_path):
    code = """
        import contextlib, pathlib, subprocess, sys
        from tests.node.rig import Rig, steps
        rig = Rig(home := pathlib.Path(sys.argv[1]))
        episode = (capture := rig.capture()).episode("steps")
        steps(episode, [0])
        [segment] = home.glob("spool/*.spool")
        # As on a copy-on-write file system, the segment's later pages now need new space, and there is none.
        subprocess.run(["fallocate", "--punch-hole", "--offset", "8192", "--length", "9M", segment], check=True)
        with contextlib.suppress(OSError):
            (home / "filler").write_bytes(bytes(2**24))
        kept = 1 + sum(steps(episode, range(1, 1000)))
        assert 1 < kept < 1000 and capture.status()["dropped"] == {"disk_full": 1000 - kept}
        (home / "filler").unlink()
        capture.maintain()
        steps(episode, [1000])
        assert rig.summary() == [(list(range(kept)), "truncated"), ([1000], None)]
        assert not rig.counts["spool_damaged"]
    """
    subprocess.run(with_mounts(f"mount -t tmpfs -o size=16m none {tmp_path}", *python(code, tmp_path)), check=True)


def test_recording_never_gives_the_interpreter_to_another_thread(tmp_path):
    """A busy thread that got it would keep it for 5 ms, for each sample."""
    code = """
        import pathlib, sys, threading
        from tests.node.rig import Rig, steps
        episode = Rig(pathlib.Path(sys.argv[1])).capture().episode("steps")
        steps(episode, [0])
        sys.setswitchinterval(100)
        go, ran = threading.Event(), []
        threading.Thread(target=lambda: ran.append(go.wait())).start()
        go.set()
        assert all(steps(episode, range(50_000))) and not ran
    """
    subprocess.run(python(code, tmp_path), check=True)


def test_a_read_only_home_has_its_models_gets_new_ones_and_counts_its_drops(live, tmp_path):
    home, first = tmp_path / "home", live.publish("echo", [6, 7])
    with MicroNode(live.network_file, home) as node:
        wait_for(lambda: node.model("echo").version == first)
    code = """
        import sys
        from peerloom.node import MicroNode
        with MicroNode(*sys.argv[1:], consent=True) as node:
            echo = node.model("echo")
            first = echo.version
            assert not node.episode("steps").record(serial=1, pair=[0, 0])
            assert node.status()["capture"]["dropped"] == {"read_only": 1}
            assert not node.flush() and not node.forget()
            node.consent = False
            print(first, flush=True)
            echo.wait(120, newer_than=first)
            print(echo.version)
    """
    command = with_mounts(f"mount --bind -o ro {home} {home}", *python(code, live.network_file, home))
    with started(command, stdout=subprocess.PIPE, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}) as game:
        assert game.stdout.readline().strip() == first
        second = live.publish("echo", [8, 9])
        assert game.stdout.readline().strip() == second
        assert game.wait(120) == 0


def test_a_second_instance_follows_the_models_of_the_first_and_then_takes_over(live, tmp_path):
    serials = live.serials()
    with (
        MicroNode(live.network_file, tmp_path, consent=True) as first,
        MicroNode(live.network_file, tmp_path) as second,
    ):
        assert (tmp_path / "spool" / "consent").exists(), "the first instance's consent is its own"
        second.consent = True
        echo, episode = second.model("echo"), second.episode("steps")
        assert steps(episode, serials[:2]) == [False, False]
        assert second.status()["capture"]["dropped"] == {"home_in_use": 2}
        version = live.publish("echo", [10, 11])
        wait_for(lambda: echo.version == version)
        steps(first.episode("steps", "ada"), serials[2:3])
        assert first.flush(120)
        assert second.forget(120, player="ada")
        steps(first.episode("steps"), serials[3:4])
        first.close(timeout=0)
        wait_for(lambda: second.status()["sidecar"]["pid"])
        assert steps(episode, serials[4:5]) == [True]
        assert second.flush(120)
    assert live.stored(serials) == list(serials[3:5])


def test_a_machine_with_no_name_server_runs_the_daemon_and_forgets(live, tmp_path):
    (empty := tmp_path / "resolv.conf").touch()
    mounts, home = f"mount --bind {empty} /etc/resolv.conf", tmp_path / "home"
    with started(with_mounts(mounts, *PEERLOOM, "run", "--network", live.network_file, "--home", home)) as daemon:
        wait_for(lambda: daemon.poll() is not None or Home(home).read_status())
        assert daemon.poll() is None
    code = """
        import sys
        from peerloom.node import MicroNode
        with MicroNode(*sys.argv[1:], consent=True) as node:
            node.episode("steps").record(serial=int.from_bytes(b"MARK", "little"), pair=[0, 0])
            assert node.forget(120)
    """
    subprocess.run(with_mounts(mounts, *python(code, live.network_file, home)), check=True)
    assert not any(b"MARK" in path.read_bytes() for path in home.glob("spool/*.spool"))


def test_the_second_round_of_a_flush_gets_only_the_time_that_is_left(live, tmp_path, monkeypatch):
    clock, waits = [0.0], []

    def slow_flush(timeout_s):
        waits.append(timeout_s)
        clock[0] += 8
        return True

    with MicroNode(live.network_file, tmp_path, sidecar=sys.executable) as node:
        monkeypatch.setattr(micro, "time", SimpleNamespace(monotonic=lambda: clock[0]))
        monkeypatch.setattr(node._supervisor, "flush", slow_flush)
        monkeypatch.setattr(node._capture, "catch_up", lambda: bool(waits))  # An ending had no room at first.
        assert node.flush(10)
    assert waits == [10, 2]


def test_the_daemon_takes_a_deleted_consent_file_as_a_refusal(tmp_path):
    rig = Rig(tmp_path)
    rig.capture(consent=True).close()
    capture = rig.capture(consent=None)
    assert steps(episode := capture.episode("steps"), [0]) == [True]
    (tmp_path / "spool" / "consent").unlink()
    capture.maintain()
    assert (steps(episode, [1]), (tmp_path / "spool" / "consent").exists()) == ([False], False)
