"""The kernel in plain Triton, for every architecture."""
