"""The files that can hold any op's problems: sweep files, recordings, and what `--json` printed."""

import os
from pathlib import Path

from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import limits
from autotune_sweeps.files import TextFile, open_binary
from autotune_sweeps.grid import Reading, located
from autotune_sweeps.readers import recorded, sweep_file
from autotune_sweeps.schema import Schema
from autotune_sweeps.sources import json_values


def read_problems(source: str, schema: Schema) -> Reading:
    kinds = f"op {schema.op.name} takes a sweep file with [[grid]] tables, recorded calls, or a JSON list of problems"
    with located(source):
        if not os.path.exists(path := os.path.expanduser(source)) or os.path.isdir(path):
            raise InvalidInputError(f"no such file: {kinds}")
        with open_binary(Path(path)) as stream:
            text = TextFile(stream).whole()
        if recorded.is_recording(text):
            return recorded.read_recording(text, schema)
        if sweep_file.is_sweep_file(text):
            return sweep_file.read_sweep_file(text, schema)
        if not text.lstrip().startswith(("[", "{")):
            raise InvalidInputError(f"cannot tell what this file is: {kinds}")
        limits.Nesting().check(text.encode())
        entries = list(json_values(text))
        if len(entries) == 1 and isinstance(listed := entries[0][1], list):
            entries = [(f"entry {number}", entry) for number, entry in enumerate(listed, start=1)]
        elif len(entries) == 1 and "problem" not in entries[0][1]:
            raise InvalidInputError(f"this JSON lists no problems: {kinds}")
        return recorded.read_entries(entries, schema)
