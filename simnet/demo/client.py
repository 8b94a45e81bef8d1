"""One game of the demo. A scripted player plays first, and the ally once it has a version.

The first game also scores each version. It prints a report as a line of JSON a few times a second.
A line on its input ends the play, and the end of its input ends the process.
"""

import itertools
import json
import sys
import threading

from peerloom.node import MicroNode
from peerloom.simnet.demo.arena import ALLY, practise
from peerloom.simnet.demo.dungeon import MODEL, STREAM, Dungeon, Player, play, win_rate

GAMES_SCORED = 200
SKILL = 0.8  # The players overlook an enemy in one move of five.
_PLAYERS_SAMPLES = 10_000  # Then each player rests, so that the bot can finish training and the ally can start.
_MOVES_PER_S = 700
_REPORT_EVERY_S = 0.25


def _listen(enough: threading.Event, leave: threading.Event) -> None:
    sys.stdin.readline()
    enough.set()
    sys.stdin.read()
    leave.set()


def main(network_file: str, home: str, number: int) -> None:
    enough, leave = threading.Event(), threading.Event()
    threading.Thread(target=_listen, args=(enough, leave), daemon=True).start()
    player, seeds = Player(SKILL, number), itertools.count(number << 32)
    samples, games, wins, flushed = 0, 0, 0, False
    scores: dict[str, float] = {}
    with MicroNode(network_file, home=home, consent=True, build="demo", seal_after_s=1.0) as node:
        bot = node.model(MODEL)
        while not leave.wait(_REPORT_EVERY_S):
            if samples >= _PLAYERS_SAMPLES and node.model(ALLY).version:
                bot = node.model(ALLY)
            turn_ends = samples + _MOVES_PER_S * _REPORT_EVERY_S
            while samples < turn_ends and not enough.is_set():
                if bot.name == ALLY:
                    samples += practise(node, next(seeds))
                    continue
                if samples >= _PLAYERS_SAMPLES:
                    break
                game = Dungeon(next(seeds))
                with node.episode(STREAM) as episode:
                    for sample in play(game, player):
                        episode.record(**sample)
                        samples += 1
                    episode.outcome(won=game.won)
                games, wins = games + 1, wins + game.won
            if enough.is_set() and not flushed:
                flushed = node.flush(timeout=_REPORT_EVERY_S)
            with bot.hold():
                if number == 1 and bot.version and bot.version not in scores:
                    scores[bot.version] = win_rate(bot.act_batch, GAMES_SCORED, batched=True)
                report = {"samples": samples, "flushed": flushed, "version": bot.version, "scores": scores}
            print(json.dumps(report | {"games": games, "wins": wins}), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
