"""From a launch of a tuner's kernel to its config: the stored winner, a neighbour's, or the first that fits."""

import contextlib
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch

from autotune import lookup, recording
from autotune.capture import installing, summary, triton_internals
from autotune.capture.ahead import compile_companions
from autotune.capture.autotuner import tritons_run
from autotune.capture.calls import Call
from autotune.capture.choosing import choices
from autotune.capture.keyed import Problem
from autotune.capture.launcher import Launcher, UnfitError
from autotune.capture.noting import Notes
from autotune.capture.op import Configs, KernelOp
from autotune.capture.search import Search, obstacle_to_timing
from autotune.capture.shortcuts import Shortcuts
from autotune.devices import Gpu
from autotune.dispatch import call_counts, preparing, warm_calls, warn_once
from autotune_db import Device, canonical
from autotune_kernels.errors import AutotuneError, UnsupportedError
from autotune_kernels.runtime import torch_internals
from autotune_kernels.runtime.causes import cause_of
from autotune_kernels.runtime.targets import KNOWN_TARGETS

_SM86 = KNOWN_TARGETS["sm86"]
INTERPRETER = Gpu(Device("sm86-interpreted", "Triton's interpreter", _SM86.multiprocessors, _SM86.shared_memory), _SM86)
"""Its timings are true of no card, so they get a device apart."""


class _LeftToTritonError(Exception):
    """Triton's own tuner takes the call, as it would without us."""


@dataclass(slots=True)
class _Served:
    config: Any
    source: str
    gpu: Gpu
    notes: Notes
    search: Search | None
    key: Hashable
    """In the tuner's `cache`, which a library may fill or clear."""
    cached: Any
    configs: object
    """The tuner's list, which a program may replace or edit."""
    epoch: object
    """Tells whether `autotune.reload` has been called since."""


