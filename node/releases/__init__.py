"""Formats and checks of releases. They run in edges, in sidecars and at the studio. A game reads only `model_spec`."""
