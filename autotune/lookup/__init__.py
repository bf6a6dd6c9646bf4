"""Which config serves a problem on a GPU, and why. Imports neither torch nor Triton."""

from collections.abc import Iterator, Sequence
from typing import Any

from autotune.devices import Gpu, local_gpus, select_gpu
from autotune.lookup.catalog import Catalog, choices_in, first_choice
from autotune.lookup.choice import SOURCES, Choice, Source
from autotune.lookup.tiers import MAX_DISTANCE, Shelf
from autotune.lookup.toolchain import staleness, toolchain_of, triton_version
from autotune.ops import DEFAULT_OP, AnyOp, load_op
from autotune_kernels.errors import InvalidInputError

__all__ = [
    "MAX_DISTANCE",
    "SOURCES",
    "Choice",
    "Source",
    "best_config",
    "choices",
    "choices_in",
    "first_choice",
    "reload",
    "staleness",
    "toolchain_of",
    "triton_version",
]

_catalog = Catalog()


def choices(op: AnyOp, problem: Any, gpu: Gpu, also: Sequence[Shelf] = ()) -> Iterator[Choice]:
    """Every config worth trying, best first, from what this process has read. The caller takes one that fits."""
    return _catalog.choices(op, problem, gpu, also)


def reload() -> None:
    """The next lookup reads the database again. One that is under way finishes with what it had."""
    global _catalog
    _catalog = Catalog()


def best_config(*, gpu: str | int | None = None, op: str = DEFAULT_OP, **fields: Any) -> Choice:
    """The config that the dispatcher tries first for the problem with these fields.

    `gpu` is a local card's index or an architecture such as "sm86", and by default the first card. `op` is a built-in
    op's name, or your own kernel as "module:name".
    """
    loaded = load_op(op)
    problem = loaded.problem_from_json(fields)
    if gpu is None and not local_gpus():
        raise InvalidInputError('no NVIDIA GPU found: name an architecture, such as gpu="sm86"')
    selected = select_gpu(gpu)
    return first_choice(choices(loaded, problem, selected), loaded, problem, selected)
