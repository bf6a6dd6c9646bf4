"""Whether one problem's winner suits another size. Close sizes can still need quite different tiles."""

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.schedule.tiling import Tiling, matmul_rows, may_leave_whole, uses_stream_k
from autotune_kernels.attention.space import default_configs, keeps_up_with_memory
from autotune_kernels.op import Config
from autotune_kernels.runtime.targets import Target

_TOO_WASTEFUL = 1.5
_TOO_PADDED = 1.05


def carries_over(config: Config, tuned: AttentionProblem, problem: AttentionProblem, target: Target) -> bool:
    """False where it would lose for a known cause, or wastes half as much again over the default as when it won."""
    if not keeps_up_with_memory(problem, config, target) or _pads_in_vain(config, problem, target):
        return False
    if _restarts_too_often(config, tuned, problem) or _divides_in_vain(config, problem, target):
        return False
    if _waits_too_long(config, tuned, problem, target):
        return False
    wastes = zip(_waste_over_default(config, problem, target), _waste_over_default(config, tuned, target), strict=True)
    return all(here < _TOO_WASTEFUL * max(there, 1) for here, there in wastes)


def _pads_in_vain(config: Config, problem: AttentionProblem, target: Target) -> bool:
    """Heads that are kept apart tie with packed ones at whole tiles, so such a win says nothing of other lengths."""
    own, packed = (Tiling.of(problem, each, target) for each in (config, {**config, "packs_heads": True}))
    return own.work_per_kv_head > _TOO_PADDED * packed.work_per_kv_head


def _restarts_too_often(config: Config, tuned: AttentionProblem, problem: AttentionProblem) -> bool:
    """A stream-K program drains its loads at each sequence, and with no second one its SM then idles."""
    is_alone = config["splits_per_sm"] == 1 and uses_stream_k(tuned, config) and uses_stream_k(problem, config)
    return is_alone and 2 * problem.keys_read < tuned.keys_read


def _waits_too_long(config: Config, tuned: AttentionProblem, problem: AttentionProblem, target: Target) -> bool:
    """One stage with no second program keeps up in a long batch only if that happens to fill the card evenly."""
    if _waits_alone(tuned, config, target):
        return uses_stream_k(tuned, config)
    return _waits_alone(problem, config, target)


def _waits_alone(problem: AttentionProblem, config: Config, target: Target) -> bool:
    """With one stage, a program loads less while it multiplies, and needs a second beside it to make up for that."""
    if not may_leave_whole(problem, config):
        return False
    return config["stages"] == 1 and Tiling.of(problem, config, target).programs <= target.multiprocessors


def _divides_in_vain(config: Config, problem: AttentionProblem, target: Target) -> bool:
    """Whether sequences stay whole turns on the exact batch and length, so a win elsewhere says nothing of it."""
    default = default_configs(problem, target)[0]
    own, defaults = (Tiling.of(problem, each, target).stays_whole for each in (config, default))
    return may_leave_whole(problem, default) and defaults and not own


def _waste_over_default(config: Config, problem: AttentionProblem, target: Target) -> list[float]:
    default = default_configs(problem, target)[0]
    pairs = zip(_waste(config, problem, target), _waste(default, problem, target), strict=True)
    return [own / defaults for own, defaults in pairs]


def _waste(config: Config, problem: AttentionProblem, target: Target) -> tuple[float, ...]:
    """Reads of each key, copies of it, rows multiplied with it, and SMs for each one that has work."""
    tiling = Tiling.of(problem, config, target)
    rows = tiling.work_per_kv_head * matmul_rows(config)
    return tiling.work_per_kv_head, 1 + config["staged"], rows, max(target.multiprocessors / tiling.programs, 1)
