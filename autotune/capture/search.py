"""One problem's search inside a running program. Each call of the kernel may take it a short step further."""

import dataclasses
import json
import threading
import time
from concurrent.futures import Future
from typing import Any

import torch

from autotune.capture import sketches, summary, triton_internals
from autotune.capture.calls import Call, is_capturing, unobserved
from autotune.capture.compiling import background
from autotune.capture.heat import Heat, stream_drains
from autotune.capture.keyed import Problem
from autotune.capture.launcher import UnfitError
from autotune.capture.op import Configs, KernelOp
from autotune.capture.sharing import shared
from autotune.capture.standings import Standings
from autotune.devices import Gpu
from autotune.lookup.toolchain import IN_A_PROGRAM, Stamp, staleness, toolchain_of
from autotune.ops.configs import brief_config
from autotune.tuning.backend import Outcome, Status, spill_limit
from autotune_db import Measurement, Store, Winner, canonical
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.runtime import torch_internals
from autotune_kernels.runtime.causes import cause_of

STEP_S = 0.1
"""After this long, a call begins no further trial."""
POLL_S = 1.0
PUT_OFF_S = 10.0
PATIENCE_S = 120.0
"""For another process that has claimed the problem: it may never launch the kernel again."""

_turn = threading.Lock()


class Search:
    def __init__(self, op: KernelOp, problem: Problem, gpu: Gpu, configs: Configs, served: str) -> None:
        """`served` names the config that calls run on meanwhile, which is among `configs`."""
        self._op, self._problem, self._gpu, self._configs, self._served = op, problem, gpu, configs, served
        self._where: Any = {"op": op.name, "kind": op.kind(problem), "problem": op.problem_to_json(problem)}
        self._where["device"] = gpu.device
        self._subject, self._claim = op.describe(problem), repr(self._where)
        self._standings = Standings(served, [name for name in configs if name != served])
        self._stored: Future[Any] | None = None
        self._compiling: list[Future[Outcome]] = []
        self._is_ours = self._has_resumed = False
        self._began, self._not_before = time.monotonic(), 0.0
        self.is_over = False
        self.winner: Winner | None = None
        summary.note("begun", self._subject)

    def step(self, call: Call) -> None:
        """Comes before the call's own launch, and changes nothing that the program can see. Never raises."""
        if time.monotonic() < self._not_before or not _turn.acquire(blocking=False):
            return
        try:
            is_here = not self._gpu.is_local or self._gpu.index == torch_internals.current_device_getter()()
            if is_here and not self.is_over and not is_capturing():
                with unobserved():
                    self._step(call)
        except torch.OutOfMemoryError:
            self._not_before = time.monotonic() + PUT_OFF_S
            summary.note("trouble", f"tuning {self._op.title} was put off for lack of GPU memory")
        except Exception as error:
            summary.note("trouble", f"gave up tuning {self._subject}: {cause_of(error)}")
            summary.note("untuned", self._subject)
            self._end(None)
        finally:
            _turn.release()

    def _step(self, call: Call) -> None:
        if self._stored is None:
            self._is_ours = shared().claim(self._claim) or time.monotonic() - self._began > PATIENCE_S
            self._stored = shared().read(self._read)
            if self._is_ours:
                self._compile(call, self._standings.waiting)
        elif not self._has_resumed:
            if self._stored.done():
                self._resume(call, *self._stored.result() or ([], []))
        elif all(future.done() for future in self._compiling):
            self._try(call)

    def _read(self, store: Store) -> tuple[list[Winner], list[Measurement]]:
        def fresh(records: list[Any]) -> list[Any]:
            known = (record for record in records if canonical(record.config) in self._configs)
            return [record for record in known if not staleness(self._op, record)]

        return fresh(store.winners(**self._where)), fresh(store.measurements(**self._where))

    def _resume(self, call: Call, winners: list[Winner], trials: list[Measurement]) -> None:
        if winners:
            summary.note("found", self._subject)
            return self._end(winners[0])
        if not self._is_ours:
            self._stored, self._not_before = None, time.monotonic() + POLL_S
            return None
        self._has_resumed = True
        timed = (trial for trial in trials if trial.ok and Stamp.of(trial).fingerprint == IN_A_PROGRAM)
        if camp := {canonical(trial.config): trial.latency_us for trial in timed if trial.latency_us}:
            anchor = self._served if self._served in camp else min(camp, key=camp.__getitem__)
            self._standings = Standings(anchor, [name for name in self._configs if name not in camp], camp)
        return self._try(call)  # whatever an earlier run has compiled

    def _try(self, call: Call) -> None:
        standings, allowed = self._standings, self._op.listed(call, self._problem)
        standings.drop(name for name in standings.waiting if name not in allowed)
        if not standings.waiting:
            standings.close_camp()
        names = standings.waiting or self._finalists()
        if standings.anchor not in allowed or not (standings.waiting or allowed.keys() >= {*names}):
            return
        launcher = self._op.launcher
        if 0 in launcher.grid(*launcher.rehearsed(call, self._configs[standings.anchor])):  # it has no work to time
            return
        ready = self._compile(call, [standings.anchor, *names])
        if standings.anchor not in ready or not (ready[1:] if standings.waiting else ready[1:] == names):
            return
        if not shared().claim(self._gpu.uuid):  # another process is timing on this card
            return
        try:
            if self._gpu.is_local and not stream_drains():
                self._not_before = time.monotonic() + PUT_OFF_S
            elif standings.waiting:
                self._screen(call, ready[1:])
            else:
                self._hold_finals(call, names)
        finally:
            shared().release(self._gpu.uuid)

    def _finalists(self) -> list[str]:
        camp = self._standings.camp
        default = next((name for name in self._configs if name in camp), self._standings.anchor)
        return list(dict.fromkeys([default, *self._standings.finalists(), *({self._served} & camp.keys())]))

    def _compile(self, call: Call, names: list[str]) -> list[str]:
        """Returns those whose binaries for this call are there, and has the others compiled."""
        ready, jobs = [], []
        for name in names:
            job = self._op.launcher.job(call, self._configs[name])
            outcome = background(self._gpu.target).outcome(job) if job else Outcome()
            if outcome is None:
                jobs.append(job)
            elif outcome.ok:
                ready.append(name)
            else:
                self._fail(name, outcome.status, outcome.message)
        self._compiling = [background(self._gpu.target).submit(job) for job in jobs if job]
        return ready

    def _screen(self, call: Call, names: list[str]) -> None:
        standings, deadline = self._standings, time.monotonic() + STEP_S
        heat, most_spilled = self._heat(call)
        agreeing = []
        for name in names:
            try:
                binary = self._op.launcher.load(call, config := self._configs[name], self._gpu.target)
                if binary and triton_internals.spill_bytes(binary) > most_spilled:  # the driver would keep that memory
                    self._fail(name, Status.SPILLS, f"spills {triton_internals.spill_bytes(binary):,} bytes a thread")
                elif (check := heat.check(config)).passed:
                    agreeing.append(name)
                else:
                    standings.dissenters[name] = check.error
                    standings.drop([name])
            except UnfitError as error:
                self._fail(name, Status.DOES_NOT_FIT, str(error))
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._fail(name, Status.ERROR, cause_of(error))
            if time.monotonic() > deadline:
                break
        timed = [standings.anchor, *agreeing]
        timings = heat.time([self._configs[name] for name in timed])
        scale = standings.scale(timings[0].latency_us)
        standings.camp |= {name: scale * timing.latency_us for name, timing in zip(timed, timings, strict=True)}
        standings.drop(agreeing)
        if not standings.other_camps:  # what is stored must agree, since the next run resumes from it
            shared().save(self._record(name, latency_us=standings.camp[name]) for name in timed)

    def _hold_finals(self, call: Call, names: list[str]) -> None:
        """The first of `names` is the default."""
        standings, (heat, _) = self._standings, self._heat(call)
        configs = [self._configs[name] for name in names]
        for name, config in zip(names, configs, strict=True):
            if name != standings.anchor and not (check := heat.check(config)).passed:  # on this call's data
                standings.dissenters[name] = check.error
                del standings.camp[name]
                return
        timings = dict(zip(names, heat.time(configs, until=time.monotonic() + STEP_S), strict=True))
        best = min(timings, key=lambda name: timings[name].latency_us)
        scale = timings[best].latency_us / standings.camp.get(best, timings[best].latency_us)
        trials = {name: self._record(name, latency_us=scale * value) for name, value in standings.camp.items()}
        trials |= {name: self._record(name, latency_us=t.latency_us, spread=t.spread) for name, t in timings.items()}
        winner = Winner.of(trials[best], default_latency_us=timings[names[0]].latency_us, trials=len(self._configs))
        winner = dataclasses.replace(winner, launch=sketches.outline(call))
        shared().save([*trials.values(), *self._rejections(), winner])
        before_us = timings[self._served].latency_us if self._served in timings else None
        summary.note("tuned", self._subject, trials=winner.trials, before_us=before_us, after_us=winner.latency_us)
        self._end(winner)

    def _rejections(self) -> list[Measurement]:
        standings = self._standings
        message = f"its output disagrees with that of {len(standings.camp)} of {len(self._configs)} configs"
        if rejected := standings.rejected():
            rejected.sort(key=lambda name: name != self._served)
            more = f" and {len(rejected) - 1} more" if rejected[1:] else ""
            note = f"rejected {brief_config(json.loads(rejected[0]))}{more} for {self._subject}: {message}"
            summary.note("trouble", note + ". Calls ran on it until then" * (rejected[0] == self._served))
        errors = standings.dissenters
        return [self._record(name, status=Status.WRONG, message=message, error=errors.get(name)) for name in rejected]

    def _heat(self, call: Call) -> tuple[Heat, float]:
        """And the most bytes that a config worth running spills."""
        anchor = self._configs[self._standings.anchor]
        binary = self._op.launcher.load(call, anchor, self._gpu.target)
        if obstacle := obstacle_to_timing(call, binary, self._gpu):
            raise UnsupportedError(obstacle)
        heat = Heat(self._op, call, self._gpu, anchor, triton_internals.makes_integers_of_floats(binary))
        return heat, spill_limit(binary and triton_internals.spill_bytes(binary))

    def _fail(self, name: str, status: Status, message: str) -> None:
        if name not in self._standings.waiting:
            raise UnsupportedError(f"{brief_config(json.loads(name))} failed on a later call: {message}")
        self._standings.drop([name])
        shared().save([self._record(name, status=status, message=message.replace("\0", ""))])

    def _record(self, name: str, **evidence: Any) -> Measurement:
        config = json.loads(name)
        toolchain = toolchain_of(self._op, config, IN_A_PROGRAM)
        return Measurement(**self._where, toolchain=toolchain, config=config, **evidence)

    def _end(self, winner: Winner | None) -> None:
        self.winner, self.is_over = winner, True
        try:
            shared().release_once_saved(self._claim)
        except RuntimeError:  # Python is exiting
            return


def obstacle_to_timing(call: Call, binary: Any, gpu: Gpu) -> str:
    """Why launches on copies of the call's tensors might not be harmless, or nothing."""
    for leaf in call.leaves():
        if hasattr(leaf, "data_ptr") and not isinstance(leaf, torch.Tensor):
            return f"a {type(leaf).__name__} cannot be copied"
        if isinstance(leaf, torch.Tensor) and gpu.is_local and leaf.device.index != gpu.index:
            return f"it takes a tensor on {leaf.device}"
    if binary and triton_internals.reaches_beyond_arguments(binary):
        return "it may reach memory that is not among its arguments"
    return ""
