"""Live training: one scheduler for all models, and one loop for every task. Importing this package loads nothing."""
