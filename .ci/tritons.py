"""`python .ci/tritons.py OLDEST NEWEST` compiles the same configs under the Tritons in two folders. Needs no GPU.

It fails where one does not compile, or shows signs of being much slower than under the other.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from autotune.lookup.answers import describe_config, list_winners
from autotune.requirements import supported
from autotune.tables import shipped_winners
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.samples import sample_defaults
from autotune_kernels.op import Config, Json
from autotune_kernels.runtime.causes import cause_of
from autotune_kernels.runtime.targets import KNOWN_TARGETS, Target

ARCHES = ("sm86", "sm90")
WINNERS_OF_A_GROUP = 2

_SPARE = {"spilled bytes": 128, "scalar loads": 16}
"""Figures that may double, and grow by this much more. The other loads may halve."""
_ASYNCHRONOUS = r"\bcp\.async\.(?:c[ag]\.|bulk\.(?:tensor\.\dd\.)?shared)"
_LOADS = {
    "asynchronous loads": _ASYNCHRONOUS,
    "vector or asynchronous loads": rf"{_ASYNCHRONOUS}|\bld\.global\S*\.v[248]\.",
    "scalar loads": r"\bld\.global(?!\S*\.v[248]\.)",
}


def sample_winners(arch: str) -> list[tuple[AttentionProblem, Config]]:
    """A few of each variant and phase, spread evenly over the table."""
    groups: dict[tuple[str, str], list[tuple[AttentionProblem, Config]]] = {}
    for answer in list_winners(ATTENTION, shipped_winners(arch), {}):
        problem, config = answer.problem, answer.choice.config
        groups.setdefault((ATTENTION.variant(config), problem.phase), []).append((problem, config))
    if not groups:
        sys.exit(f"the {arch} table has no usable winner")
    return [each for group in groups.values() for each in group[:: -(-len(group) // WINNERS_OF_A_GROUP)]]


def figures_of(problem: AttentionProblem, config: Config, target: Target) -> Json:
    """By kernel, or else the cause of its failure."""
    from autotune_kernels.runtime.fingerprint import compile_launch
    from autotune_kernels.runtime.triton_internals import resources_of

    kernels = {}
    try:
        for launch in ATTENTION.plan(problem, config, ATTENTION.make_inputs(problem, "meta", 0), target):
            compiled = compile_launch(launch, target)
            needs = resources_of(compiled)
            loads = {name: len(re.findall(pattern, compiled.asm["ptx"])) for name, pattern in _LOADS.items()}
            fits = needs.shared_memory <= target.shared_memory
            kernels[compiled.name] = {"fits": fits, "spilled bytes": needs.spill_bytes, **loads}
    except Exception as error:
        return {"error": cause_of(error)}
    return {"kernels": kernels}


def measure(destination: Path) -> None:
    import triton

    cases = {}
    for arch in ARCHES:
        target = KNOWN_TARGETS[arch]
        for problem, config in (*sample_defaults(target), *sample_winners(arch)):
            cases[f"{arch} {problem.describe()} with {describe_config(config)}"] = figures_of(problem, config, target)
    destination.write_text(json.dumps({"triton": triton.__version__, "cases": cases}))


def losses(ours: Json, theirs: Json) -> Iterator[str]:
    """In what one kernel is much worse than the same under another Triton."""
    if theirs["fits"] and not ours["fits"]:
        yield "needs too much shared memory"
    for name, other in theirs.items():
        if name in _SPARE:
            is_much_worse = ours[name] > 2 * other + _SPARE[name]
        else:
            is_much_worse = name in _LOADS and 2 * ours[name] < other
        if is_much_worse:
            yield f"has {ours[name]} {name}, against {other}"


def faults(runs: list[Json]) -> Iterator[str]:
    for ours, theirs in itertools.permutations(runs):
        for case, figures in ours["cases"].items():
            where = f"Triton {ours['triton']}, {case}"
            if "error" in figures:
                yield f"{where}: does not compile: {figures['error']}"
                continue
            for kernel, other in theirs["cases"][case].get("kernels", {}).items():
                yield from (f"{where}: {kernel} {loss}" for loss in losses(figures["kernels"][kernel], other))


def measure_under(folders: list[str]) -> list[Json]:
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with tempfile.TemporaryDirectory() as scratch:
        results, processes = [Path(scratch, f"{index}.json") for index in range(len(folders))], []
        for folder, result in zip(folders, results, strict=True):
            path = os.pathsep.join([os.path.abspath(folder), *sys.path])
            command = [sys.executable, __file__, "--measure", result]
            processes.append(subprocess.Popen(command, env=environment | {"PYTHONPATH": path}))
        if any([process.wait() for process in processes]):  # noqa: C419 (waits for all)
            sys.exit("a process that compiles has failed")
        return [json.loads(result.read_text()) for result in results]


def main(folders: list[str]) -> int:
    runs = measure_under(folders)
    found = list(faults(runs))
    versions, triton = [run["triton"] for run in runs], supported("triton")
    ends = [triton.floor.release[:2], triton.cap and (triton.cap.major, triton.cap.minor - 1)]
    if [Version(version).release[:2] for version in versions] != ends:
        found.append(f"Triton {' and '.join(versions)} are not the oldest and the newest of {triton.requirement}")
    print(
        *found, f"{len(runs[0]['cases'])} configs under Triton {' and '.join(versions)}: {len(found)} faults", sep="\n"
    )
    return int(bool(found))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    sys.exit(measure(Path(sys.argv[2])) if sys.argv[1] == "--measure" else main(sys.argv[1:]))
