"""A package, so that pytest closes the shared browser and server after its last test."""
