"""Byte streams to an address: TCP, and TLS, WebSockets and proxy tunnels on top of it. Failures are OSError."""
