"""A step's long sequences on Hopper."""
