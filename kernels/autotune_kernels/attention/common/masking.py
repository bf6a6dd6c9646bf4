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
def start_of_run(sequence: Sequence, key: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.page_run > 1 and SPEC.left_bounded:
        key -= (sequence.k_start + key) & SPEC.page_run - 1
    return key


@triton.jit
def key_tiles(
    sequence: Sequence, tokens: tl.tuple, piece: tl.tuple, sizes: tl.tuple, BLOCK_N: tl.constexpr, SPEC: tl.constexpr
) -> tl.tuple:
    """The keys for the first to the last of `tokens`, as a `WorkTile` has them from `first_seen` on.

    They are those of `piece`, or with None those of this program's split. No tile lies wholly before a window.
    """
    last_token = tl.minimum(tokens[1], sequence.q_len - 1)
    first_seen, shared_end = visible_keys(sequence, tokens[0], sizes.window_left, sizes.window_right, SPEC)
    shared_begin, end = visible_keys(sequence, last_token, sizes.window_left, sizes.window_right, SPEC)
    begin = start_of_run(sequence, first_seen, SPEC)
    if piece is not None:
        begin += piece.first_tile * BLOCK_N
        end = tl.minimum(end, begin + piece.tiles * BLOCK_N)
    elif SPEC.may_split:
        split = tl.program_id(1)
        share, left_over = divide(tl.cdiv(tl.maximum(end - begin, 0), BLOCK_N), tl.num_programs(1))
        begin += (split * share + tl.minimum(split, left_over)) * BLOCK_N
        end = tl.minimum(end, begin + (share + (split < left_over).to(tl.int32)) * BLOCK_N)
    tiles = tl.cdiv(tl.maximum(end - begin, 0), BLOCK_N)
    clear_begin = tl.minimum(tl.cdiv(tl.maximum(shared_begin - begin, 0), BLOCK_N), tiles)
    clear_end = tl.maximum(tl.maximum(tl.minimum(shared_end, end) - begin, 0) // BLOCK_N, clear_begin)
    return first_seen, begin, end, tiles, clear_begin, clear_end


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
