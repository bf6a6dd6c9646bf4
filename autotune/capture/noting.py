"""Launches for `autotune.record`: one sketch for each problem and binary, and a count of its calls."""

import contextlib
import json
from collections.abc import Hashable
from typing import Any

from autotune import recording
from autotune.capture import sketches, summary
from autotune.capture.calls import Call, is_capturing, unobserved
from autotune.capture.keyed import Problem
from autotune.capture.op import KernelOp, flattened, specialization
from autotune_db import canonical
from autotune_kernels.runtime.causes import cause_of

ANY_CONFIG = ""


class Notes:
    """Of the calls of one kernel that share their key and their constants."""

    def __init__(self, op: KernelOp, problem: Problem) -> None:
        self._op: Any = op
        self._problem = problem
        self._launches: dict[Hashable, str] = {}

    def note(self, call: Call) -> None:
        """Comes before the launch, which may change the indices."""
        if hasattr(self._op, "inputs"):  # its author has said how to make them
            return recording.note(self._op, self._problem)
        binary = tuple(map(specialization, call.leaves()))
        if binary not in self._launches:
            if is_capturing():  # no value can be read
                return None
            self._launches[binary] = self._drawn(call)
        if launch := self._launches[binary]:
            recording.note(self._op, self._problem, launch)
        return None

    def _drawn(self, call: Call) -> str:
        function = self._op.kernel.function
        module = getattr(function.__globals__.get("__spec__"), "name", function.__module__)
        where = {"module": module, "file": function.__code__.co_filename}
        try:
            with unobserved():
                return json.dumps(where | {"grids": self._grids(call)} | sketches.sketch(call, with_contents=True))
        except Exception as error:
            summary.note("trouble", f"{self._op.title} is not recorded: {cause_of(error)}")
            return ""

    def _grids(self, call: Call) -> dict[str, list[int]]:
        """A grid function cannot be stored, so what it gives for each config is."""
        if not callable(call.grid):
            return {ANY_CONFIG: [*map(int, call.grid)]}
        grids, launcher = {}, self._op.launcher
        for config in (*self._op.tuner.configs, *self._op.listed(call, self._problem).values()):
            with contextlib.suppress(Exception):  # the author may prune those that it cannot take
                grids[grid_name(config)] = [*map(int, launcher.grid(*launcher.rehearsed(call, config)))]
        return grids


def grid_name(config: Any) -> str:
    return canonical({name: value for name, value in flattened(config).items() if name in config.kwargs})
