"""The configs of a problem that is no step: which are legal, which are worth searching, and the defaults.

A config is a variant's name and its keys. A decode's also says whether it takes `stream_k`.
"""

import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from autotune_kernels.attention.estimate import estimate_cycles
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.registry import FALLBACK, VARIANTS
from autotune_kernels.attention.schedule.tiling import Schedule, Tiling, abreast, gains_from_stream_k, schedule_of
from autotune_kernels.attention.tiles import has_few_rows, is_chunk, query_rows
from autotune_kernels.attention.variant import Variant, has_choices
from autotune_kernels.op import Config, Resources
from autotune_kernels.runtime.targets import Target


def is_legal(problem: AttentionProblem, config: Mapping[str, Any], target: Target) -> bool:
    variant = VARIANTS.get(str(config.get("variant")))
    if variant is None or Schedule.SPLIT_KV not in variant.schedules:
        return False
    choices = {"variant": (variant.name,), **variant.choices(problem)}
    if _may_stream(problem, variant):
        choices["stream_k"] = (True, False)
    return has_choices(config, choices) and variant.can_run(problem, dict(config), target)


def space(problem: AttentionProblem, target: Target) -> list[Config]:
    """The first default, and one config for each other binary and grid."""
    distinct: dict[Hashable, Config] = {}
    # One sequence runs alike either way, and its winner also serves batches.
    streaming = (True, False) if problem.batch > 1 else (True,)
    default = default_configs(problem, target)[0]
    others = (
        _legal(problem, each, _searched(problem, each, default, target), streaming, target)
        for each in VARIANTS.values()
    )
    for config in itertools.chain([default], *others):
        shares = _tiling(problem, config, target).shares
        splits_in_vain = shares == 1 and config["splits_per_sm"] > 0 and problem.phase == "prefill"
        if not splits_in_vain or has_few_rows(problem) or not distinct:
            distinct.setdefault((_binary_key(problem, config), shares, config.get("persistent")), config)
    return list(distinct.values())


@functools.lru_cache(maxsize=256)
def default_configs(problem: AttentionProblem, target: Target) -> Sequence[Config]:
    """Few distinct binaries over all lengths, since an untuned call has to wait for the compiler."""
    configs: list[Config] = []
    streaming = (problem.batch == 1 or gains_from_stream_k(problem),)
    for variant in VARIANTS.values():
        own = _legal(problem, variant, variant.defaults(problem, target), streaming, target)
        configs += own if variant is FALLBACK else itertools.islice(own, 1)
    return configs


def compile_key(problem: AttentionProblem, config: Config) -> Hashable:
    # Test inputs come with lengths on the device unless they are a plain prompt.
    has_lengths = problem.phase == "decode" or problem.q_len < problem.seqlen or problem.min_seqlen is not None
    layout = (problem.group_size, problem.page_size, has_lengths and not problem.varlen, abreast(problem, config))
    return (*sorted(problem.kind().items()), *layout, _binary_key(problem, config))


def carries_over(config: Config, tuned: AttentionProblem, problem: AttentionProblem) -> bool:
    """Whether both are one kind of work. Rows that fit a tile wait for the memory, and a chunk needs its keys split."""
    return len({(query_rows(each) <= config["block_m"], is_chunk(each)) for each in (tuned, problem)}) == 1


def estimate(problem: AttentionProblem, config: Config, target: Target, resources: Resources) -> float:
    traits = VARIANTS[config["variant"]].traits(problem, config)
    return estimate_cycles(problem, config, target, resources, _tiling(problem, config, target), traits)


def kernels_of(config: Config) -> str:
    return str(config["variant"]) + ("" if config.get("stream_k", True) else " (split-KV)")


def _searched(problem: AttentionProblem, variant: Variant, default: Config, target: Target) -> Iterable[Config]:
    """The fallback reads a latent cache twice, so it is no match for a variant that reads it once."""
    is_outclassed = variant is FALLBACK and VARIANTS[default["variant"]].reads_latent_once
    return variant.defaults(problem, target) if is_outclassed else variant.space(problem, target)


def _may_stream(problem: AttentionProblem, variant: Variant) -> bool:
    return problem.phase == "decode" and Schedule.STREAM_K in variant.schedules


def _legal(
    problem: AttentionProblem, variant: Variant, configs: Iterable[Config], streaming: Sequence[bool], target: Target
) -> Iterator[Config]:
    schedules = [{"stream_k": each} for each in streaming] if _may_stream(problem, variant) else [{}]
    whole = ({"variant": variant.name, **config, **schedule} for config in configs for schedule in schedules)
    return (config for config in whole if is_legal(problem, config, target))


def _tiling(problem: AttentionProblem, config: Config, target: Target) -> Tiling:
    return Tiling.of(problem, config, target, VARIANTS[config["variant"]].row_run)


def _binary_key(problem: AttentionProblem, config: Config) -> Hashable:
    """The part of a config that the compiler sees."""
    of_the_grid = {
        "splits_per_sm": config["splits_per_sm"] > 0,
        "persistent": None,
        "fills_waves": None,
        "stream_k": None,
    }
    limit = VARIANTS[config["variant"]].register_limit(problem, config)
    return (*sorted((config | of_the_grid).items()), schedule_of(problem, config), limit)
