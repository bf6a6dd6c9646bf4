"""An op that doubles a vector in plain Python, takes a known time on a clock of its own, and has faults on demand."""

import itertools
import math
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Check, Launch, Resources

TOO_LARGE = 2**34
DEFAULT = {"tile": 32, "warps": 4, "splits": 1}
BEST = {"tile": 64, "warps": 2, "splits": 4}


class Problem(NamedTuple):
    size: int
    family: int = 0


def latency_us(problem, config):
    """A faulty config is the fastest of all."""
    if "fault" in config:
        return problem.size / 200
    return problem.size / 100 * (1 + 0.15 * sum(abs(math.log2(config[name] / best)) for name, best in BEST.items()))


def resources(config):
    return Resources(config["tile"] * 600, 64, 4000 if config["tile"] // config["warps"] == 128 else 0)


def hang_with_a_child():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    with Path(os.environ["TOY_PIDS"]).open("a") as pids:
        pids.write(f"{os.getpid()} {child.pid}\n")
    time.sleep(600)


class Card:
    """What a process knows of its GPU."""

    now = 0.0
    is_spoilt = False

    @classmethod
    def run(cls, problem, config):
        fault = config.get("fault")
        cls.is_spoilt |= fault == "illegal_access"
        if cls.is_spoilt:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if fault == "aborts":
            print("an assertion has failed", file=sys.stderr, flush=True)
            os.abort()
        if fault == "runs_for_ever":
            hang_with_a_child()
        cls.now += latency_us(problem, config) / 1e6


class Kernel:
    launches = 0

    def __getitem__(self, grid):
        return self.launch

    def launch(self, x, out, problem, config):
        Card.run(problem, config)
        fault, end = config.get("fault"), problem.size
        self.launches += fault == "flaky"
        if fault == "skips_last_tile":
            end -= config["tile"]
        if fault == "needs_whole_tiles":
            end -= end % config["tile"]
        if fault == "spoils_its_input":
            x.zero_()
        if fault != "flaky" or self.launches % 5:
            out[:end] = 2 * x[:end]


@dataclass(eq=False)
class ToyOp:
    faults: tuple[str, ...] = ()
    tiles: tuple[int, ...] = (16, 32, 64, 128, 256)
    source: str = "first"
    name: str = "toy"
    problems: tuple = tuple({"size": 6400, "family": family} for family in range(5))
    kernel: Kernel = field(default_factory=Kernel)

    def problem_from_json(self, fields):
        if not fields.keys() <= set(Problem._fields):
            raise InvalidInputError("unknown field")
        return Problem(**fields)

    def problem_to_json(self, problem):
        return problem._asdict()

    def describe(self, problem):
        return f"size {problem.size} family {problem.family}"

    def kind(self, problem):
        return {"family": problem.family}

    def distance(self, problem, other):
        return abs(math.log2(problem.size / other.size))

    def carries_over(self, config, tuned, problem, target):
        return True

    def space(self, problem, target):
        rows = itertools.product(self.tiles, (1, 2, 4, 8), (1, 2, 4, 8))
        sound = [dict(zip(DEFAULT, row, strict=True)) for row in rows]
        return [{**BEST, "fault": fault} for fault in self.faults] + sound

    def is_legal(self, problem, config, target):
        return config in self.space(problem, target)

    def default_configs(self, problem, target):
        return [{**DEFAULT, "tile": 256}, DEFAULT]

    def compile_key(self, problem, config):
        return problem.family, config["tile"], config["warps"], config.get("fault")

    def source_hash(self, config):
        return self.source

    def flops(self, problem):
        return problem.size

    def bytes_moved(self, problem):
        return 8 * problem.size

    def estimate(self, problem, config, target, resources):
        return 1000 * latency_us(problem, config) + resources.spill_bytes

    def ragged_twin(self, problem):
        return problem._replace(size=problem.size + 3)

    def hides_lengths(self, problem):
        return False

    def variant(self, config):
        return f"tile {config['tile']}"

    def make_inputs(self, problem, device, seed):
        import torch

        if problem.size >= TOO_LARGE and device != "meta":
            raise torch.OutOfMemoryError("CUDA out of memory")
        return torch.randn(problem.size, device=device), torch.empty(problem.size, device=device)

    def outputs(self, tensors):
        return tensors[1:]

    def checker(self, problem, tensors):
        expected = 2 * tensors[0]
        return lambda: Check(float((tensors[1] - expected).abs().nan_to_num(math.inf, math.inf).max()), 1e-6)

    def plan(self, problem, config, tensors, target):
        return [Launch(self.kernel, (1,), {"x": tensors[0], "out": tensors[1], "problem": problem, "config": config})]


SOUND = ToyOp()
CHEATING = ToyOp(("skips_last_tile", "needs_whole_tiles", "flaky", "spoils_its_input"))
DEADLY = ToyOp(
    ("aborts", "illegal_access", "runs_for_ever", "compiles_for_ever", "does_not_compile", "aborts_compiler")
)
ABORTING = ToyOp(("aborts",))
