"""Exports as a folder of files in another program's format.

Such a file has no room to say who wrote it, or from which winners. A manifest in the folder says both.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from autotune_db.errors import StoreError
from autotune_db.replacing import OR_FORCE, replacing, require_own

MANIFEST = ".autotune-export.json"

Files: TypeAlias = Mapping[PurePosixPath, tuple[bytes, Sequence[str]]]
"""By its place in the folder, each file's content, and the problems that it has winners for."""


def write_folder(folder: Path, files: Files, *, force: bool = False) -> None:
    """Writes nothing if a file is someone else's, or would lose a winner, unless forced. Other files stay."""
    try:
        if folder.exists() and not folder.is_dir():
            raise StoreError(f"{folder} is no folder, and this format is a folder of files: name one")
        manifest = _read_manifest(folder / MANIFEST)
        if not force:
            require_own(folder / MANIFEST, is_own=bool(manifest), what="a list of exported files")
            for name, (content, problems) in files.items():
                _require_nothing_lost(folder / name, content, problems, manifest.get(str(name), {}))
        for name, (content, problems) in files.items():
            _write(folder / name, content)
            manifest[str(name)] = {"sha256": hashlib.sha256(content).hexdigest(), "problems": list(problems)}
            _write(folder / MANIFEST, json.dumps(manifest, indent=1).encode())
    except OSError as error:
        raise StoreError(f"{error.filename or folder} cannot be written: {error.strerror}") from error


def _read_manifest(path: Path) -> dict[str, dict[str, Any]]:
    """Empty if there is none, or it is damaged."""
    try:
        entries = json.loads(path.read_bytes()).items() if path.is_file() else ()
        return {name: {"sha256": each["sha256"], "problems": [*map(str, each["problems"])]} for name, each in entries}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return {}


def _require_nothing_lost(path: Path, content: bytes, problems: Sequence[str], entry: Mapping[str, Any]) -> None:
    digest = None
    if path.is_file():
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    is_listed = digest is not None and digest == entry.get("sha256")
    require_own(path, is_own=is_listed or digest == hashlib.sha256(content).hexdigest(), what="an unchanged export")
    if is_listed and (lost := [problem for problem in entry["problems"] if problem not in problems]):
        raise StoreError(f"{path} holds winners that this export lacks, such as for {lost[0]}: {OR_FORCE}")


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as draft:
        draft.write_bytes(content)
