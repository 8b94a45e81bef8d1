"""Staged rollout: a model's state and how it may change, the test that judges a stage, and the watch on outcomes."""
