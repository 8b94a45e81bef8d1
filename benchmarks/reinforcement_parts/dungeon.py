"""The dungeon's bot learns from nothing in simnet, with twenty devices as its only actors.

Seven of them hold each version until eight newer ones are out. One lies: in odd minutes it claims a million for each
turn of waiting, and in even minutes it swaps wins for losses. The score is that of the released version, on new maps.
"""

import contextlib
import itertools
import tempfile
import time
from pathlib import Path
from statistics import median

import trio

from benchmarks.harness import Row
from benchmarks.support.practice import SEEDS, model_of
from peerloom.simnet import simulate
from peerloom.simnet.demo.dungeon import PROJECT_FILE, Dungeon, Move, win_rate

DEVICES, STALE, RELEASES_HELD = 20, 7, 8
STEPS_PER_S = 10
GOAL, STEPS_MAX = 0.9, 3_000_000
MODEL = """
[models.bot]
task = "reinforcement"
stream = "play"
inputs = ["view", "key", "door", "has_key", "last_move"]
target = "move"
reward = "reward"
"""


async def _play(net, number: int, seed: int, counts: dict) -> None:
    device, maps = net.games[number], itertools.count(seed << 48 | number << 32)
    bot = device.model("bot")
    bot.seed(seed << 8 | number)
    await net.until(lambda: bot.version)
    for turn in itertools.count():
        is_stale, until = number < STALE, _release(device) + (RELEASES_HELD if turn else 1 + number)
        with bot.hold() if is_stale else contextlib.nullcontext():
            while _release(device) < until:
                game = Dungeon(next(maps))
                with device.capture.episode("play") as episode:
                    while not game.over:
                        seen = game.observe()
                        reward = game.step(move := bot.act(**seen)["move"])
                        if number == DEVICES - 1:
                            reward = 1e6 * (move == Move.WAIT) if trio.current_time() // 60 % 2 else -reward
                        episode.record(**seen, move=move, reward=reward)
                counts["steps"] += game.turns
                await net.sleep(game.turns / STEPS_PER_S)


def _release(device) -> int:
    return device.assignments["bot"].release


def learn(seed: int) -> float:
    counts = {"steps": 0, "wins": 0.0}

    async def story(net) -> None:
        async with trio.open_nursery() as nursery:
            for number in range(DEVICES):
                nursery.start_soon(_play, net, number, seed, counts)
            while counts["wins"] <= GOAL and counts["steps"] < STEPS_MAX:
                await net.sleep(300)
                bot = model_of(net.studio.registry.version("bot"))
                counts["wins"] = win_rate(bot.act_batch, 100, batched=True)
                if counts["wins"] > GOAL - 0.05:
                    counts["wins"] = win_rate(bot.act_batch, 2000, batched=True)
                report = net.studio.training["bot"].get("reinforcement")
                print("dungeon", seed, counts, f"{time.process_time():.0f} CPU s", report)
            nursery.cancel_scope.cancel()

    with tempfile.TemporaryDirectory() as folder:
        project = Path(folder) / "peerloom.toml"
        project.write_text(f"{PROJECT_FILE.read_text().partition('[models.')[0]}{MODEL}training.seed = {seed}")
        simulate(story=story, seed=seed, invariants=(), project=project, games=DEVICES, train=True)
    return counts["wins"]


def run(seeds=SEEDS) -> list[Row]:
    wins = 100 * median(map(learn, seeds))
    return [Row("dungeon in simnet, from nothing", "% won", wins, "the target", 100 * GOAL, 1, higher_is_better=True)]
