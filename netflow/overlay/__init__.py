"""What members keep up among themselves: the charter, each other's addresses, connections and gossip."""
