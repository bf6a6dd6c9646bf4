"""The database as one HTML page, which needs no network and runs no script."""

from autotune.report.page import is_page, render_page
from autotune.report.peers import Comparison, read_comparisons

__all__ = ["Comparison", "is_page", "read_comparisons", "render_page"]
