"""Chrome traces from torch.profiler. They are streamed, and only a few numbers are kept of any event."""

import bisect
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps import limits
from autotune_sweeps.files import TextFile
from autotune_sweeps.grid import Reading
from autotune_sweeps.profiles.categories import category_of
from autotune_sweeps.profiles.operators import (
    ENGINE,
    ENGINE_CALL,
    Call,
    call_of,
    operator_named,
    reading_of,
    why_no_problems,
)
from autotune_sweeps.profiles.summary import Kernel, Profile, Step

_TRACE_START = re.compile(r'\s*(\{.*"traceEvents"\s*:|\[\s*\{.{0,2000}"ph"\s*:)', re.DOTALL)
_GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_STRAY_BACKSLASH = re.compile(rb'\\(?:[^"\\/bfnrtu]|u(?![0-9a-fA-F]{4})(?=.{4}))', re.DOTALL)
_STEP_PREFIX = "ProfilerStep"
_CHUNK_CHARACTERS = 2**18  # the parser scans an unfinished string again for each chunk


def is_trace(head: str) -> bool:
    return _TRACE_START.match(head) is not None


def read_trace_calls(file: TextFile) -> Reading:
    attention = _AttentionCalls()
    _scan(file, attention)
    return reading_of(attention.outermost())


def read_trace_profile(file: TextFile) -> Profile:
    attention, work = _AttentionCalls(), _GpuWork()
    _scan(file, attention, work)
    steps, why = work.steps(), why_no_problems(attention.outermost())
    return Profile(kernels=work.kernels(), step_count=len(steps), steps=steps, why_no_shapes=why)


