"""A first project file: from a Gymnasium environment, from a file of samples, or from nothing."""
