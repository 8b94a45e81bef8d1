"""The parts of `reinforcement`. `arenas/` has the studio's own code, which is copied beside each project file."""
