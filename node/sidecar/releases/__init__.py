"""Runs in the sidecar: it picks this device's version of each model, downloads it, and rebuilds it."""
