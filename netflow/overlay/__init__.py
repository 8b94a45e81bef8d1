"""What members maintain among themselves: the charter, each other's addresses, connections and gossip."""
