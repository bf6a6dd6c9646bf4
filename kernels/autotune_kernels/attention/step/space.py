"""A step's configs. Each names a kernel for the short sequences and one for the long, with their tiles.

Either kernel alone is right for any lengths, so the other may be "none". `short_m` rows make the short kernel's tile,
and a sequence with no more rows for each KV head is short. `*_per_sm` is a kernel's programs for each SM.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from autotune_kernels.attention.common.arguments import PAGE_RUN
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import next_power_of_two, tile_widths
from autotune_kernels.attention.step.mix import MOST_DRAFTS
from autotune_kernels.op import Config, Resources
from autotune_kernels.quant.formats import KV_FORMATS, UNQUANTIZED
from autotune_kernels.runtime.targets import Target

STEP = "step"
NONE, PORTABLE, SWAP_AB, WARP_SPLIT, SM90 = "none", "portable", "swap_ab", "warp_split", "sm90"

_FEWEST_ROWS_TO_STAGE = 2048
_PER_SM = (1, 2, 3, 4, 6, 8, 12)
_TILE = {"m": (4, 8, 16, 32, 64, 128), "n": (16, 32, 64, 128), "warps": (1, 2, 4, 8), "stages": (1, 2, 3, 4)}
_DECODE = {"n": (16, 32, 64, 128), "stages": (1, 2, 3), "per_sm": _PER_SM}
_CHOICES: dict[str, dict[str, dict[str, Sequence[Any]]]] = {
    "short": {
        NONE: {},
        PORTABLE: {**_TILE, "per_sm": _PER_SM},
        SWAP_AB: {"m": (8, 16), "warps": (1, 2, 4), **_DECODE},
        WARP_SPLIT: {"m": (16,), "warps": (2, 4), **_DECODE},
    },
    "long": {
        NONE: {},
        PORTABLE: {**_TILE, "per_sm": _PER_SM},
        SM90: {"m": (64, 128), "n": (32, 64, 128), "stages": (2, 3, 4), "staged": (False, True)},
    },
}


def part(config: Mapping[str, Any], kind: str) -> Config:
    """The keys of the "short" or the "long" kernel, without their prefix."""
    own = {key.removeprefix(f"{kind}_"): value for key, value in config.items() if key.startswith(f"{kind}_")}
    return {"kernel": config.get(kind), **own}


def joined(short: Config, long: Config) -> Config:
    parts = {"short": short, "long": long}
    keys = {kind if key == "kernel" else f"{kind}_{key}": value for kind in parts for key, value in parts[kind].items()}
    return {"variant": STEP, **keys}


def kernels_of(config: Config) -> str:
    return f"{STEP} ({config.get('short')}, {config.get('long')})"


def is_legal(problem: AttentionProblem, config: Mapping[str, Any], target: Target) -> bool:
    short, long = part(config, "short"), part(config, "long")
    if config != joined(short, long) or short["kernel"] == long["kernel"] == NONE:
        return False
    # Alone, the short kernel reads a sequence's keys again for each tile of rows.
    if long["kernel"] == NONE and problem.q_len > MOST_DRAFTS:
        return False
    return _can_run(problem, "short", short, target) and _can_run(problem, "long", long, target)


def _can_run(problem: AttentionProblem, kind: str, kernel: Config, target: Target) -> bool:
    choices = _CHOICES[kind].get(str(kernel["kernel"]))
    if choices is None or kernel.keys() != {"kernel", *choices}:
        return False
    if not all(type(kernel[key]) is type(values[0]) and kernel[key] in values for key, values in choices.items()):
        return False
    if kernel["kernel"] in (NONE, PORTABLE):
        return True
    dims, plain_sides = {problem.head_dim, problem.v_head_dim}, (problem.k_quant, problem.v_quant).count(UNQUANTIZED)
    if kernel["kernel"] == SM90:
        suits_rows = (kernel["m"] == 64) == (problem.v_head_dim > 256)
        return target.capability == 90 and dims <= {64, 128, 256, 512} and plain_sides != 1 and suits_rows
    suits_dims = dims <= ({64, 128} if kernel["kernel"] == WARP_SPLIT else {64, 128, 256})
    return (
        suits_dims and plain_sides == (0 if kernel["warps"] == 1 else 2) and 16 <= kernel["n"] // kernel["warps"] <= 64
    )


@functools.lru_cache(maxsize=256)
def default_configs(problem: AttentionProblem, target: Target) -> Sequence[Config]:
    """The likely best, then plain Triton in ever smaller tiles."""
    best = _shorts(problem, target)[0], _longs(problem, target)[0]
    plain = _portable_shorts(problem)[0], _portable_longs(problem, target)[0]
    pairs = [best, *zip(_shrinking(plain[0]), _shrinking(plain[1]), strict=True)]
    return _distinct([_needed(problem, short, long) for short, long in pairs])


@functools.lru_cache(maxsize=256)
def space(problem: AttentionProblem, target: Target) -> Sequence[Config]:
    shorts, longs = _shorts(problem, target), _longs(problem, target)
    configs = [_needed(problem, short, long) for short, long in itertools.product(shorts, longs)]
    if problem.q_len <= MOST_DRAFTS and _short_rows(problem) > 16:  # either kernel may be the faster on drafts
        configs += [joined({"kernel": NONE}, long) for long in longs]
    return _distinct(configs)


def compile_key(problem: AttentionProblem, config: Config) -> Hashable:
    return (
        *sorted(problem.kind().items()),
        problem.heads,
        problem.kv_heads,
        problem.page_size,
        *sorted(config.items()),
    )


def estimate(problem: AttentionProblem, config: Config, target: Target, resources: Resources) -> float:
    """With no card to time on, the order of the space stands, unless a kernel spills."""
    configs = [*space(problem, target), config]
    return (1 + configs.index(config) / len(configs)) * (1 + resources.spill_bytes / 512)


def _distinct(configs: list[Config]) -> list[Config]:
    return list({str(config): config for config in configs}.values())


def _needed(problem: AttentionProblem, short: Config, long: Config) -> Config:
    """A kernel that is expected to have no work is left out."""
    if problem.q_len <= MOST_DRAFTS and _short_rows(problem) <= 2 * short["m"]:
        return joined(short, {"kernel": NONE})
    return joined({"kernel": NONE} if problem.batch == 1 else short, long)


def _short_rows(problem: AttentionProblem) -> int:
    return problem.group_size * (problem.q_len if problem.q_len <= MOST_DRAFTS else 1)


def _has_small_pages(problem: AttentionProblem) -> bool:
    """Or odd ones, for which each key needs its own entry of the block table."""
    return (problem.page_size or 0) % PAGE_RUN > 0


def _tiled(kernel: str, m: int, n: int, warps: int, stages: int, per_sm: int) -> Config:
    return {"kernel": kernel, "m": m, "n": n, "warps": warps, "stages": stages, "per_sm": per_sm}


def _shorts(problem: AttentionProblem, target: Target) -> list[Config]:
    """The likely best first. Plain Triton is among them only where it may win."""
    rows, width = _short_rows(problem), max(tile_widths(problem))
    candidates = _quantized_shorts(problem, rows, width) if problem.is_quantized else _plain_shorts(rows, width)
    gluon = [kernel for kernel in candidates if _can_run(problem, "short", kernel, target)]
    if gluon and rows <= gluon[0]["m"]:
        return gluon
    # Two tiles of rows read the keys twice, which only the narrowest formats make up for.
    portable, is_narrow = _portable_shorts(problem), KV_FORMATS[problem.v_quant].code_bits < 8
    return gluon[:1] + portable if is_narrow else portable + gluon[:1]


def _quantized_shorts(problem: AttentionProblem, rows: int, width: int) -> Iterator[Config]:
    m = 16 if rows > 8 and width <= 128 else 8  # a warp has registers for 16 rows of up to 128 channels
    has_fifth_bits = 5 in (KV_FORMATS[problem.k_quant].code_bits, KV_FORMATS[problem.v_quant].code_bits)
    n = min((8192 if m == 8 and not has_fifth_bits else 4096) // width, 64)
    tiles = [(n, 1, 1, 8), (n // 2, 1, 1, 12), (n // 2, 1, 2, 8)]
    if rows <= 2 * m:  # a page for each key takes registers too
        yield from (_tiled(SWAP_AB, m, *tile) for tile in (tiles[::-1] if _has_small_pages(problem) else tiles))


def _plain_shorts(rows: int, width: int) -> Iterator[Config]:
    n = 4096 // width
    if rows <= 16:
        yield from (_tiled(WARP_SPLIT, 16, *tile) for tile in ((n, 2, 2, 2), (n, 2, 2, 4)))
    if rows <= 8:
        yield from (_tiled(SWAP_AB, 8, *tile) for tile in ((64, 4, 1, 2), (2 * n, 2, 1, 4)))


def _portable_shorts(problem: AttentionProblem) -> list[Config]:
    m = min(max(next_power_of_two(_short_rows(problem)), 4), 64)
    n = min(next_power_of_two(max(8192 // max(tile_widths(problem)), 16)), 128)
    per_sm = 3 if problem.is_quantized and m <= 16 and n >= 32 else 2
    return [
        _tiled(PORTABLE, m, n, 4, 3, per_sm),
        _tiled(PORTABLE, m, max(n // 2, 16), 4, 3, 3),
        _tiled(PORTABLE, m, n, 4, 2, 2),
    ]


def _longs(problem: AttentionProblem, target: Target) -> list[Config]:
    """The likely best first."""
    width = max(tile_widths(problem))
    m, n = (128, 128) if width <= 128 else (128, 64) if width <= 256 else (64, 32)
    is_slow_to_read = problem.is_quantized or _has_small_pages(problem)
    may_stage = is_slow_to_read and problem.q_len * problem.group_size >= _FEWEST_ROWS_TO_STAGE
    staging = (True, False) if may_stage else (False,)
    candidates = [{"kernel": SM90, "m": m, "n": n, "stages": 2 + (width <= 64), "staged": each} for each in staging]
    return [kernel for kernel in candidates if _can_run(problem, "long", kernel, target)] or _portable_longs(
        problem, target
    )


def _portable_longs(problem: AttentionProblem, target: Target) -> list[Config]:
    width = max(tile_widths(problem))
    if width <= 128:
        tiles = [(64, 64, 4, 3, 2), (128, 64, 8, 3, 1), (128, 32, 4, 2, 2), (64, 32, 4, 2, 3)]
    elif width <= 256:
        tiles = [(64, 32, 4, 2, 2), (128, 32, 8, 2, 1), (64, 16, 4, 2, 2)]
    else:
        tiles = [(64 if target.shared_memory > 200_000 else 32, 32, 8, 2, 1), (32, 16, 8, 2, 1)]
    return [_tiled(PORTABLE, *tile) for tile in tiles]


def _shrinking(kernel: Config) -> Iterator[Config]:
    yield kernel
    for key, most in (("stages", 2), ("n", 32), ("m", 32), ("n", 16), ("m", 16), ("stages", 1)):
        yield (kernel := {**kernel, key: min(kernel[key], most)})
