"""Whether anything fills up when a policy is released every two seconds, with the default limits.

A real registry, an edge and a device run on the in-memory internet. Each release changes one row of 64 x 64 weights,
and its diff is lossless. Each home's files are measured after 400 releases and after 800.
"""

import tempfile
from pathlib import Path

import trio
import trio.testing

from benchmarks.harness import Row
from tests.support.releasing import linear, open_world
from tests.support.toy import playing_project

RELEASES = 400
GROWTH_MAX = 1.25  # A store compacts a pack when a quarter of it is waste.


def megabytes(home: Path) -> float:
    return sum(path.stat().st_size for path in home.rglob("*") if path.is_file()) / 1e6


async def sizes(folder: Path) -> list[dict[str, float]]:
    found = []
    async with open_world(folder, 1, project=playing_project()) as world:
        device = await world.device()
        homes = {"the studio": world.studio.home, "an edge": world.edges[0].home, "a device": device.home}
        for number in range(2 * RELEASES):
            version = linear(number, size=64)
            assert (await world.submit(version)).released
            await trio.sleep(2)
            if (number + 1) % RELEASES == 0:
                await device.comes_to_run(version.hash)
                found.append({name: megabytes(home) for name, home in homes.items()})
    return found


def run() -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        half, whole = trio.run(sizes, Path(folder), clock=trio.testing.MockClock(autojump_threshold=0))
    name, before = f"releases: files of {{}} after {2 * RELEASES} releases", f"itself after {RELEASES}"
    return [Row(name.format(home), "MB", whole[home], before, half[home], 1 / GROWTH_MAX) for home in whole]
