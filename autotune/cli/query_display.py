"""What `autotune query` prints: a table, CSV, and the reasons."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from autotune.cli.output import (
    print_csv,
    print_line,
    print_long_table,
    print_table,
)
from autotune.lookup import Choice
from autotune.lookup.answers import Answer, fields_of
from autotune.ops.configs import brief_config
from autotune_db import Store, Winner

_FALLBACKS_SHOWN = 3


def print_answers(answers: Sequence[Answer], rest: Iterable[Answer]) -> None:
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

    figures = ("µs", "vs default", "shared bytes")
    header, first = ("problem", "config", "source", *figures, "device"), list(map(row, answers))
    if rest:
        print_long_table(header, first, map(row, rest), numeric=figures)
    else:
        print_table(header, first, numeric=figures)


def print_answers_csv(answers: Sequence[Answer], rest: Iterable[Answer], explain: bool) -> None:
    def cell(value: Any) -> Any:
        return json.dumps(value) if isinstance(value, dict | list | bool) else value

    fields = list(dict.fromkeys(name for answer in answers for name in fields_of(answer.op, answer.problem)))
    others = ["config", "source", "stale", "latency_us", "device", *(("reason", "evidence") if explain else ())]
    others += ["op"] * any("op" in answer.to_json() for answer in answers)
    rows = (answer.to_json(explain=explain) for answer in itertools.chain(answers, rest))
    print_csv(
        fields + others,
        (
            [*(cell(row["problem"].get(name)) for name in fields), *(cell(row.get(name)) for name in others)]
            for row in rows
        ),
    )


def explain_answer(store: Store, answer: Answer, fallbacks: Iterator[Choice]) -> None:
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