class Dispatcher:
    def __init__(self, op: KernelOp) -> None:
        self._op: Any = op
        self._tuner, self._launcher, self._names = op.tuner, op.launcher, op.launcher.names
        self._deciding = [name for name in self._names if name in op.key or name in op.kernel.constants]
        self._served: dict[Hashable, _Served] = {}
        self._shortcuts = Shortcuts(op, self._is_current)
        self._searches: dict[Problem, Search] = {}
        self._published: dict[Hashable, list[Any]] = {}
        """The configs that we have put in the tuner's `cache`."""
        self._first_listed: dict[Hashable, Configs] = {}
        """Triton prunes by a key's first launch alone, so a program may make that one with its largest sizes."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, is_warmup: bool = False) -> Any:
        if not (is_warmup or recording.active) and (shortcut := self._shortcuts.take(args, kwargs, grid)):
            self._tuner.best_config = shortcut.served.config
            call_counts[shortcut.served.source] += 1
            return shortcut.binary
        call, tuner = Call(args, kwargs, grid), self._tuner
        given = dict(zip(self._names, args, strict=False), **kwargs)
        try:
            served = self._served.get(self._signature(given))
            if served and (search := served.search) and not is_warmup:
                search.step(call)
                served = None if search.is_over else served
            if not (served and self._is_current(served)):
                served = self._serve(call, given, is_warmup)
            if is_warmup:
                return self._launcher.load(call, served.config, served.gpu.target)
            if recording.active:
                served.notes.note(call)
            try:
                binary = self._launcher.launch(call, served.config, served.gpu.target)
            except UnfitError:  # other sizes under the same key
                served = self._serve(call, given, is_warmup)
                binary = self._launcher.launch(call, served.config, served.gpu.target)
        except _LeftToTritonError as reason:
            if str(reason):
                summary.note("trouble", f"Triton tunes {self._op.title} itself: {reason}")
        else:
            tuner.best_config = served.config
            call_counts[served.source] += 1
            if not (served.search or recording.active):
                self._shortcuts.add(call, served, binary, [*filter(self._is_size, self._deciding)])
            return binary
        return tritons_run(tuner, args, kwargs, grid, is_warmup)

    def settled(self, call: Call) -> _Served | None:
        """What has just served this call, if it will serve every call like it."""
        served = self._served.get(self._signature(call.named(self._names)))
        return served if served and not served.search and self._is_current(served) else None

    def _is_current(self, served: _Served) -> bool:
        tuner = self._tuner
        is_cached = tuner.cache.get(served.key) is served.cached
        return is_cached and served.epoch is warm_calls.entries and served.configs == tuner.configs

    def _is_size(self, name: str) -> bool:
        return name not in self._op.kernel.constants

    def _signature(self, given: dict[str, Any]) -> Hashable:
        return (*map(given.get, self._deciding), *[getattr(value, "dtype", None) for value in given.values()])

    def _serve(self, call: Call, given: dict[str, Any], is_warmup: bool) -> _Served:
        op, tuner, epoch = self._op, self._tuner, warm_calls.entries
        try:
            gpu = _gpu(self._launcher)
        except AutotuneError as error:  # an old card beside a new one
            raise _LeftToTritonError(error) from None
        self._deciding = [name for name in self._deciding if not hasattr(given.get(name), "data_ptr")]  # by its dtype
        key, problem, search = self._tritons_key(given), op.problem_of(given), None
        config, source = tuner.cache.get(key), "measured"
        is_ours = any(config is each for each in self._published.get(key, ()))
        if config is None or is_ours or len(tuner.configs) == 1:  # or else a library has chosen
            is_first, listed = config is None, op.listed(call, problem)
            if is_first:
                self._first_listed[key] = listed
            listed = {name: each for name, each in listed.items() if name in self._first_listed.get(key, ())} or listed
            choice, config, binary = self._choose(call, problem, gpu, listed)
            source = choice.source
            if not is_warmup:
                search = self._search(call, problem, gpu, listed, choice, binary)
                if is_first and len(listed) > 1:  # Triton does so after its trials, and a program may count on it
                    tuner.pre_hook(given | config.all_kwargs(), reset_only=True)
                if is_first or source == "measured":
                    self._published[key] = [*self._published.get(key, [])[-1:], config]  # a thread may be at the last
                    tuner.cache[key] = config
        served = _Served(
            config, source, gpu, Notes(op, problem), search, key, tuner.cache.get(key), tuner.configs[:], epoch
        )
        if not is_warmup:
            earlier = self._served.get(signature := self._signature(given))
            served.notes = earlier.notes if earlier else served.notes
            self._served[signature] = served
        return served

    def _tritons_key(self, given: dict[str, Any]) -> Hashable:
        own = {name: value for name, value in given.items() if name in self._names}
        values = (own[name] for name in self._tuner.keys or () if name in own and not hasattr(own[name], "data_ptr"))
        return (*values, *(str(value.dtype) for value in own.values() if hasattr(value, "dtype")))

    def _choose(self, call: Call, problem: Problem, gpu: Gpu, listed: Configs) -> tuple[lookup.Choice, Any, Any]:
        """The first choice that loads, its `triton.Config` and its binary."""
        obstacle, latest = "", [search.winner for search in list(self._searches.values()) if search.winner]
        for choice, config in choices(self._op, call, problem, gpu, listed, latest):
            try:
                if job := self._launcher.job(call, config):
                    with contextlib.suppress(RuntimeError):  # Python is exiting, and starts no thread
                        job.start_on_launcher()
                        if choice._winner and installing.is_installed:
                            compile_companions(choice._winner, gpu)
                return choice, config, self._launcher.load(call, config, gpu.target)
            except Exception as error:
                if choice.source == "default" and not isinstance(error, UnfitError):
                    if config.pre_hook and "_op" not in vars(self._tuner):  # it may not have run to its end
                        raise _LeftToTritonError(cause_of(error)) from None
                    raise
                obstacle = f": {cause_of(error)}"
                if choice.source == "measured" or isinstance(error.__cause__, UnsupportedError):
                    subject = f"the {choice.source} config {choice.config} for {self._op.describe(problem)}"
                    message = f"skips {subject}, which cannot launch here{obstacle}"
                    summary.note("trouble", message) if installing.is_installed else warn_once(f"autotune {message}")
        if self._op.grid is None:
            raise _LeftToTritonError  # for the error that the program may expect
        raise UnsupportedError(f"no config for {self._op.describe(problem)} fits {gpu.device.name}{obstacle}")

    def _search(
        self, call: Call, problem: Problem, gpu: Gpu, listed: Configs, choice: lookup.Choice, binary: Any
    ) -> Search | None:
        """The one under way for the problem, which is begun if need be."""
        if search := self._searches.get(problem):
            return None if search.is_over else search
        if choice.source == "measured" and not choice.stale:
            summary.note("found", self._op.describe(problem))
        elif len(listed) > 1 and not installing.may_tune:
            summary.note("untuned", self._op.describe(problem))
        elif len(listed) > 1:
            if obstacle := obstacle_to_timing(call, binary, gpu):
                raise _LeftToTritonError(obstacle)
            search = Search(self._op, problem, gpu, listed, canonical(choice.config))
            self._searches.setdefault(problem, search).step(call)
        return self._searches.get(problem)


def dispatcher_of(tuner: Any) -> Dispatcher:
    """Raises for a kernel that is better left to Triton."""
    if op := vars(tuner).get("_op"):  # `autotune.tunable` has made it
        return Dispatcher(op)
    if not triton_internals.is_plain(tuner.fn):
        raise UnsupportedError(f"it is wrapped in a {type(tuner.fn).__name__}")
    (op := KernelOp(tuner)).source_hash({})
    _gpu(op.launcher)
    return Dispatcher(op)


def _gpu(launcher: Launcher) -> Gpu:
    if launcher.is_interpreted:
        return INTERPRETER
    return preparing.require_gpu(torch.device("cuda", torch_internals.current_device_getter()()))
