"""The local HTTP API, through which a game in any engine does what `MicroNode` does for a game in Python."""
