"""Runs in a daemon: the local API for games in other engines, and the dashboard with metrics and health checks."""