def _scan(file: TextFile, *collectors: "_AttentionCalls | _GpuWork") -> None:
    import ijson

    path = "item" if file.head.lstrip().startswith("[") else "traceEvents.item"
    number, stream = 0, _BoundedStream(file)
    try:
        events = ijson.items(stream, path, use_float=True, buf_size=_CHUNK_CHARACTERS)
        for number, event in enumerate(events, start=1):  # noqa: B007
            stream.since_event = 0
            if event.get("ph") == "X":
                for collector in collectors:
                    collector.add(event)
    except ijson.JSONError as error:
        stream.refuse_stray_backslash()
        cause = str(error).strip().partition("\n")[0]
        raise InvalidInputError(f"the trace is damaged or cut short after event {number:,} ({cause})") from error
    except InvalidInputError as error:
        raise InvalidInputError(f"after event {number:,}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InvalidInputError(f"event {number:,} of the trace is malformed ({error!r})") from error


class _BoundedStream:
    """Checks each chunk before the parser gets it, which holds an event whole."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._nesting = file, limits.Nesting()
        self.since_event = 0
        self._line, self._last_chunk = 1, b""

    def read(self, size: int) -> bytes:
        limits.require_within(self.since_event / 2**20, limits.MAX_EVENT_MIB, "MiB in one event of a trace")
        self._nesting.check(chunk := self._file.read(size))
        self.since_event += len(chunk)
        self._line, self._last_chunk = self._line + self._last_chunk.count(b"\n"), chunk
        return chunk

    def refuse_stray_backslash(self) -> None:
        """PyTorch writes some paths unescaped, and no streaming parser reads those."""
        chunk = self._last_chunk
        if stray := _STRAY_BACKSLASH.search(chunk.replace(b"\\\\", b"//")):
            line = self._line + chunk.count(b"\n", 0, stray.start())
            text = chunk[max(stray.start() - 30, 0) : stray.start()].rpartition(b'"')[2]
            text += chunk[stray.start() : stray.start() + 30].partition(b'"')[0]
            raise InvalidInputError(
                f"line {line}: {text.decode(errors='replace')} has a backslash that JSON does not allow, as PyTorch "
                "writes in Windows paths: profile without with_stack=True, or replace the paths' backslashes with /"
            )


class _AttentionCalls:
    def __init__(self) -> None:
        self._threads: defaultdict[Any, tuple[array[float], array[float], list[Call]]] = defaultdict(
            lambda: (array("d"), array("d"), [])
        )
        self._known: dict[str, Call] = {}

    def add(self, event: Json) -> None:
        operator = operator_named(event.get("name", ""))
        arguments = event.get("args") or {}
        if not operator or not (arguments.get("Input Dims") or operator is ENGINE):
            return
        inputs = [arguments.get(name) for name in ("Input Dims", "Input type", "Concrete Inputs")]
        if (key := f"{operator.name}{inputs}") not in self._known:
            self._known[key] = call_of(operator, *inputs)
        starts, durations, calls = self._threads[event.get("pid"), event.get("tid")]
        starts.append(float(event["ts"]))
        durations.append(float(event.get("dur", 0)))
        calls.append(self._known[key])

    def outermost(self) -> Counter[Call]:
        """One call of SDPA appears again as each operator that it calls in turn."""
        counts: Counter[Call] = Counter()
        for starts, durations, calls in self._threads.values():
            busy_until = -float("inf")
            order = sorted(range(len(calls)), key=lambda each: (starts[each], -durations[each]))
            for index, following in zip_longest(order, order[1:]):
                end = starts[index] + durations[index]
                if calls[index] is ENGINE_CALL and following is not None and starts[following] < end:
                    continue  # the operator within it tells more
                if starts[index] + durations[index] / 2 >= busy_until:
                    busy_until = end
                    counts[calls[index]] += 1
        return counts


class _GpuWork:
    """Only what ran on the GPU counts. Operators and annotations span that same time again."""

    def __init__(self) -> None:
        self._indices: dict[str, int] = {}
        self._names, self._correlations = array("i"), array("q")
        self._starts, self._durations = array("d"), array("d")
        self._launch_correlations, self._launch_times = array("q"), array("d")
        self._host_steps: list[tuple[float, float, str]] = []
        self._gpu_steps: list[tuple[float, float, str]] = []

    def add(self, event: Json) -> None:
        kind, name = str(event.get("cat")).strip().lower(), event.get("name", "")
        if kind in _GPU_WORK:
            self._names.append(self._indices.setdefault(str(name), len(self._indices)))
            self._correlations.append(_correlation(event))
            self._starts.append(float(event["ts"]))
            self._durations.append(float(event["dur"]))
        elif kind in _LAUNCHES and (correlation := _correlation(event)) >= 0:
            self._launch_correlations.append(correlation)
            self._launch_times.append(float(event["ts"]))
        elif name.startswith(_STEP_PREFIX):
            steps = self._gpu_steps if kind == "gpu_user_annotation" else self._host_steps
            steps.append((float(event["ts"]), float(event["ts"]) + float(event["dur"]), name))

    def kernels(self) -> list[Kernel]:
        calls, times = [0] * len(self._indices), [0.0] * len(self._indices)
        for index, duration in zip(self._names, self._durations, strict=True):
            calls[index] += 1
            times[index] += duration
        return [Kernel(*kernel) for kernel in zip(self._indices, calls, times, strict=True)]

    def steps(self) -> list[Step]:
        """A kernel belongs to the step that launched it, though it may run during the next."""
        host_steps, gpu_steps = sorted(self._host_steps), sorted(self._gpu_steps)
        categories = [category_of(name) for name in self._indices]
        times: dict[str, defaultdict[str, float]] = {name: defaultdict(float) for *_, name in host_steps + gpu_steps}
        for index, start, duration, launched in zip(
            self._names, self._starts, self._durations, self._launched(), strict=True
        ):
            if launched is not None and host_steps:
                step = _step_at(host_steps, launched)
            else:
                step = _step_at(gpu_steps or host_steps, start)
            if step:
                times[step][categories[index]] += duration
        return [Step(name, dict(by_category)) for name, by_category in times.items() if by_category]

    def _launched(self) -> Iterator[float | None]:
        """When the host launched each kernel, where the trace tells."""
        order = array("q", sorted(range(len(self._launch_times)), key=self._launch_correlations.__getitem__))
        known = array("q", (self._launch_correlations[index] for index in order))
        for correlation in self._correlations:
            place = bisect.bisect_left(known, correlation)
            yield self._launch_times[order[place]] if place < len(known) and known[place] == correlation else None


def _correlation(event: Json) -> int:
    return int((event.get("args") or {}).get("correlation", -1))


def _step_at(steps: list[tuple[float, float, str]], time: float) -> str | None:
    place = bisect.bisect_right(steps, time, key=lambda step: step[0]) - 1
    return steps[place][2] if place >= 0 and time <= steps[place][1] else None
