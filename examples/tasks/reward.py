"""Learning from rewards: most players walk into enemies, and the bot ends up better than they are."""

from common import open_node, trained

from peerloom.simnet.demo.dungeon import Dungeon, Player, play, win_rate

GAMES = 4000

with open_node() as node:
    wins = 0
    for seed in range(GAMES):
        game = Dungeon(seed)
        with node.episode("dungeon") as episode:
            for sample in play(game, Player(skill=(0.0, 0.0, 0.3, 1.0)[seed % 4], seed=seed)):
                episode.record(**sample)
        wins += game.won

    hero = trained(node, "hero")
    print(f"The players win {wins / GAMES:.0%} of their games, and the bot wins {win_rate(hero.act):.0%}")
