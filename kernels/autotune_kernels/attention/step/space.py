"""A step's configs. Each names a variant for the `short` sequences and one for the `long`, with their keys prefixed so.

Either alone is right for any lengths, so the other may be "none". A sequence is short if its rows for each KV head fit
the short variant's tile.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from autotune_kernels.attention.problem import MAX_DECODE_Q_LEN, AttentionProblem
from autotune_kernels.attention.registry import FALLBACK, VARIANTS
from autotune_kernels.attention.schedule.tiling import Schedule
from autotune_kernels.attention.tiles import has_small_pages, query_rows
from autotune_kernels.attention.variant import Part, has_choices
from autotune_kernels.op import Config, Resources
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.runtime.targets import Target

STEP, NONE = "step", "none"
_SCHEDULES = {"short": Schedule.STREAM_K, "long": Schedule.CLAIMS}
_NARROWEST_OPERAND = 8


def parts_of(config: Mapping[str, Any]) -> tuple[Part | None, Part | None]:
    """The short and the long variant, each with its own keys."""

    def part(kind: str) -> Part | None:
        variant, prefix = VARIANTS.get(str(config.get(kind))), f"{kind}_"
        own = {key.removeprefix(prefix): config[key] for key in config if key.startswith(prefix)}
        return None if variant is None else (variant, own)

    return part("short"), part("long")


def joined(short: Part | None, long: Part | None) -> Config:
    config: Config = {"variant": STEP}
    for kind, part in zip(_SCHEDULES, (short, long), strict=True):
        config[kind] = part[0].name if part else NONE
        config |= {f"{kind}_{key}": value for key, value in part[1].items()} if part else {}
    return config


def kernels_of(config: Config) -> str:
    return f"{STEP} ({config.get('short')}, {config.get('long')})"


def is_legal(problem: AttentionProblem, config: Mapping[str, Any], target: Target) -> bool:
    short, long = parts = parts_of(config)
    # Alone, the short kernel would read a chunk's keys again for each few rows.
    if config != joined(short, long) or not (long or (short and problem.q_len <= MAX_DECODE_Q_LEN)):
        return False
    return all(_can_run(problem, part, kind, target) for kind, part in zip(_SCHEDULES, parts, strict=True) if part)


@functools.lru_cache(maxsize=256)
def default_configs(problem: AttentionProblem, target: Target) -> Sequence[Config]:
    """The likely best, then the last variant in ever smaller tiles."""
    best = _shorts(problem, target)[0], _longs(problem, target)[0]
    plain = (_shrinking(_parts(problem, kind, target)[1][0]) for kind in _SCHEDULES)
    return _distinct([_needed(problem, short, long) for short, long in (best, *zip(*plain, strict=True))])


@functools.lru_cache(maxsize=256)
def space(problem: AttentionProblem, target: Target) -> Sequence[Config]:
    shorts, longs = _shorts(problem, target), _longs(problem, target)
    configs = [_needed(problem, short, long) for short, long in itertools.product(shorts, longs)]
    if problem.q_len <= MAX_DECODE_Q_LEN and query_rows(problem) > 16:  # either kernel may be the faster on drafts
        configs += [joined(None, long) for long in longs]
    return _distinct(configs)


def compile_key(problem: AttentionProblem, config: Config) -> Hashable:
    layout = (problem.heads, problem.kv_heads, problem.page_size, problem.latent and query_rows(problem))
    return (*sorted(problem.kind().items()), *layout, *sorted(config.items()))


def carries_over(config: Config, tuned: AttentionProblem, problem: AttentionProblem) -> bool:
    """Whether both give its kernels the same kinds of work, and this one leaves no more of a tile empty."""
    block_m = config.get("short_block_m", 0)

    def work_of(step: AttentionProblem) -> tuple[bool, ...]:
        has_chunks = step.q_len > MAX_DECODE_Q_LEN
        return has_chunks, has_chunks and step.batch == 1, has_small_pages(step), query_rows(step) <= block_m

    is_too_tall = 2 * max(query_rows(problem), _NARROWEST_OPERAND) <= block_m < 2 * query_rows(tuned)
    return work_of(tuned) == work_of(problem) and not is_too_tall


def estimate(problem: AttentionProblem, config: Config, target: Target, resources: Resources) -> float:
    """With no card to time on, the order of the space stands, unless a kernel spills."""
    configs = [*space(problem, target), config]
    return (1 + configs.index(config) / len(configs)) * (1 + resources.spill_bytes / 512)


def _can_run(problem: AttentionProblem, part: Part, kind: str, target: Target) -> bool:
    variant, config = part
    is_known = _SCHEDULES[kind] in variant.schedules and has_choices(config, variant.choices(problem))
    return is_known and variant.can_run(problem, config, target)


def _distinct(configs: list[Config]) -> list[Config]:
    return list({str(config): config for config in configs}.values())


def _needed(problem: AttentionProblem, short: Part, long: Part) -> Config:
    """A kernel that is expected to have no work is left out."""
    if problem.q_len <= MAX_DECODE_Q_LEN and (problem.latent or query_rows(problem) <= 2 * short[1]["block_m"]):
        return joined(short, None)
    return joined(None if problem.batch == 1 else short, long)


def _parts(problem: AttentionProblem, kind: str, target: Target) -> tuple[list[Part], list[Part]]:
    """The other variants' offers, and the last one's."""
    offers = [
        (each, config) for each in VARIANTS.values() for config in each.step_configs(problem, _SCHEDULES[kind], target)
    ]
    legal = [part for part in offers if _can_run(problem, part, kind, target)]
    return [part for part in legal if part[0] is not FALLBACK], [part for part in legal if part[0] is FALLBACK]


def _shorts(problem: AttentionProblem, target: Target) -> list[Part]:
    """The likely best first. The last variant is among them only where it may win."""
    special, plain = _parts(problem, "short", target)
    if special and (problem.latent or query_rows(problem) <= special[0][1]["block_m"]):
        return special
    # Two tiles of rows read the keys twice, which only the narrowest formats make up for.
    return special[:1] + plain if KV_FORMATS[problem.v_quant].code_bits < 8 else plain + special[:1]


def _longs(problem: AttentionProblem, target: Target) -> list[Part]:
    special, plain = _parts(problem, "long", target)
    return special or plain


def _shrinking(part: Part) -> Iterator[Part]:
    yield part
    variant, config = part
    for key, most in (("stages", 2), ("block_n", 32), ("block_m", 32), ("block_n", 16), ("block_m", 16), ("stages", 1)):
        yield variant, (config := {**config, key: min(config[key], most)})
