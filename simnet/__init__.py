"""Simulated networks, the built-in game and the demo."""
