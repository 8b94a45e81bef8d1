"""The one path by which samples become shards, on a device and in an import.

The game's process imports `players` and `repeats`, so this file imports nothing.
"""
