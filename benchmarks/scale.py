"""`peerloom sim run scale`: 30 edges and 1,000 games in one process, with every invariant checked.

Round trips take 50 ms. Edges and the trainer have 100 Mbit, and games 20. The diff's clock starts when the registry is
handed the version, and is virtual: computing takes no time on it. The trainer's copies are all that it sent in the
next 1.5 s, over the size of the diff. Its backup of the model's history may leave later, and is then not counted.
"""

import json
import os
import subprocess
import time

from benchmarks.harness import Row
from tests.support.processes import PEERLOOM


def run() -> list[Row]:
    started = time.monotonic()
    process = subprocess.Popen([*PEERLOOM, "sim", "run", "scale", "--json"], stdout=subprocess.PIPE)
    result = json.load(process.stdout)
    peak_kib = os.wait4(process.pid, 0)[2].ru_maxrss
    seconds, diff = time.monotonic() - started, result["releases"][-1]
    copies = diff["studio_sent_bytes"] / diff["payload_bytes"]
    assert result["ok"], result["violations"]
    assert diff["payload_bytes"] >= 50_000
    return [
        Row("scale: the whole run", "s", seconds, "limit", 300, 1),
        Row("scale: peak memory", "MB", peak_kib * 1024 / 1e6, "limit", 4000, 1),
        Row("scale: a 50 kB diff on 99% of games", "virtual s", diff["on_99_percent_s"], "limit", 1.2, 1),
        Row("scale: copies that the trainer sent", "copies", copies, "limit", 10, 1),
    ]
