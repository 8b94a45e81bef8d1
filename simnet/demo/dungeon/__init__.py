"""The built-in game: fetch the key and reach the door of a random dungeon, without meeting an enemy."""

from pathlib import Path

from peerloom.simnet.demo.dungeon.game import Dungeon, Move, Observation, Tile
from peerloom.simnet.demo.dungeon.players import Player, play, random_policy, scripted_policy
from peerloom.simnet.demo.dungeon.scoring import win_rate

PROJECT_FILE = Path(__file__).with_name("peerloom.toml")
STREAM = "play"
MODEL = "bot"

__all__ = [
    "MODEL",
    "PROJECT_FILE",
    "STREAM",
    "Dungeon",
    "Move",
    "Observation",
    "Player",
    "Tile",
    "play",
    "random_policy",
    "scripted_policy",
    "win_rate",
]
