"""The files that can hold any op's problems: sweep files, recordings, and what `--json` printed."""

import os
from json import JSONDecodeError
from pathlib import Path

from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import limits
from autotune_sweeps.files import TextFile, open_binary
from autotune_sweeps.grid import Reading, located
from autotune_sweeps.readers import recorded, sweep_file
from autotune_sweeps.schema import Schema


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
        if not text.lstrip().startswith("["):
            raise InvalidInputError(f"cannot tell what this file is: {kinds}")
        limits.Nesting().check(text.encode())
        try:
            entries = limits.JSON_DECODER.decode(text)
        except JSONDecodeError as error:
            raise InvalidInputError(f"not valid JSON: {error}") from error
        return recorded.read_entries(((f"entry {n}", entry) for n, entry in enumerate(entries, start=1)), schema)
