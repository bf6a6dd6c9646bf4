"""Stand-ins for what runs in the workers, quick to start since they need no torch. Run as a script, it is the CLI."""

import contextlib
import os
import signal
import sys

import toy_op

from autotune.devices import Gpu
from autotune.tuning.backend import Outcome
from autotune.tuning.timing import Timing
from autotune_kernels.runtime.targets import KNOWN_TARGETS

CARD = Gpu.card("Toy card", KNOWN_TARGETS["sm86"], index=0)


def note_start(worker):
    with open(os.environ.get("TOY_STARTED", os.devnull), "a") as file:
        file.write(f"{os.getpid()} {type(worker).__name__}\n")


class Unloadable:
    preload = os.abort


class Compiler:
    def __init__(self, op_reference, target):
        assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
        note_start(self)

    def compile(self, problem, config):
        if config.get("fault") == "compiles_for_ever":
            toy_op.hang_with_a_child()
        if config.get("fault") == "aborts_compiler":
            os.abort()
        if config.get("fault") == "does_not_compile":
            raise ValueError("no such instruction")
        return toy_op.resources(config)

    def fingerprint(self, problem, config):
        return ""


class Bench:
    def __init__(self, op_reference, target, index):
        note_start(self)

    def prepare(self, problem):
        return ""

    def screen(self, problem, config, best_us):
        toy_op.Card.run(problem, config)
        return Outcome(timing=Timing(toy_op.latency_us(problem, config)), error=0.0)

    def vet(self, problem, config):
        if str(problem.family) in os.environ.get("TOY_STUCK_FAMILIES", ""):
            toy_op.hang_with_a_child()
        return Outcome()

    def race(self, problem, configs):
        return [self.screen(problem, config, 0) for config in configs]

    def peak_bytes(self):
        return 3 * 2**30


class BenchWithoutCompiler(Bench):
    def screen(self, problem, config, best_us):
        raise RuntimeError("Failed to find C compiler")


@contextlib.contextmanager
def process_rig(op_reference, bench="toy_workers:Bench", timeout_s=60, watch=None, cards=1):
    from autotune.tuning.health import Watch
    from autotune.tuning.lane import Binaries, Lane
    from autotune.tuning.local import CardMeasurer, CompilePool
    from autotune.tuning.rig import Rig

    with contextlib.ExitStack() as stack:
        pool = CompilePool(op_reference, CARD.target, 2, factory="toy_workers:Compiler", timeout_s=timeout_s)
        binaries = Binaries(stack.enter_context(contextlib.closing(pool)))
        measurers = [
            CardMeasurer(op_reference, CARD.target, index, watch or Watch("none"), factory=bench, timeout_s=timeout_s)
            for index in range(cards)
        ]
        for measurer in measurers:
            stack.callback(measurer.close)
        yield [Rig(CARD, [Lane(binaries, measurer) for measurer in measurers], measurers)]


if __name__ == "__main__":
    from autotune.cli import main, sweep

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job inherits it as ignored
    sweep.open_rigs = lambda op, *_: process_rig(op)
    sys.exit(main())
