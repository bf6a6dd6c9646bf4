"""`autotune query`: the config that a problem gets, or the stored winners that match."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer

from autotune.cli.options import DbOption
from autotune.cli.output import (
    JsonFlag,
    brief_config,
    print_csv,
    print_json_list,
    print_line,
    print_long_table,
    print_note,
    print_table,
)
from autotune.cli.selection import Selection, with_workload
from autotune.cli.stores import store_or_note
from autotune.devices import arch_named, select_gpus
from autotune.lookup import Choice, choices_in, first_choice
from autotune.lookup.answers import Answer, fields_of, in_order, list_winners
from autotune.lookup.listing import stored_answers
from autotune.ops import AnyOp
from autotune.tables import shipped_arches, shipped_winners
from autotune_db import Store, Winner
from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import Axes

_FALLBACKS_SHOWN = 3
_MAX_SORTED = 1000  # a longer listing is printed as it is read


@with_workload
def query(
    selection: Selection,
    gpu: Annotated[
        str | None, typer.Option(metavar="ARCH|INDEX|all", help="An architecture such as sm86, or local cards.")
    ] = None,
    explain: Annotated[bool, typer.Option("--explain", help="Give the reason and the evidence.")] = False,
    shipped: Annotated[bool, typer.Option("--shipped", help="List the shipped tables, not the database.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, and nothing else, on standard output.")] = False,
    as_json: JsonFlag = False,
    db: DbOption = None,
) -> None:
    """With --head-dim, and --mix or both --phase and --seqlen, show the config that the dispatcher tries first.

    With less, list the stored winners that match.
    """
    if as_csv and as_json:
        raise InvalidInputError("--csv and --json do not go together: give one")
    loaded, axes, store = selection.op, selection.axes, store_or_note(db)
    is_lookup = not shipped and (selection.names_workload or selection.front.names_problems(axes))
    problems = selection.workload.problems if is_lookup else []
    fallbacks: list[Iterator[Choice]] = []
    rest: Iterable[Answer] = ()
    if problems:
        answers = []
        for selected, problem in itertools.product(select_gpus(gpu), problems):
            choices = choices_in(store, loaded, problem, selected)
            answers.append(
                Answer.of(loaded, problem, first_choice(choices, loaded, problem, selected), selected.device)
            )
            fallbacks.append(choices)
    else:
        listing = _listing(store, loaded, axes, gpu, shipped)
        answers = list(itertools.islice(listing, _MAX_SORTED + 1))
        if len(answers) > _MAX_SORTED:
            rest = listing
        else:
            answers = in_order(answers)

    if as_json:
        print_json_list(answer.to_json(explain=explain) for answer in itertools.chain(answers, rest))
    elif as_csv:
        _print_csv(answers, rest, explain)
    elif not answers:
        others = "run `autotune sweep`, list the tables with --shipped, or give --phase, --head-dim and --seqlen"
        print_note("no shipped winner matches" if shipped else f"no winner in {store.name} matches: {others}")
    else:
        _print_table(answers, rest)
        if explain:
            listed = _listing(store, loaded, axes, gpu, shipped) if rest else answers
            for answer, later in itertools.zip_longest(listed, fallbacks):
                _explain(store, answer, later or iter(()))


def _listing(store: Store, op: AnyOp, axes: Axes, gpu: str | None, shipped: bool) -> Iterator[Answer]:
    """An architecture stands for all of its devices here."""
    arch = arch_named(gpu) if gpu and gpu.strip().lower().startswith("sm") else None
    devices = sorted({selected.device for selected in select_gpus(gpu)}) if gpu and not arch else []
    if shipped:
        winners = (winner for name in ([arch] if arch else shipped_arches()) for winner in shipped_winners(name))
        wanted = (w for w in winners if w.op == op.name and (not devices or w.device in devices))
        yield from list_winners(op, wanted, axes, is_shipped=True)
    elif devices:
        for device in devices:
            yield from stored_answers(store, op, axes, device=device)
    else:
        yield from stored_answers(store, op, axes, arch=arch)


def _print_table(answers: Sequence[Answer], rest: Iterable[Answer]) -> None:
    def row(answer: Answer) -> tuple[str, ...]:
        choice, winner = answer.choice, answer.winner
        is_timed = choice.latency_us is not None
        return (
            answer.op.describe(answer.problem),
            brief_config(choice.config),
            choice.source + " (stale)" * choice.stale,
            f"{choice.latency_us:,.1f}" if is_timed else "-",
            f"{winner.gain:.2f}x" if is_timed and winner and winner.gain else "-",
            f"{winner.shared_memory:,}" if winner and winner.shared_memory is not None else "-",
            answer.device.label,
        )

    figures = ("µs", "gain", "shared bytes")
    header, first = ("problem", "config", "source", *figures, "device"), list(map(row, answers))
    if rest:
        print_long_table(header, first, map(row, rest), numeric=figures)
    else:
        print_table(header, first, numeric=figures)


def _print_csv(answers: Sequence[Answer], rest: Iterable[Answer], explain: bool) -> None:
    def cell(value: Any) -> Any:
        return json.dumps(value) if isinstance(value, dict | list | bool) else value

    fields = list(dict.fromkeys(name for answer in answers for name in fields_of(answer.op, answer.problem)))
    others = ["config", "source", "stale", "latency_us", "device", *(("reason", "evidence") if explain else ())]
    rows = (answer.to_json(explain=explain) for answer in itertools.chain(answers, rest))
    print_csv(
        fields + others,
        ([*(cell(row["problem"].get(name)) for name in fields), *(cell(row[name]) for name in others)] for row in rows),
    )


def _explain(store: Store, answer: Answer, fallbacks: Iterator[Choice]) -> None:
    print_line(answer.op.describe(answer.problem), style="bold")
    print_line(f"  {answer.choice.source}: {answer.choice.reason}")
    if winner := answer.winner:
        print_line(f"  evidence: {', '.join(_evidence(winner))}")
        for other in store.runners_up(winner, _FALLBACKS_SHOWN):
            latency = f" ({other.latency_us:,.1f} µs)" if other.latency_us else ""
            print_line(f"  runner-up: {brief_config(other.config)}{latency}")
    for choice in itertools.islice(fallbacks, _FALLBACKS_SHOWN):
        print_line(f"  if that does not fit: {brief_config(choice.config)} ({choice.source})")


def _evidence(winner: Winner) -> Iterator[str]:
    facts = (
        ("the best of {} configs", winner.trials or None),
        ("spread {:.1%}", winner.spread),
        ("the default takes {:,.1f} µs", winner.default_latency_us),
        ("error {:.2g}", winner.error),
        ("{} registers", winner.registers),
        ("{} bytes spilled", winner.spill_bytes),
        ("Triton {}", winner.toolchain.triton),
        ("{:%Y-%m-%d}", winner.date),
        ("{}", winner.message or None),
    )
    return (form.format(value) for form, value in facts if value is not None)
