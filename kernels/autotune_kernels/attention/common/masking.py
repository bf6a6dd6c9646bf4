"""Which keys a query sees, and what is added to its scores."""

import triton
import triton.language as tl

from autotune_kernels.attention.common.addressing import divide, row_offsets, tile_pointers
from autotune_kernels.attention.common.arguments import ScoreTerms, Sequence
from autotune_kernels.runtime.numerics import LOG2_E, LOWEST, tanh


@triton.jit
def visible_keys(
    sequence: Sequence, token: tl.tensor, window_left: tl.tensor, window_right: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys [begin, end) that a query token, or each of a vector of them, sees. Both rise with the token."""
    position = token + sequence.diagonal
    begin, end = position * 0, position * 0 + sequence.k_len
    if SPEC.left_bounded:
        begin = tl.maximum(position - window_left, 0)
    if SPEC.right_bounded:
        end = tl.minimum(end, position + window_right + 1)
    return begin, end


@triton.jit
def key_tiles(
    sequence: Sequence,
    first_token: tl.tensor,
    last_token: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    BLOCK_N: tl.constexpr,
    SPEC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The keys [begin, end) that this program takes for a run of queries, and the whole tiles of them that all see.

    Tiles count from `begin`, so nothing before a window is read. The splits on grid axis 1 share the real length.
    """
    begin, shared_end = visible_keys(sequence, first_token, window_left, window_right, SPEC)
    shared_begin, end = visible_keys(sequence, last_token, window_left, window_right, SPEC)

    if SPEC.may_split:
        split = tl.program_id(1)
        share, left_over = divide(tl.cdiv(tl.maximum(end - begin, 0), BLOCK_N), tl.num_programs(1))
        begin += (split * share + tl.minimum(split, left_over)) * BLOCK_N
        end = tl.minimum(end, begin + (share + (split < left_over).to(tl.int32)) * BLOCK_N)

    clear_begin = begin + tl.cdiv(tl.maximum(shared_begin - begin, 0), BLOCK_N) * BLOCK_N
    clear_end = clear_begin + tl.maximum(tl.minimum(shared_end, end) - clear_begin, 0) // BLOCK_N * BLOCK_N
    return begin, end, clear_begin, clear_end


@triton.jit
def hide_unseen(
    scores: tl.tensor, columns: tl.tensor, row_begin: tl.tensor, row_end: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """Sets scores to -inf outside each row's columns [row_begin, row_end)."""
    # On tensor cores a thread's columns share these two bits. Moved to the row's side, they leave constants to compare.
    by_thread, by_register = (columns & 6)[None, :], (columns & ~6)[None, :]
    seen = by_register < row_end[:, None] - by_thread
    if SPEC.left_bounded:
        seen &= by_register >= row_begin[:, None] - by_thread
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def apply_score_terms(
    scores: tl.tensor,
    terms: ScoreTerms,
    sequence: Sequence,
    tokens: tl.tensor,
    heads: tl.tensor,
    keys: tl.tensor,
) -> tl.tensor:
    """Softcap, then ALiBi or a mask, on scaled [rows, keys] scores in base-2 units."""
    if terms.softcap is not None:
        cap = terms.softcap * LOG2_E
        scores = cap * tanh(scores * (1 / cap))
    if terms.alibi_slopes is not None:
        slopes = tl.load(terms.alibi_slopes.data + row_offsets(terms.alibi_slopes, sequence.batch, 0, heads))
        distance = tl.abs((tokens + sequence.diagonal)[:, None] - keys[None, :])
        scores -= (slopes * LOG2_E)[:, None] * distance.to(tl.float32)
    if terms.mask is not None:
        pointers = tile_pointers(terms.mask, row_offsets(terms.mask, sequence.batch, tokens, heads), keys)
        mask = tl.load(pointers, (tokens < sequence.q_len)[:, None] & (keys < sequence.k_len)[None, :], 0)
        if mask.dtype.is_floating():
            # A finite mask stays finite: a row that is all the lowest float averages the values, as in PyTorch.
            mask = mask.to(tl.float32)
            biased = scores + tl.maximum(mask, LOWEST / 2) * LOG2_E
            scores = tl.where(mask == float("-inf"), float("-inf"), biased)
        else:
            scores = tl.where(mask != 0, scores, float("-inf"))
    return scores
