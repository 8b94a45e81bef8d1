"""Releases: the signed format, an edge's board, and a device's follower. Importing this loads nothing."""
