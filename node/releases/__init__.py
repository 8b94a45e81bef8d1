"""Releases: the signed format, the board that edges keep, and the follower on a device. Importing this loads nothing."""
