"""The Python half of the C library: the sidecar that a native game starts, and the typed structs that it compiles."""
