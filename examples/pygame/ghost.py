"""Play the dungeon while a ghost learns from you.

    peerloom up simnet/demo/dungeon/peerloom.toml --home dev
    python examples/pygame/ghost.py dev/network.json

Fetch the key, then reach the door. The ghost plays the same map beside you, with the newest model.
Arrows move, space waits, C gives or withdraws consent, F erases all that you have shared.
"""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor

import pygame

from peerloom.node import MicroNode
from peerloom.simnet.demo.dungeon import MODEL, STREAM, Dungeon, Move, Tile, random_policy
from peerloom.simnet.demo.dungeon.game import SIGHT, STRIDE

CELL, MARGIN = 36, 20
BOARD = 11 * CELL
KEYS = {
    pygame.K_UP: Move.UP,
    pygame.K_DOWN: Move.DOWN,
    pygame.K_LEFT: Move.LEFT,
    pygame.K_RIGHT: Move.RIGHT,
    pygame.K_SPACE: Move.WAIT,
}
COLOURS = {Tile.WALL: "#454b63", Tile.KEY: "#f2c14e", Tile.DOOR: "#4fb286", Tile.ENEMY: "#e4572e"}


class Match:
    def __init__(self, node):
        self.node = node
        self.ghost = node.model(MODEL, fallback=random_policy)
        self.rounds = self.your_wins = self.ghost_wins = 0
        self.erasure = None
        self._errands = ThreadPoolExecutor(1)  # `forget` waits for the network, and a frame must not.
        self._deal()

    def _deal(self):
        seed = random.getrandbits(63)
        self.yours, self.theirs = Dungeon(seed), Dungeon(seed)
        self.episode = self.node.episode(STREAM)

    def press(self, key):
        if key == pygame.K_c:
            self.node.consent = not self.node.consent
        elif key == pygame.K_f:
            self.erasure = self._errands.submit(self.node.forget, timeout=10)
        elif key in KEYS:
            self._turn(int(KEYS[key]))

    def _turn(self, move):
        seen = self.yours.observe()
        self.episode.record(**seen, move=move, reward=self.yours.step(move))
        self._haunt()
        if self.yours.over:
            self.episode.outcome(won=self.yours.won)
            self.episode.end()
            while not self.theirs.over:
                self._haunt()
            self.rounds += 1
            self.your_wins += self.yours.won
            self.ghost_wins += self.theirs.won
            self._deal()

    def _haunt(self):
        if not self.theirs.over:
            self.theirs.step(self.ghost.act(**self.theirs.observe())["move"])


def draw_board(screen, game, left, hero_colour):
    pygame.draw.rect(screen, "#20232e", (left, 50, BOARD, BOARD))
    for row, tiles in enumerate(game.tiles()):
        for column, tile in enumerate(tiles):
            if tile != Tile.FLOOR:
                box = pygame.Rect(left + column * CELL, 50 + row * CELL, CELL, CELL)
                inset = {Tile.WALL: -2, Tile.KEY: -20}.get(tile, -8)
                pygame.draw.rect(screen, COLOURS[tile], box.inflate(inset, inset), border_radius=5)
    row, column = (place - SIGHT + 1.5 for place in divmod(game.hero, STRIDE))
    pygame.draw.circle(screen, hero_colour, (left + column * CELL, 50 + row * CELL), CELL * 0.38)
    if game.has_key:
        pygame.draw.circle(screen, COLOURS[Tile.KEY], (left + column * CELL, 50 + row * CELL), 5)


def draw(screen, font, match):
    screen.fill("#14161d")
    right, version = 2 * MARGIN + BOARD, match.ghost.version
    draw_board(screen, match.yours, MARGIN, "#5b9cff")
    draw_board(screen, match.theirs, right, "#d9dcef")
    sharing = (
        "You are sharing your moves. C stops." if match.node.consent else "Press C to let the ghost learn from you."
    )
    if match.erasure is None:
        erasing = "F erases all that you have shared."
    else:
        erasing = "Erased." if match.erasure.done() and match.erasure.result() else "Erasure asked for."
    lines = {
        (MARGIN, 18): f"You: {match.your_wins} of {match.rounds}",
        (right, 18): f"Ghost ({version[:8] if version else 'no model yet'}): {match.ghost_wins} of {match.rounds}",
        (MARGIN, BOARD + 62): sharing,
        (right, BOARD + 62): erasing,
    }
    for place, text in lines.items():
        screen.blit(font.render(text, True, "#e8eaf2"), place)
    pygame.display.flip()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("network", help="the network.json that `peerloom up` wrote")
    parser.add_argument("--home", help="where to keep the spool and the model")
    options = parser.parse_args(arguments)
    pygame.display.init()
    pygame.font.init()
    pygame.display.set_caption("Peerloom: the dungeon and its ghost")
    pygame.key.set_repeat(250, 120)
    screen = pygame.display.set_mode((2 * BOARD + 3 * MARGIN, BOARD + 96))
    font, clock = pygame.font.Font(None, 26), pygame.time.Clock()
    with MicroNode(options.network, options.home, build="ghost", seal_after_s=3) as node:
        match = Match(node)
        while True:
            for event in pygame.event.get():
                if event.type == pygame.QUIT:
                    return match
                if event.type == pygame.KEYDOWN:
                    match.press(event.key)
            draw(screen, font, match)
            clock.tick(60)


if __name__ == "__main__":
    main()
