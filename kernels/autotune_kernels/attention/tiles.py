"""The shapes that a problem's tiles need, in any variant."""

from autotune_kernels.arithmetic import next_power_of_two
from autotune_kernels.attention.common.arguments import PAGE_RUN
from autotune_kernels.attention.problem import MAX_DECODE_Q_LEN, AttentionProblem
from autotune_kernels.quant.formats import KV_FORMATS, UNQUANTIZED


def query_rows(problem: AttentionProblem) -> int:
    """For each KV head. In a step, those of its short sequences."""
    has_chunks = problem.is_step and problem.q_len > MAX_DECODE_Q_LEN
    return problem.group_size * (1 if has_chunks else problem.q_len)


def has_few_rows(problem: AttentionProblem) -> bool:
    """So few that the problem is bound by memory."""
    return query_rows(problem) <= 32


def is_chunk(problem: AttentionProblem) -> bool:
    """Of a longer prompt, so that its tiles of rows are few, and all read about as many keys."""
    return problem.phase == "prefill" and problem.keys_read >= 4 * problem.q_len


def has_small_pages(problem: AttentionProblem) -> bool:
    """Or odd ones, for which each key needs its own entry of the block table."""
    return (problem.page_size or 0) % PAGE_RUN > 0


def needs_gathering(problem: AttentionProblem) -> bool:
    return problem.is_quantized or problem.page_size is not None


def plain_caches(problem: AttentionProblem) -> int:
    """How many of K and V are not quantized."""
    return (problem.k_quant, problem.v_quant).count(UNQUANTIZED)


def narrowest_tile(problem: AttentionProblem, kv_quant: str) -> int:
    """A matmul needs an inner size of 16 in each plane, or 32 in int8."""
    return 32 if problem.dtype == "int8" else 16 * KV_FORMATS[kv_quant].planes


def padded_width(dim: int, narrowest: int) -> int:
    return max(next_power_of_two(dim), narrowest)


def split_widths(dim: int, narrowest: int) -> tuple[int, int]:
    """Two tile widths that cover `dim` with less padding than one, such as 128 and 64 for 192; or one, and 0."""
    whole = padded_width(dim, narrowest)
    tail = padded_width(dim - whole // 2, narrowest)
    return (whole // 2, tail) if tail < whole // 2 else (whole, 0)


def tile_widths(problem: AttentionProblem) -> tuple[int, int]:
    """The channels of K and of V that a tile holds, padding included."""
    k_widths = split_widths(problem.head_dim, narrowest_tile(problem, problem.k_quant))
    return sum(k_widths), padded_width(problem.v_head_dim, narrowest_tile(problem, problem.v_quant))
