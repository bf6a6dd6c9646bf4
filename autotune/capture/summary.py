"""What is said at exit. Each process notes its events in one file, and the first process sums them up."""

import atexit
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, Literal, get_args

Event = Literal["found", "untuned", "begun", "tuned", "trouble"]

_VARIABLE = "AUTOTUNE_EVENTS"
_MAX_TROUBLES = 5

_noted: set[tuple[str, str, str]] = set()


def begin() -> None:
    if _VARIABLE not in os.environ:
        os.environ[_VARIABLE] = path = os.path.join(tempfile.gettempdir(), f"autotune-{os.urandom(8).hex()}.jsonl")
        atexit.register(_print, path, os.getpid())


def note(event: Event, subject: str, **details: Any) -> None:
    """`subject` describes a problem, or says what the trouble is."""
    if (path := os.environ.get(_VARIABLE)) and (path, event, subject) not in _noted:
        _noted.add((path, event, subject))
        with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
            file.write(json.dumps([event, subject, details]).encode() + b"\n")


def events() -> dict[str, dict[str, Any]]:
    """So far, of this process and its relatives: for each kind of event, the details by subject."""
    return _read(os.environ.get(_VARIABLE, ""))


def unfinished(noted: dict[str, dict[str, Any]]) -> set[str]:
    return noted["begun"].keys() - {*noted["tuned"], *noted["found"], *noted["untuned"]}


def _read(path: str) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {event: {} for event in get_args(Event)}
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        for event, subject, details in map(json.loads, file):
            found[event][subject] = details
    return found


def _print(path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        with contextlib.suppress(OSError, ValueError):  # nothing was noted, or standard error is closed
            lines = list(_lines(_read(path)))
            os.unlink(path)
            sys.stderr.writelines(f"autotune: {line}\n" for line in lines)


def _lines(noted: dict[str, dict[str, Any]]) -> Iterator[str]:
    found, tuned, untuned = noted["found"], noted["tuned"], noted["untuned"]
    if tuned:
        line = f"tuned {_problems(tuned)}, from {sum(each['trials'] for each in tuned.values()):,} configs"
        if compared := [each for each in tuned.values() if each["before_us"]]:
            before, after = (sum(each[name] for each in compared) for name in ("before_us", "after_us"))
            line += f". One launch of each took {before:,.0f} us, and now takes {after:,.0f} us: {before / after:.2f}x"
        yield line
    if stored := found.keys() - tuned.keys():
        yield f"found a winner in the database for {_problems(stored)}"
    if left := unfinished(noted):
        yield f"tuning is unfinished for {_problems(left)}: the next run goes on with it"
    if untuned:
        yield f"left {_problems(untuned)} untuned, on a neighbour's config or the first that fits"
    troubles = list(noted["trouble"])
    yield from troubles[:_MAX_TROUBLES]
    if more := troubles[_MAX_TROUBLES:]:
        yield f"and {len(more):,} more such notes"


def _problems(subjects: Iterable[str]) -> str:
    count = len(list(subjects))
    return f"{count:,} problem{'s' * (count != 1)}"
