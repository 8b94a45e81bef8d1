"""NetFlow: identity, trust and the peer-to-peer transport. Importing this package loads nothing."""
