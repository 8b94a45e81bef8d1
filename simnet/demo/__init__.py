"""The demo: the whole loop on one machine, as real processes, with the built-in dungeon as the game."""
