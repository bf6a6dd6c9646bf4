"""The problems of a user's op that a command line names."""

import itertools
import re
from collections.abc import Hashable, Sequence
from typing import Any

from autotune.ops.loading import AnyOp
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json

MAX_PROBLEMS = 100_000
_BOOLEANS = {"true": True, "false": False}


def parse_settings(settings: Sequence[str]) -> dict[str, tuple[Json, ...]]:
    """From `m=1,4k`, each field's values, as `{"m": ({"m": 1}, {"m": 4096})}`."""
    axes: dict[str, tuple[Json, ...]] = {}
    for setting in settings:
        name, _, values = (part.strip() for part in setting.partition("="))
        texts = [text.strip() for text in values.split(",") if text.strip()]
        if not name or not texts:
            raise InvalidInputError(f"--set takes a field and its values, such as m=1,8,64, not {setting!r}")
        axes[name] = (*axes.get(name, ()), *({name: _parse_value(text)} for text in texts))
    return axes


def problems_of(op: AnyOp, settings: Sequence[str]) -> list[Hashable]:
    """Those that the op lists, with each combination of the settings in place of their own values."""
    axes = parse_settings(settings)
    listed: Sequence[Json] = getattr(op, "problems", ()) or [{}]
    problems: dict[Hashable, None] = {}
    for count, (fields, *overrides) in enumerate(itertools.product(listed, *axes.values())):
        if count >= MAX_PROBLEMS:
            raise InvalidInputError(f"there are more than {MAX_PROBLEMS:,} problems: give --set fewer values")
        problems[op.problem_from_json({name: v for part in (fields, *overrides) for name, v in part.items()})] = None
    return list(problems)


def _parse_value(text: str) -> Any:
    if size := re.fullmatch(r"(-?[0-9]{1,18})(k?)", text.lower()):
        return int(size[1]) * (1024 if size[2] else 1)
    return _BOOLEANS.get(text.lower(), text)
