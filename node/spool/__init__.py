"""The files through which a game hands its samples to the sidecar."""
