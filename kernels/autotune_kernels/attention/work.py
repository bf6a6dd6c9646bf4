"""The least work that solves a problem, from which TFLOP/s and GB/s are reported."""

from autotune_kernels.attention.problem import MAX_SIZE, UNBOUNDED, AttentionProblem
from autotune_kernels.quant.formats import KV_FORMATS


def _triangle(rows: int, last: int) -> int:
    """last + (last - 1) + ..., over at most `rows` positive terms."""
    terms = max(min(rows, last), 0)
    return terms * (2 * last - terms + 1) // 2


def pairs_seen(problem: AttentionProblem, q_len: int = 0, seqlen: int = 0) -> int:
    """The (query, key) pairs that the mask leaves in one head of one sequence, by default a full-length one."""
    q_len, seqlen = q_len or problem.q_len, seqlen or problem.seqlen
    left, right = problem.reach
    pairs = q_len * seqlen
    if right != UNBOUNDED:
        pairs -= _triangle(seqlen, q_len - 1 - right)
    if left != UNBOUNDED:
        pairs -= _triangle(q_len, seqlen - 1 - left)
    return pairs


def _lengths(problem: AttentionProblem) -> list[tuple[int, int]]:
    """(queries, keys) of sequences that stand for the batch: a full one, and the others spread evenly."""
    if problem.is_step:
        return [(queries, keys) for queries, keys in problem.sequences if queries]
    shortest, others = problem.min_seqlen or problem.seqlen, min(problem.batch - 1, 255)
    keys = [
        problem.seqlen,
        *(round(shortest + (problem.seqlen - shortest) * (n + 0.5) / others) for n in range(others)),
    ]
    is_ragged = problem.varlen and problem.q_len <= problem.seqlen
    return [(min(problem.q_len, count) if is_ragged else problem.q_len, count) for count in keys]


def _for_the_batch(problem: AttentionProblem, amounts: list[int]) -> int:
    """From an amount for each of `_lengths`."""
    return sum(amounts) if problem.is_step else sum(amounts) * problem.batch // len(amounts)


def flops(problem: AttentionProblem) -> int:
    problem = problem.gathered
    pairs = _for_the_batch(problem, [pairs_seen(problem, q_len, seqlen) for q_len, seqlen in _lengths(problem)])
    return 2 * pairs * problem.heads * (problem.head_dim + problem.v_head_dim)


def bytes_moved(problem: AttentionProblem) -> int:
    """Q, the keys and values that any query sees, and the output, each once."""
    problem = problem.gathered
    token_bytes = 2 * problem.heads * (problem.head_dim + problem.v_head_dim)
    key_bytes = problem.kv_heads * (
        KV_FORMATS[problem.k_quant].row_bytes(problem.head_dim)
        + KV_FORMATS[problem.v_quant].row_bytes(0 if problem.latent else problem.v_head_dim)
    )
    left = MAX_SIZE if problem.reach[0] == UNBOUNDED else problem.reach[0]
    moved = [q_len * token_bytes + min(seqlen, q_len + left) * key_bytes for q_len, seqlen in _lengths(problem)]
    return _for_the_batch(problem, moved) // (2 if problem.dtype == "int8" else 1)
