"""`autotune query`: the config that a problem gets, or the stored winners that match."""

import itertools
from collections.abc import Container, Iterable, Iterator
from typing import Annotated, Any, NamedTuple

import typer

from autotune.capture.launch_file import read_launches
from autotune.capture.naming import is_pattern, matching
from autotune.capture.stored import StoredOp, stored_ops, with_axes
from autotune.cards import card_named, is_called
from autotune.cli.options import DbOption, gpu_option
from autotune.cli.output import (
    JsonFlag,
    counted,
    print_json_list,
    print_note,
)
from autotune.cli.query_display import explain_answer, print_answers, print_answers_csv
from autotune.cli.selection import Selection, with_workload
from autotune.cli.stores import store_or_note
from autotune.devices import Gpu, arch_named, local_gpus, select_gpus
from autotune.lookup import Choice, choices_in, first_choice
from autotune.lookup.answers import Answer, in_order, list_winners, target_of
from autotune.lookup.listing import stored_answers
from autotune.ops import AnyOp
from autotune.ops.front import Serving, front_of
from autotune.ops.loading import is_recorded
from autotune.tables import shipped_arches, shipped_winners
from autotune_db import Store
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.runtime.targets import target_named
from autotune_sweeps import Axes

_MAX_SORTED = 1000  # a longer listing is printed as it is read


class _Subject(NamedTuple):
    op: AnyOp
    axes: Axes
    problems: list[Any]
    """To look up. With none, winners are listed."""
    among: Container[Any] | None = None
    """The problems that a listing is limited to."""


@with_workload
def query(
    selection: Selection,
    gpu: Annotated[str | None, gpu_option("A card, its index, all, or an architecture.")] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Give the reason and the evidence.")] = False,
    shipped: Annotated[bool, typer.Option("--shipped", help="List the shipped tables, not the database.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, and nothing else, on standard output.")] = False,
    as_json: JsonFlag = False,
    db: DbOption = None,
) -> None:
    """Show the config that the dispatcher tries first for each problem of a WORKLOAD, or of the fields given.

    Where the fields make no whole problem, list the stored winners that match.
    """
    if as_csv and as_json:
        raise InvalidInputError("--csv and --json do not go together: give one")
    store = store_or_note(db)
    subjects = _subjects(selection, store, shipped)
    problems = [(each.op, problem) for each in subjects for problem in each.problems]
    fallbacks: list[Iterator[Choice]] = []
    rest: Iterable[Answer] = ()
    if problems:
        answers = []
        for selected, (op, problem) in itertools.product(_gpus(store, problems[0][0], gpu), problems):
            choices = choices_in(store, op, problem, selected)
            try:
                answers.append(Answer.of(op, problem, first_choice(choices, op, problem, selected), selected.device))
            except UnsupportedError:
                if not isinstance(op, StoredOp):
                    raise
                print_note(f"nothing is stored near {op.describe(problem)}: it runs on its first config that fits")
            else:
                fallbacks.append(choices)
    else:
        listing = _listing(store, subjects, gpu, shipped)
        answers = list(itertools.islice(listing, _MAX_SORTED + 1))
        if len(answers) > _MAX_SORTED:
            rest = listing
        else:
            answers = in_order(answers)

    if as_json:
        print_json_list(answer.to_json(explain=explain) for answer in itertools.chain(answers, rest))
    elif as_csv:
        print_answers_csv(answers, rest, explain)
    elif answers:
        print_answers(answers, rest)
        if explain:
            listed = _listing(store, subjects, gpu, shipped) if rest else answers
            for answer, later in itertools.zip_longest(listed, fallbacks):
                explain_answer(store, answer, later or iter(()))
    if shipped and not answers:
        print_note("no shipped winner matches")
    elif not (shipped or problems):
        _mention_shipped(store, subjects, gpu, explain, has_own=bool(answers), may_list=not (as_json or as_csv))
        if selection.named is None and (others := matching(store.ops(), "*")):
            print_note(f"the database also has winners of {counted(len(others), 'kernel')}: list them with --op '*'")


