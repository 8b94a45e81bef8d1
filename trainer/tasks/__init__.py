"""What a model learns. `examples`, `held_out` and `measures` need only NumPy; the rest needs torch."""
