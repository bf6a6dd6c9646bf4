"""A kernel whose inputs are rebuilt from recorded launches, and whose configs are checked against each other."""

import functools
import importlib.util
import json
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from autotune.capture import autotuner, sketches, triton_internals
from autotune.capture.calls import Call
from autotune.capture.comparing import Reference, Sandbox
from autotune.capture.keyed import Problem
from autotune.capture.launch_file import Recorded, read_launches
from autotune.capture.launcher import UnfitError
from autotune.capture.noting import ANY_CONFIG, grid_name
from autotune.capture.op import Configs, KernelOp, by_name, flattened, specialization
from autotune.dispatch import preparing
from autotune.ops.loading import import_module
from autotune.ops.plans import run
from autotune_db import canonical
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.op import Check, Config, Launch
from autotune_kernels.runtime.targets import Target
from autotune_sweeps.calls import reading_of_calls
from autotune_sweeps.schema import Schema

UNLISTED_TRIALS = 24
"""What a sweep spends, by default, beyond the author's configs."""


@dataclass
class Inputs:
    call: Call
    restore: Callable[[], object] = lambda: None


class RecordedOp(KernelOp):
    tries_every_default = True

    def __init__(self, path: str, name: str) -> None:
        if not (entries := read_launches(path).kernels.get(name)):
            raise InvalidInputError(f"{path} holds no launch of a kernel named {name!r}")
        tuner = _tuner_named(name, entries[0], Path(path))
        super().__init__(tuner, None if _op_of(tuner).other_names else name)
        self.grid = _op_of(tuner).grid  # which is part of its source
        self.launches: dict[Problem, list[Recorded]] = {}
        """The most called first."""
        calls: Counter[Problem] = Counter()
        for entry in sorted(entries, key=lambda entry: -entry.calls):
            self.launches.setdefault(problem := self.problem_from_json(entry.problem), []).append(entry)
            calls[problem] += math.ceil(entry.calls)
        reading = reading_of_calls(calls, Schema(self))
        self.problems = [fields for grid in reading.grids for fields in grid.rows()]
        self._meta = functools.cache(lambda problem: self.make_inputs(problem, "meta", 0).call)
        self._listed = functools.cache(
            lambda problem: self._with_grids(problem, self.listed(self._meta(problem), problem))
        )
        self._configs = functools.cache(lambda problem: self._listed(problem) | self._unlisted(problem))

    def _launch(self, problem: Problem) -> Any:
        if problem not in self.launches:
            raise InvalidInputError(f"the recording holds no launch of {self.describe(problem)}")
        return self.launches[problem][0].launch

    def _unlisted(self, problem: Problem) -> Configs:
        """None where calls differ in constants outside the key: such a winner could serve only some of them."""
        first, *others = (sketches.rebuild(entry.launch, "meta") for entry in self.launches[problem])
        if any(self.constants_of(other) != self.constants_of(first) for other in others):
            return {}
        return self._with_grids(problem, self.unlisted(first, self._listed(problem)))

    def _with_grids(self, problem: Problem, configs: Configs) -> Configs:
        """A library may list other configs here than where the launches were recorded."""
        return {name: config for name, config in configs.items() if self._grid(problem, config)}

    def _grid(self, problem: Problem, config: Any) -> tuple[int, ...]:
        grids = self._launch(problem)["grids"]
        grid = grids.get(ANY_CONFIG) or grids.get(grid_name(config), [])
        if not (isinstance(grid, list) and len(grid) <= 3 and all(type(size) is int for size in grid)):
            raise InvalidInputError(f"the recorded grid of {self.title} is damaged: {grid!r:.80}")
        return tuple(grid)

    def default_trials(self) -> int:
        return max(len(self._listed(self.problem_from_json(fields))) for fields in self.problems) + UNLISTED_TRIALS

    def space(self, problem: Problem, target: Target) -> Sequence[Config]:
        return [*map(flattened, self._configs(problem).values())]

    def default_configs(self, problem: Problem, target: Target) -> Sequence[Config]:
        return [*map(flattened, self._listed(problem).values())]

    def is_legal(self, problem: Problem, config: Config, target: Target) -> bool:
        return problem not in self.launches or canonical(config) in self._configs(problem)

    def carries_over(self, config: Config, tuned: Problem, problem: Problem, target: Target) -> bool:
        return canonical(config) in by_name(self.tuner.configs)

    def compile_key(self, problem: Problem, config: Config) -> Hashable:
        call = self._meta(problem)
        rehearsed, kwargs = self.launcher.rehearsed(call, self._configs(problem)[canonical(config)])
        return canonical(config), self.constants_of(Call(rehearsed.args, kwargs)), *map(specialization, call.leaves())

    def rough_compile_key(self, problem: Problem, config: Config) -> Hashable:
        return problem

    def flops(self, problem: Problem) -> int:
        return 0

    def bytes_moved(self, problem: Problem) -> int:
        return sum(tensor.nbytes for tensor in self._meta(problem).tensors())

    def ragged_twin(self, problem: Problem) -> Problem:
        return problem

    def outline(self, problem: Problem) -> str:
        return sketches.outline(self._meta(problem))

    def make_inputs(self, problem: Problem, device: str, seed: int) -> Inputs:
        return Inputs(sketches.rebuild(self._launch(problem), device, seed))

    def outputs(self, inputs: Inputs) -> Sequence[torch.Tensor]:
        return []

    def restore(self, inputs: Inputs) -> None:
        inputs.restore()

    def plan(self, problem: Problem, config: Config, inputs: Inputs, target: Target) -> list[Launch]:
        chosen = self._configs(problem)[canonical(config)]
        return self.planned(inputs.call._replace(grid=self._grid(problem, chosen)), chosen)

    def checker(self, problem: Problem, inputs: Inputs) -> Callable[[], Check]:
        """The reference is what two agree on, of the author's first, last and middle config. Else it is the first's."""
        sandbox, target = Sandbox(inputs.call), preparing.require_gpu(inputs.call.tensors()[0].device).target
        inputs.call, inputs.restore = sandbox.call, lambda: sandbox.restore()  # a method would be copied with `inputs`
        references: list[Reference] = []
        for config in self._voters(problem, target):
            launch = functools.partial(run, self.plan(problem, flattened(config), inputs, target), target)
            sandbox.restore()
            launch()
            if agreed := [reference for reference in references if reference.check().passed]:
                references = agreed
                break
            references.append(Reference(sandbox, launch, self.tuner))
        if references and not references[0].is_telling:
            raise UnsupportedError("on random inputs it writes nothing that configs could be compared on")
        return references[0].check if references else lambda: Check(math.inf, 0.0)

    def _voters(self, problem: Problem, target: Target) -> Iterator[Any]:
        configs = list(self._listed(problem).values())
        for place in (0.0, 1.0, 0.5):
            while configs:
                config = configs.pop(round(place * (len(configs) - 1)))
                try:
                    binary = self.launcher.load(self._meta(problem), config, target)
                except UnfitError:
                    continue
                if binary and triton_internals.makes_pointers(binary):
                    raise UnsupportedError("it makes pointers of integers, which a recording cannot keep valid")
                yield config
                break


