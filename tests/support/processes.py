"""Helpers for tests that use Peerloom as its users do: through its command, in real processes."""

import contextlib
import json
import subprocess
import sys
import time

PEERLOOM = [sys.executable, "-P", "-m", "peerloom.node.cli"]


def wait_for(condition, timeout=120, what=None):
    """Return the first true value of `condition()`. The timeout only ends a test that has already failed."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what or condition}"
        time.sleep(0.05)
    return value


def run_cli(*arguments, ok=True, **options):
    """Run `peerloom`. With `ok=False` it must fail, with a message and no traceback."""
    done = subprocess.run([*PEERLOOM, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli_json(*arguments):
    return json.loads(run_cli(*arguments, "--json").stdout)


def export(studio_home, stream):
    """All that the network has acknowledged of a stream, as dicts."""
    output = studio_home.parent / "export.jsonl"
    output.unlink(missing_ok=True)
    run_cli("data", "export", stream, "--output", output, "--home", studio_home)
    return [json.loads(line) for line in output.read_text().splitlines()]


@contextlib.contextmanager
def started(command, **options):
    """A process that is ended when the block is left."""
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            try:
                process.wait(40)
            except subprocess.TimeoutExpired:
                process.kill()


@contextlib.contextmanager
def up(project, folder, *options):
    """`peerloom up`, once it is ready. To kill and restart single daemons, use LocalNetwork instead."""
    with started([*PEERLOOM, "up", project, "--home", folder, *options], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith("ready")
        yield process
