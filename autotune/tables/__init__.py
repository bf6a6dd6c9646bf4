"""The winners that ship with the package: `ARCH.jsonl` for each architecture, in the export format."""

import os
from pathlib import Path

from autotune_db import StoreError, Winner, jsonl

PACKAGE_FOLDER = Path(__file__).parent
PRESETS = ("gemma3-12b", "llama3-8b", "default", "engines")
MEASURED_PRESETS = (*PRESETS, "sizes", "benchmark", "fmha", "mla", "dense")
"""Timed winners also serve other head counts and sizes, so more shapes and formats pay."""


def tables_folder() -> Path:
    return Path(os.environ.get("AUTOTUNE_TABLES") or PACKAGE_FOLDER)


def shipped_winners(arch: str) -> list[Winner]:
    path = tables_folder() / f"{arch}.jsonl"
    try:
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise StoreError(f"table {path} cannot be read: {error.strerror}") from error
    return [record for record in jsonl.load(content, str(path)) if isinstance(record, Winner)]


def shipped_arches() -> list[str]:
    return sorted(path.stem for path in tables_folder().glob("*.jsonl"))
