"""Blobs, the vault's wire messages and signed statements, and the checks on those that come from a peer."""
