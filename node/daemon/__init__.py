"""A node as a process of its own: its settings, its addresses, its life, and the edge role."""
