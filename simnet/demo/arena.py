"""The demo's `actors` function. The games call it too, so the ally learns from their play as well as the studio's."""

from typing import Any

from peerloom.simnet.demo.dungeon import STREAM, Dungeon

ALLY = "ally"


def practise(node: Any, seed: int) -> int:
    """Let the ally play one dungeon. Returns how many turns it took."""
    ally, game = node.model(ALLY), Dungeon(seed)
    with node.episode(STREAM, bot=True) as episode:
        while not game.over:
            observation = game.observe()
            move = ally.act(**observation)["move"]
            episode.record(**observation, move=move, reward=game.step(move))
        episode.outcome(won=game.won)
    return game.turns
