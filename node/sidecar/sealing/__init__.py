"""The one path by which samples become shards, on a device and in an import.

The game's process imports `players`, `repeats` and `erasure_key`, so this file imports nothing.
"""