def recorded_ops(path: str) -> Iterator[RecordedOp | InvalidInputError]:
    """For each kernel, its op or why it has none."""
    for name in read_launches(path).kernels:
        try:
            yield RecordedOp(path, name)
        except InvalidInputError as error:
            yield error


def _op_of(tuner: Any) -> KernelOp:
    return vars(tuner).get("_op") or KernelOp(tuner)


def _tuner_named(name: str, entry: Recorded, recording: Path) -> Any:
    """Its module is imported only if this process has not defined it."""
    module, file = entry.launch["module"], entry.launch["file"]

    def among(scope: ModuleType | None) -> Iterator[Any]:
        for value in (*autotuner.defined, *(vars(scope).values() if scope else ())):
            if (tuner := triton_internals.tuner_in(value)) and triton_internals.is_plain(tuner.fn):
                is_alike = "_op" in vars(tuner) or tuner.base_fn.__name__ in name
                if is_alike and ((op := _op_of(tuner)).name == name or op.was_named(name)):
                    yield tuner

    found = next(among(sys.modules.get(module)), None) or next(
        among(import_module(_place(module, file, recording))), None
    )
    if found is None:
        raise InvalidInputError(f"importing {module} does not define {name}: it can be tuned under `autotune run` only")
    return found


def _place(module: str, file: str, recording: Path) -> str:
    package = module.partition(".")[0]
    if (
        module != "__main__"
        and package.isidentifier()
        and (os.path.isdir(package) or importlib.util.find_spec(package))
    ):
        return module
    places = (Path(file), recording.with_name(Path(file).name or "-"), Path(Path(file).name))
    if not (path := next((each for each in places if each.suffix == ".py" and each.is_file()), None)):
        raise InvalidInputError(f"cannot find {json.dumps(file)}: install its package, or put it beside the recording")
    if module == "__main__" and b"__main__" not in path.read_bytes():
        raise InvalidInputError(f'importing {path} would run it: put its work under `if __name__ == "__main__":`')
    return str(path)
