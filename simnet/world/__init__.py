"""A simulated network: the production nodes, each on a machine with its own clock and disk."""