def _subjects(selection: Selection, store: Store, shipped: bool) -> list[_Subject]:
    """A kernel that is named as it is stored, or by a recording, is not imported."""
    if is_pattern(selection.reference) and not selection.sources:
        found = with_axes(stored_ops(store, selection.reference), selection.axes_for)
        return [_Subject(op, axes, [] if found.keys() - {op} else _named(op, axes)) for op, axes in found.items()]
    subjects = []
    for each in selection.by_op():
        if each.named != selection.named and is_recorded(each.reference):
            path, _, name = each.reference.rpartition(":")
            recorded = [entry.problem for entry in read_launches(path).kernels[name]]
            op: Any = StoredOp.like(name, recorded[0], store)
            problems = [*dict.fromkeys(map(op.problem_from_json, recorded))]
            subjects.append(_Subject(op, {}, [] if shipped else problems))
        elif shipped:
            subjects.append(_Subject(each.op, each.axes, [], each.workload.weights if each.names_workload else None))
        else:
            is_lookup = each.names_workload or each.front.names_problems(each.axes)
            subjects.append(_Subject(each.op, each.axes, each.workload.problems if is_lookup else []))
    return subjects


def _named(op: AnyOp, axes: Axes) -> list[Any]:
    front = front_of(op)
    return front.workload((), axes, Serving()).problems if front.names_problems(axes) else []


def _mention_shipped(
    store: Store, subjects: list[_Subject], gpu: str | None, explain: bool, *, has_own: bool, may_list: bool
) -> None:
    """They serve wherever the database has nothing. A program that asked for the database's winners gets only those."""
    here = gpu or next((each.device.arch for each in local_gpus()), None)
    answers = in_order(_listing(store, subjects, here, shipped=True))
    lack = f"no winner in {store.name} matches"
    if answers and (has_own or not may_list or not here):
        count = f"{counted(len(answers), 'shipped winner')} can serve: list them with --shipped"
        print_note(f"beside these, {count}" if has_own else f"{lack}, but {count}")
    elif answers:
        print_answers(answers, ())
        for answer in answers if explain else ():
            explain_answer(store, answer, iter(()))
        print_note(f"these are from the shipped tables, since {lack}: `autotune sweep` tunes your own")
    elif not has_own:
        print_note(f"{lack}: run `autotune sweep`, or name a WORKLOAD or a whole problem to see what it is served")


def _gpus(store: Store, op: AnyOp, spec: str | None) -> list[Gpu]:
    """A card that is not here is known by the results that are stored for it."""
    gpus = select_gpus(spec)
    if spec and card_named(spec) and not is_called(gpus[0].device.name, spec):
        arch = gpus[0].target.arch
        known = {*store.devices(arch=arch, op=op.name), *(winner.device for winner in shipped_winners(arch))}
        for device in sorted(known, key=lambda device: (len(device.name), device)):
            if is_called(device.name, spec) and (target := target_of(device)):
                return [Gpu(device, target)]
        return [Gpu.compile_only(target_named(arch))]
    return gpus


def _listing(store: Store, subjects: list[_Subject], gpu: str | None, shipped: bool) -> Iterator[Answer]:
    return (answer for subject in subjects for answer in _winners_of(store, subject, gpu, shipped))


def _winners_of(store: Store, subject: _Subject, gpu: str | None, shipped: bool) -> Iterator[Answer]:
    """An architecture, or a card's name, stands for all of that architecture's devices here."""
    op, axes = subject.op, subject.axes
    arch = arch_named(gpu) if gpu and (gpu.strip().lower().startswith("sm") or card_named(gpu)) else None
    devices = sorted({selected.device for selected in select_gpus(gpu)}) if gpu and not arch else []
    if shipped:
        winners = (winner for name in ([arch] if arch else shipped_arches()) for winner in shipped_winners(name))
        wanted = (w for w in winners if w.op == op.name and (not devices or w.device in devices))
        answers = list_winners(op, wanted, axes, is_shipped=True)
        yield from (each for each in answers if subject.among is None or each.problem in subject.among)
    elif devices:
        for device in devices:
            yield from stored_answers(store, op, axes, device=device)
    else:
        yield from stored_answers(store, op, axes, arch=arch)
