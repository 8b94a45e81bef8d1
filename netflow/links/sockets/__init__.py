"""Addresses, and byte streams to them: TCP, and TLS, WebSockets and proxy tunnels on top of it."""
