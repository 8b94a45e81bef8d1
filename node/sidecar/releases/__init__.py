"""How a device follows releases: it picks its version, downloads it, and rebuilds it."""
