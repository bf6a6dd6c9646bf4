"""What to tune: presets, sweep files, and readers for models, logs and traces. Imports neither torch nor Triton."""

from autotune_sweeps.axes import Axes, parse_axes
from autotune_sweeps.expanding import Workload
from autotune_sweeps.sources import preset_names
from autotune_sweeps.workload import load_workload

__all__ = ["Axes", "Workload", "load_workload", "parse_axes", "preset_names"]
