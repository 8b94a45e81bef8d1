"""What a daemon serves over HTTP: the local API for games, and the dashboard."""
