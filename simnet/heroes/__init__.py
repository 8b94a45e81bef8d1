"""A game with generated characters: its project file, its judge, and parts and examples of its own making."""

from pathlib import Path

PROJECT_FILE = Path(__file__).with_name("peerloom.toml")
STREAM = MODEL = "heroes"
