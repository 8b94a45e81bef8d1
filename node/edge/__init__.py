"""What runs in an edge's daemon, besides its vault: the role itself, and the relay of releases."""
