"""Calls and feeds over libp2p streams. docs/protocol.md specifies the bytes."""
