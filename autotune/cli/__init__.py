"""The `autotune` command."""

from autotune.cli.app import main

__all__ = ["main"]
