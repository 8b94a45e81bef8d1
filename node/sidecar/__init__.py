"""Runs in the sidecar process beside a game, or inside a daemon that serves games over HTTP.

It seals what the game spooled, uploads it, carries out erasures and follows releases. Start at `device.py`.
"""
