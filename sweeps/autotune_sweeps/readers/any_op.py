"""The files that can hold any op's problems: sweep files, recordings, and what `--json` printed."""

import os
from collections.abc import Callable
from pathlib import Path

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps import limits
from autotune_sweeps.files import TextFile, open_binary
from autotune_sweeps.grid import Reading, located
from autotune_sweeps.readers import recorded, sweep_file
from autotune_sweeps.schema import Schema
from autotune_sweeps.sources import file_of, json_values


def read_problems(source: str, schema: Schema, read_config: Callable[[Json], Reading] | None = None) -> Reading:
    """With `read_config`, the source may be a model too."""
    kinds = f"op {schema.op.name} takes " + "a model's id, folder or config.json, " * bool(read_config)
    kinds += "a sweep file with [[grid]] tables, recorded calls, or a JSON list of problems"
    with located(source):
        path = file_of(source) if read_config else Path(os.path.expanduser(source))
        if not (path and os.path.exists(path)) or os.path.isdir(path):
            raise InvalidInputError(f"no such file: {kinds}")
        with open_binary(path) as stream:
            text = TextFile(stream).whole()
        if recorded.is_recording(text):
            return recorded.read_recording(text, schema)
        if sweep_file.is_sweep_file(text):
            return sweep_file.read_sweep_file(text, schema)
        if not text.lstrip().startswith(("[", "{", "//", "/*")):
            raise InvalidInputError(f"cannot tell what this file is: {kinds}")
        limits.Nesting().check(text.encode())
        entries = list(json_values(text))
        if len(entries) == 1 and isinstance(listed := entries[0][1], list):
            entries = [(f"entry {number}", entry) for number, entry in enumerate(listed, start=1)]
        elif len(entries) == 1 and "problem" not in entries[0][1]:
            if read_config:
                return read_config(entries[0][1])
            raise InvalidInputError(f"this JSON lists no problems: {kinds}")
        return recorded.read_entries(entries, schema)
