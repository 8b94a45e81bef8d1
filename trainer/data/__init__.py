"""From the catalog's shards to training examples: reading, splits and buffers."""
