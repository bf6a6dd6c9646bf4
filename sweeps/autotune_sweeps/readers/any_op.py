"""The files that can hold any op's problems: sweep files, recordings, and what `--json` printed."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps import limits
from autotune_sweeps.files import TextFile, open_binary
from autotune_sweeps.grid import Reading, located
from autotune_sweeps.readers import recorded, sweep_file
from autotune_sweeps.schema import Schema
from autotune_sweeps.sources import file_beside, file_of, json_values

ReadBeside: TypeAlias = Callable[[str], Json | None]
"""Reads a model's other JSON file by its name, if the model has it."""


def read_problems(
    source: str, schema: Schema, read_config: Callable[[Json, ReadBeside], Reading] | None = None
) -> Reading:
    """With `read_config`, the source may be a model too."""
    kinds = f"op {schema.op.name} takes " + "a model's id, folder or config.json, " * bool(read_config)
    kinds += "a sweep file with [[grid]] tables, recorded calls, or a JSON list of problems"
    with located(source):
        path = file_of(source) if read_config else Path(os.path.expanduser(source))
        if not (path and os.path.exists(path)) or os.path.isdir(path):
            raise InvalidInputError(f"no such file: {kinds}")
        text = _text_of(path)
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
                return read_config(entries[0][1], partial(_read_beside, source))
            raise InvalidInputError(f"this JSON lists no problems: {kinds}")
        return recorded.read_entries(entries, schema)


def _read_beside(source: str, name: str) -> Json | None:
    if not (path := file_beside(source, name)):
        return None
    with located(name):
        text = _text_of(path)
        limits.Nesting().check(text.encode())
        match list(json_values(text)):
            case [(_, dict() as document)]:
                return document
        raise InvalidInputError("the file must hold one JSON object")


def _text_of(path: Path) -> str:
    with open_binary(path) as stream:
        return TextFile(stream).whole()
