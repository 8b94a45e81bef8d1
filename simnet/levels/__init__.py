"""The dungeon as a game with generated levels: its judge, example levels and simulated players."""

from pathlib import Path

PROJECT_FILE = Path(__file__).with_name("peerloom.toml")
STREAM = MODEL = "levels"
