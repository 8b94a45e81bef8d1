"""Runs in the operator's commands and at a daemon's start: logging, `doctor` and the service unit."""
