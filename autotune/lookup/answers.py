"""What `query`, the service and the report show: the choice for a problem, or the stored winners that match."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

from autotune.lookup.choice import Choice
from autotune.lookup.tiers import Tuned, choice_of, usable
from autotune.ops import AnyOp
from autotune_db import Device, Winner
from autotune_db.records import precedence
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.step.mix import batch_bucket, q_len_bucket, seqlen_bucket
from autotune_kernels.op import Config, Json
from autotune_kernels.runtime.targets import Target

Filters = Mapping[str, Sequence[Json]]
"""A problem matches if, for each name, it has all the fields of one of the alternatives."""

EVIDENCE = ("default_latency_us", "gain", "spread", "error", "shared_memory", "registers", "spill_bytes", "trials")
_BUCKETS = {"batch": batch_bucket, "q_len": q_len_bucket, "seqlen": seqlen_bucket}


@dataclass(frozen=True)
class Answer:
    op: AnyOp
    problem: Any
    choice: Choice
    device: Device
    """The one that the config was tuned on, or for a default the one asked about."""

    @classmethod
    def of(cls, op: AnyOp, problem: Any, choice: Choice, asked: Device) -> "Answer":
        return cls(op, problem, choice, choice._winner.device if choice._winner else asked)

    @property
    def winner(self) -> Winner | None:
        return self.choice._winner

    def to_json(self, *, explain: bool = False, messages: bool = True) -> Json:
        choice, winner = self.choice, self.winner
        answer = {
            "problem": fields_of(self.op, self.problem),
            "config": choice.config,
            "source": choice.source,
            "stale": choice.stale,
            "latency_us": choice.latency_us,
            "device": self.device.label,
        }
        if not explain:
            return answer
        evidence = winner and {
            "problem": fields_of(self.op, self.op.problem_from_json(winner.problem)),
            "latency_us": winner.latency_us,
            **{name: getattr(winner, name) for name in EVIDENCE},
            "triton": winner.toolchain.triton,
            "date": winner.date.isoformat(timespec="seconds"),
            "message": winner.message.encode(errors="replace").decode() if messages else "",
        }
        return answer | {"reason": choice.reason, "evidence": evidence}


def list_winners(op: AnyOp, winners: Iterable[Winner], filters: Filters, *, is_shipped: bool = False) -> list[Answer]:
    return in_order(preferred(op, winners, filters, is_shipped=is_shipped))


def preferred(op: AnyOp, winners: Iterable[Winner], filters: Filters, *, is_shipped: bool = False) -> Iterable[Answer]:
    """For each matching problem and device, the winner that lookup prefers."""
    answers: dict[tuple[Device, Any], Answer] = {}
    for tuned in usable(op, sorted(winners, key=precedence)):
        if matches(op, tuned.problem, filters) and is_legal(op, tuned):
            device = tuned.winner.device
            choice = choice_of(op, tuned.problem, "measured" if device.is_card else "compiled", tuned, is_shipped)
            earlier = answers.get((device, tuned.problem))
            if earlier is None or (earlier.choice.stale and not choice.stale):
                answers[device, tuned.problem] = Answer(op, tuned.problem, choice, device)
    return answers.values()


def in_order(answers: Iterable[Answer]) -> list[Answer]:
    """Of device, then problem."""
    return sorted(answers, key=lambda answer: (answer.device, natural_order(answer.op.describe(answer.problem))))


def fields_of(op: AnyOp, problem: Any) -> Json:
    """Every field, defaults too."""
    return problem.all_fields() if isinstance(problem, AttentionProblem) else op.problem_to_json(problem)


def matches(op: AnyOp, problem: Any, filters: Filters) -> bool:
    fields, is_step = fields_of(op, problem), isinstance(problem, AttentionProblem) and problem.is_step

    def has(name: str, value: Any) -> bool:
        value = as_in_a_step(name, value) if is_step else value
        return bool(fields.get(name) == (list(value) if isinstance(value, tuple) else value))

    return all(any(all(starmap(has, each.items())) for each in alternatives) for alternatives in filters.values())


def as_in_a_step(name: str, value: Any) -> Any:
    """A step holds the buckets of its sizes."""
    return _BUCKETS[name](value) if name in _BUCKETS else value


def is_legal(op: AnyOp, tuned: Tuned) -> bool:
    """On the device that it was stored for, which it must also fit."""
    target = target_of(tuned.winner.device)
    if target is None or (tuned.winner.shared_memory or 0) > target.shared_memory:
        return False
    return op.is_legal(tuned.problem, tuned.winner.config, target)


def target_of(device: Device) -> Target | None:
    arch = re.match(r"sm([0-9]+)", device.arch)
    return Target(int(arch[1]), device.shared_memory, device.multiprocessors) if arch else None


def describe_config(config: Config) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


def natural_order(text: str) -> list[int | str]:
    """A sort key by which s512 comes before s4096."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", text))]
