"""The studio's side: learning, diff encoding, the registry and rollout control."""
