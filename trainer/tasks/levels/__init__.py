"""The `levels` task: a generator that learns from example levels, from the game's judge and from players."""
