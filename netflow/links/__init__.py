"""Connections: dialling, accepting, limits on non-members, and peer scores."""
