"""What `query`, the service and the report show: the choice for a problem, or the stored winners that match."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from autotune.lookup.choice import Choice
from autotune.lookup.tiers import Tuned, choice_of, usable
from autotune.ops import AnyOp
from autotune.ops.front import Filters, front_of
from autotune_db import Device, Winner
from autotune_db.records import precedence
from autotune_kernels.op import Config, Json
from autotune_kernels.runtime.targets import Target

EVIDENCE = ("default_latency_us", "gain", "spread", "error", "shared_memory", "registers", "spill_bytes", "trials")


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
        if getattr(self.op, "is_one_of_many", False):
            answer["op"] = self.op.name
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
    front = front_of(op)
    for tuned in usable(op, sorted(winners, key=precedence)):
        if front.matches(tuned.problem, filters) and is_legal(op, tuned):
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
    return front_of(op).schema.fields(problem)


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
