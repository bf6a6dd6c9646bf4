"""The seam between an op and the front end: the commands, the report and the service."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from types import MappingProxyType
from typing import Any, NamedTuple

from autotune.ops.loading import AnyOp, built_in_front
from autotune.ops.registry import BUILT_IN
from autotune_db import Winner
from autotune_db.folders import Files
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Config, Json
from autotune_kernels.runtime.targets import Target
from autotune_sweeps import Axes, Workload
from autotune_sweeps.expanding import count_calls
from autotune_sweeps.grid import Grid, Reading
from autotune_sweeps.profiles.summary import Kernel, Profile
from autotune_sweeps.readers.any_op import read_problems
from autotune_sweeps.schema import Schema

Filters = Mapping[str, Sequence[Json]]
"""A problem matches if, for each name, it has all the fields of one of the alternatives."""


class Flag(NamedTuple):
    metavar: str
    help: str


class Footprint(NamedTuple):
    """GPU memory that depends on a choice, such as a cache's on its format."""

    title: str
    choice: str
    sizes: Mapping[str, int]


class Advice(NamedTuple):
    """How to tune some of a profile's kernels."""

    title: str
    kernels: Sequence[Kernel]
    command: str
    remark: str = ""


class Export(NamedTuple):
    """Files that another program reads its configs from."""

    files: Files
    usage: str
    """How to make that program read them. `{folder}` stands for the folder."""
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Serving:
    """How a model is run: `--tp`, `--context` and `--engine`."""

    tp: int = 1
    context: int | None = None
    engine: str | None = None


class Front:
    """As it stands it serves any op. A built-in op overrides what it can do better."""

    flags: Mapping[str, Flag] = MappingProxyType({})
    """The fields that have a flag and a URL parameter of their own. `--set` reaches every field."""
    peers: Sequence[str] = ()
    """What `bench` can time beside the op."""
    usual_peers: Sequence[str] = ()
    contenders = "autotune.bench.contenders:Contenders"
    """The class that `bench` times it through. It is only named here, since it imports torch."""
    legend = ""
    """What tells the lines of a latency chart apart."""
    formats: Sequence[str] = ()
    """What `db export --format` can write its winners as."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.op = schema, schema.op

    def axes(self, flags: Mapping[str, str], settings: Iterable[str] = ()) -> Axes:
        """From the values of `flags`, and from settings such as `m=1,4k`."""
        given = defaultdict(list, {name: [text] for name, text in flags.items()})
        for setting in settings:
            name, _, values = (part.strip() for part in setting.partition("="))
            if not name or not values:
                raise InvalidInputError(f"--set takes a field and its values, such as m=1,8,64, not {setting!r}")
            given[name].append(values)
        return self.schema.axes({name: ",".join(texts) for name, texts in given.items()})

    def workload(self, sources: Sequence[str], axes: Axes, serving: Serving) -> Workload:
        """The axes replace the sources' own values. With no source, the op's own `problems` are the source."""
        own = Reading([Grid.point(fields) for fields in getattr(self.op, "problems", ()) or [{}]])
        for name, value in vars(serving).items():
            if not sources and value != getattr(Serving, name):
                raise InvalidInputError(f"--{name} goes with a model, and none is named")
        readings = {source: self.read(source, serving) for source in sources} or {"": own}
        calls = count_calls(readings, axes, lambda row, override: self.op.problem_from_json(row | override))
        return Workload.of(calls, readings)

    def read(self, source: str, serving: Serving) -> Reading:
        """One WORKLOAD. An op that can read a model does so here."""
        if serving != Serving():
            raise InvalidInputError(f"--tp, --context and --engine go with a model, and op {self.op.name} reads none")
        return read_problems(source, self.schema)

    def footprints(self, workload: Workload, serving: Serving) -> Iterable[Footprint]:
        """What `sweep --dry-run` shows beside the card's memory."""
        return ()

    def names_problems(self, axes: Axes) -> bool:
        """Whether the axes give whole problems, for `query` to look up, and do not just filter."""
        return bool(axes) and axes.keys() == set(getattr(self.op, "key", axes))

    def matches(self, problem: Any, filters: Filters) -> bool:
        fields = self.schema.fields(problem)

        def has(name: str, value: Any) -> bool:
            return bool(fields.get(name) == self.as_held_by(problem, name, value))

        return all(any(all(starmap(has, each.items())) for each in alternatives) for alternatives in filters.values())

    def as_held_by(self, problem: Any, name: str, value: Any) -> Any:
        """The form that this problem's field would have, had it been given the value."""
        return value

    def stored_forms(self, name: str, values: list[Any]) -> Mapping[str, list[Any]]:
        """For the database to narrow a listing: a match has one of these. None is a field that is left out."""
        return {name: [*values, *(each for each in (0, 1, False, True) if each in values), None]}

    def presets(self) -> Iterator[tuple[str, Sequence[Any]]]:
        """The workloads whose coverage the report shows."""
        if getattr(self.op, "problems", ()):
            yield "its own problems", self.workload((), {}, Serving()).problems

    def x_axis(self, problems: Sequence[Any]) -> str | None:
        """The size that latency is drawn against: the one with the most values."""
        values = defaultdict(set)
        for problem in problems:
            for name, size in self.schema.sizes(problem).items():
                values[name].add(size)
        return max(values, key=lambda name: len(values[name]), default=None)

    def curve(self, problem: Any, x_axis: str) -> tuple[str, str]:
        """The title of the chart that the problem is a point in, and the name of its line there."""
        others = (f"{name}={value}" for name, value in self.schema.fields(problem).items() if name != x_axis)
        return " ".join(others) or self.op.name, ""

    def samples(self, target: Target) -> Sequence[tuple[Any, Config]]:
        """Problems and configs that reach every variant, for `doctor` to compile."""
        return ()

    def advice(self, profile: Profile, file: str) -> Advice | None:
        """For `autotune profile`, which read that file: the kernels that do this op's work."""
        return None

    def export(self, format: str, winners: Sequence[tuple[Any, Winner]]) -> Export:
        """In one of its `formats`. `winners` has the preferred one of each problem and device, with that problem."""
        raise NotImplementedError


def front_of(op: AnyOp) -> Front:
    front: Front = built_in_front(op.name) if op.name in BUILT_IN else Front(Schema(op))
    return front


def built_in_flags() -> dict[str, tuple[str, Flag]]:
    """By field, the first op that has a flag for it, and that flag, with what it means to later ops."""
    flags: dict[str, tuple[str, Flag]] = {}
    for op in BUILT_IN:
        for name, flag in built_in_front(op).flags.items():
            first, own = flags.setdefault(name, (op, flag))
            if own.help != flag.help:
                flags[name] = first, own._replace(help=f"{own.help} For {op}: {flag.help}")
    return flags
