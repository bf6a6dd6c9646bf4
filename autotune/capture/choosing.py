"""The configs that may serve a call, best first."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from autotune import lookup
from autotune.capture import sketches
from autotune.capture.calls import Call
from autotune.capture.keyed import Problem
from autotune.capture.op import Configs, KernelOp
from autotune.devices import Gpu
from autotune.lookup.tiers import Shelf
from autotune_db import Snapshot, Winner, canonical
from autotune_kernels.errors import InvalidInputError


def choices(
    op: KernelOp, call: Call, problem: Problem, gpu: Gpu, listed: Configs, latest: Iterable[Winner] = ()
) -> Iterator[tuple[lookup.Choice, Any]]:
    """Each with its `triton.Config`. `latest` are winners that this process has found since it read the database."""
    stored = lookup.choices(op, problem, gpu, also=[Shelf(Snapshot.of(latest), is_shipped=False)])  # type: ignore[arg-type]
    untried = dict(listed)
    for choice in itertools.takewhile(lambda choice: choice.source != "default", stored):
        name = canonical(choice.config)
        if config := untried.pop(name, None) or (
            _was_checked(op, choice, call) and op.unlisted(call, listed).get(name)
        ):
            yield choice, config
    for name, config in untried.items():
        yield lookup.Choice(json.loads(name), "default", False, None, ""), config


def _was_checked(op: KernelOp, choice: lookup.Choice, call: Call) -> bool:
    """An author may have left a config out for being wrong. So it serves only the code that a sweep has checked."""
    winner = choice._winner
    if choice.source != "measured" or choice.stale or not (winner and winner.launch):
        return False
    try:
        return op.constants_of(sketches.rebuild(json.loads(winner.launch), "meta")) == op.constants_of(call)
    except (InvalidInputError, ValueError):
        return False
