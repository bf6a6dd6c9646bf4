"""The flags that name an op and its problems, written once for every command that takes them."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import typer

from autotune.capture.launch_file import read_launches
from autotune.capture.naming import is_pattern, matching
from autotune.cli.options import WORKLOAD_PANEL, AnyOpOption
from autotune.cli.output import print_note
from autotune.ops import BUILT_IN, DEFAULT_OP, AnyOp, load_op
from autotune.ops.front import Front, Serving, built_in_flags, front_of
from autotune.ops.loading import is_recorded
from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import Axes, Workload, preset_names
from autotune_sweeps.axes import parse_size

Command = Callable[..., Any]


@dataclass(frozen=True)
class Selection:
    """Nothing is imported or read until it is asked for: a user's op takes seconds to import."""

    named: str | None = None
    """What --op says."""
    flags: Mapping[str, str] = field(default_factory=dict)
    settings: Sequence[str] = ()
    sources: Sequence[str] = ()
    serving: Serving = field(default_factory=Serving)

    @property
    def reference(self) -> str:
        return DEFAULT_OP if self.named is None else self.named

    def by_op(self) -> list["Selection"]:
        """One for each kernel that the recordings hold launches of, and one for the rest of the workload."""
        if self.named is not None and not is_pattern(self.named):
            return [self]
        kernels, rest = [], []
        for source in self.sources:
            file, path = read_launches(source), os.path.abspath(os.path.expanduser(source))
            names = matching(file.kernels, self.named or "*")
            kernels += [replace(self, named=f"{path}:{name}", sources=()) for name in names]
            if file.has_default_op or not file.kernels:
                rest.append(source)
            elif file.cut_lines:
                print_note(f"{source}: left out what is cut short, as by a full disk: line {file.cut_lines[0]}")
        if self.named is not None and not kernels:
            raise InvalidInputError(
                f"{self.named!r} does not name an op: write module:name or file.py:name, or one of "
                f"{', '.join(BUILT_IN)}, or give a recording of that kernel's launches"
            )
        return kernels + [replace(self, sources=rest)] * (not kernels or bool(rest and self.named is None))

    @property
    def label(self) -> dict[str, str]:
        """What a row of JSON adds, where one command covers several kernels."""
        return {"op": self.op.name} if is_recorded(self.reference) else {}

    def axes_for(self, op: AnyOp) -> Axes:
        return front_of(op).axes(self.flags, self.settings)

    @property
    def op(self) -> AnyOp:
        return load_op(self.reference)

    @property
    def front(self) -> Front:
        return front_of(self.op)

    @property
    def names_workload(self) -> bool:
        return bool(self.sources) or self.serving != Serving()

    @functools.cached_property
    def axes(self) -> Axes:
        return self.axes_for(self.op)

    @functools.cached_property
    def workload(self) -> Workload:
        workload = self.front.workload(self.sources, self.axes, self.serving)
        for note in workload.notes:
            print_note(note)
        return workload


def loadable(selections: list[Selection]) -> list[Selection]:
    """Of several, one whose kernel cannot be imported is left out, with a note."""
    if len(selections) == 1:
        return selections
    found = []
    for selection in selections:
        try:
            _ = selection.workload
        except InvalidInputError as error:
            print_note(f"left out {selection.reference.rpartition(':')[2]}: {error}")
        else:
            found.append(selection)
    if not found:
        raise InvalidInputError("every kernel was left out")
    return found


def with_fields(command: Command) -> Command:
    """Turns a command's parameter `selection: Selection` into --op, --set and the built-in ops' flags."""
    return _with_parameters(command, _field_parameters())


def with_workload(command: Command) -> Command:
    """As `with_fields`, and adds WORKLOAD arguments, --tp and the like."""
    kinds = f"A preset ({', '.join(preset_names())}), a file, or a model's folder or id."
    sources = typer.Argument(metavar="WORKLOAD", help=kinds, show_default=False, autocompletion=preset_names)
    option = functools.partial(typer.Option, rich_help_panel=WORKLOAD_PANEL, show_default=False)
    tp = option("--tp", min=1, metavar="N", help="Take one of N tensor-parallel ranks' share.")
    context = option("--context", metavar="TOKENS", help="The longest sequence, such as 128k.")
    engine = option("--engine", metavar="vllm", help="Take the steps that this engine makes.")
    parameters = [
        _parameter("sources", Annotated[list[str] | None, sources]),
        _parameter("tp", Annotated[int, tp], default=1),
        _parameter("context", Annotated[str | None, context]),
        _parameter("engine", Annotated[str | None, engine]),
    ]
    return _with_parameters(command, parameters + _field_parameters())


def _selection(
    op: str | None,
    settings: list[str] | None,
    sources: list[str] | None = None,
    tp: int = 1,
    context: str | None = None,
    engine: str | None = None,
    **flags: list[str] | None,
) -> Selection:
    serving = Serving(tp, None if context is None else parse_size("--context", context), engine)
    given = {name: ",".join(texts) for name, texts in flags.items() if texts}
    return Selection(op, given, settings or (), sources or (), serving)


def _field_parameters() -> list[inspect.Parameter]:
    text = "Any field's values, such as m=1,8,64."
    settings = typer.Option("--set", metavar="FIELD=LIST", help=text, rich_help_panel=WORKLOAD_PANEL)
    parameters = [_parameter("op", AnyOpOption), _parameter("settings", Annotated[list[str] | None, settings])]
    for name, (op, flag) in built_in_flags().items():
        panel = f"Fields of {op} (each takes a comma list)"
        option = typer.Option(f"--{name.replace('_', '-')}", **flag._asdict(), rich_help_panel=panel)
        parameters.append(_parameter(name, Annotated[list[str] | None, option]))
    return parameters


def _parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _with_parameters(command: Command, added: list[inspect.Parameter]) -> Command:
    """Typer reads flags from a signature, so the wrapper gets one in which `added` stand for `selection`."""

    @functools.wraps(command)
    def wrapper(**values: Any) -> Any:
        selection = _selection(**{each.name: values.pop(each.name) for each in added})
        return command(**values, selection=selection)

    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own if each.name != "selection"] + added
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper
