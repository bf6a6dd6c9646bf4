"""Finds what kind of thing a WORKLOAD is, from its content, and hands it to its reader."""

from pathlib import Path

from autotune_kernels.errors import InvalidInputError
from autotune_sweeps.grid import Reading, located
from autotune_sweeps.readers.sweep_file import read_sweep_file

_PRESETS = Path(__file__).parent / "presets"


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def read_source(source: str, context: int | None) -> Reading:
    path = _PRESETS / f"{source}.toml" if source in preset_names() else Path(source)
    with located(source):
        if not path.is_file():
            raise InvalidInputError(f"no such file or preset: the presets are {', '.join(preset_names())}")
        return read_sweep_file(path.read_text())
