"""The launches in a recording. Imports neither torch nor Triton."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from autotune.ops import DEFAULT_OP
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps import limits
from autotune_sweeps.axes import parse_calls
from autotune_sweeps.files import TextFile, open_binary
from autotune_sweeps.grid import located
from autotune_sweeps.readers import recorded
from autotune_sweeps.sources import json_values

_PARTS = {"module": str, "file": str, "grids": dict, "args": list, "kwargs": dict, "storages": list}


class Recorded(NamedTuple):
    problem: Json
    launch: Json
    calls: float


@dataclass
class LaunchFile:
    kernels: dict[str, list[Recorded]] = field(default_factory=dict)
    """By the name that each is stored under."""
    has_default_op: bool = False
    cut_lines: list[int] = field(default_factory=list)


def read_launches(source: str | os.PathLike[str]) -> LaunchFile:
    """Empty for any other workload, which is left to its own reader. So is a pipe: workers read the file too."""
    found = LaunchFile()
    with located(os.fspath(source)):
        for where, entry in _entries(Path(os.path.expanduser(source)), found.cut_lines):
            if not isinstance(entry, dict):
                raise InvalidInputError(f"{where}: a recording's entry must be an object")
            if "launch" not in entry:
                found.has_default_op |= entry.get("op", DEFAULT_OP) == DEFAULT_OP
                continue
            with located(where):
                name, problem, launch = entry.get("op"), entry.get("problem"), entry["launch"]
                if not (isinstance(name, str) and isinstance(problem, dict) and isinstance(launch, dict)):
                    raise InvalidInputError("a recorded launch needs an op's name, a problem and a launch")
                if wrong := [part for part, kind in _PARTS.items() if not isinstance(launch.get(part), kind)]:
                    raise InvalidInputError(f"the recorded launch is damaged: it has no {wrong[0]}")
                found.kernels.setdefault(name, []).append(Recorded(problem, launch, parse_calls(entry.get("calls", 1))))
    return found


def _entries(path: Path, cut_lines: list[int]) -> Iterable[tuple[str, Any]]:
    with contextlib.ExitStack() as stack:
        try:
            file = TextFile(stack.enter_context(open_binary(path))) if os.path.isfile(path) else None
        except InvalidInputError:  # not text
            return ()
        if not (file and (recorded.is_recording(file.head) or _has_launches(file.head))):
            return ()
        text = file.whole()
    if not _has_launches(text):
        return ()
    if recorded.is_recording(text):
        return recorded.whole_entries(text, cut_lines)
    limits.Nesting().check(text.encode())  # it has been through another tool
    values = json_values(text)
    return ((where, entry) for where, value in values for entry in (value if isinstance(value, list) else [value]))


def _has_launches(text: str) -> bool:
    return '"launch":' in text and ('"grids":' in text or '"storages":' in text)
