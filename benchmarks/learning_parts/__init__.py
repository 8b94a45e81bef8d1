"""The parts of `./run bench learning`. Each module has a `run` that returns its rows, and says its method."""
