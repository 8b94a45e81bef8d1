"""Connections: addresses, sockets, who is let in, and who is connected now."""
