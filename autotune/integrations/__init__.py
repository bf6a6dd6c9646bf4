"""Plugins for other programs, none of which is a dependency."""
