"""Parts of the `levels` benchmark. Each module has a `run()`."""
