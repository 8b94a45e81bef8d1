"""The trainer's dashboard with 3 edges, streams, models and versions, and with ten times each.

The trainer is a real process. The edges are real too, but share one thread of this process.
"""

import contextlib
import shutil
import statistics
import tempfile
import threading
import time
import urllib.request
from pathlib import Path

import trio

from benchmarks.support.growth import SCALE, growth, seconds
from peerloom.netflow.base.seams import Seams
from peerloom.node import MicroNode
from peerloom.node.edge.role import Edge
from peerloom.trainer.candidate import Candidate
from peerloom.trainer.export import from_onnx
from peerloom.trainer.publishing import with_registry
from peerloom.trainer.registry import Terms
from tests.support.browser import browser_page
from tests.support.live import Live
from tests.support.processes import wait_for
from tests.support.releasing import linear_onnx, weight

USUAL = 3
POLL_S = 2.0  # The overview asks the edges again only after a pause, and otherwise answers from memory.
SHARDS_PER_STREAM = 8


class Crowded(Live):
    def start(self, *homes):
        async def host():
            async with trio.open_nursery() as nursery:
                for home in self.edges:
                    await nursery.start(stack.enter_context(contextlib.closing(Edge(home.path, Seams()))).run)
                listening.set()
                await trio.to_thread.run_sync(self._leave.wait)
                nursery.cancel_scope.cancel()

        self._stack = stack = contextlib.ExitStack()
        self._leave, listening = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=trio.run, args=[host], daemon=True)
        self._thread.start()
        assert listening.wait(120)
        super().start(self.studio)

    def stop(self, *homes):
        super().stop()
        self._leave.set()
        self._thread.join()
        self._stack.close()


@contextlib.contextmanager
def crowded(count):
    tables = '[streams.s{0}.fields]\nx = "float32"\n[models.m{0}]\nstream = "s{0}"\n'
    project = 'name = "crowded"\n' + "".join(map(tables.format, range(count)))
    with tempfile.TemporaryDirectory() as name, Crowded(Path(name), project, count, trainer=True) as network:

        async def publish(studio, peer, registry):
            for number in range(count):
                network.model_file.write_bytes(linear_onnx(weight(number)).SerializeToString())
                candidate = Candidate(from_onnx(network.model_file), None, {}, {}, "")
                await registry.submit(peer, f"m{number % USUAL}", candidate, None, Terms(everyone=True))

        with_registry(network.studio.path, publish)
        with MicroNode(network.network_file, Path(name) / "game", consent=True) as node:
            for number in range(count * SHARDS_PER_STREAM):
                node.episode(f"s{number % count}", f"player {number}").record_batch(x=range(number, number + 100))
            assert node.flush(120)
        wait_for(lambda: network.studio.read_status()["datasets"].get("samples") == count * SHARDS_PER_STREAM * 100)
        yield network


def measure(count):
    with crowded(count) as network:
        url, token = network.dashboard_link.split("#token=")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.addheaders = [("Authorization", f"Bearer {token}")]
        figures = {}
        if shutil.which("chromium"):
            with browser_page() as page:
                page.goto(f"{url}healthz")
                link, last = network.dashboard_link, page.get_by_role("link", name=f"m{count - 1}")
                figures["first drawn in Chromium"] = seconds(lambda: (page.goto(link), last.wait_for()))
        for path in ("api/overview", "api/models", "metrics"):
            times = [seconds(lambda: opener.open(url + path).read()) for _ in range(20)]  # noqa: B023
            figures[f"/{path}"] = statistics.median(times)
        surveys = []
        for _ in range(5):
            time.sleep(POLL_S)
            surveys.append(seconds(lambda: opener.open(f"{url}api/overview").read()))
        figures["/api/overview, asking every edge"] = statistics.median(surveys)
        return figures


def rows():
    usual, large = measure(USUAL), measure(SCALE * USUAL)
    return [growth(f"dashboard, {name}, {USUAL} edges and streams", usual[name], large[name]) for name in usual]
