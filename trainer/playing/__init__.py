"""Playing the studio's own game with a version, in a process of its own."""
