"""The Python half of the C library: the sidecar that a native game starts."""
