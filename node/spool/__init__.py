"""The files and messages that a game and its sidecar share. It runs in both processes, and imports neither's code."""
