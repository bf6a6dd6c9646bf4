"""Kernels as any library writes them. Nothing here knows of autotune."""

import torch
import triton
import triton.language as tl


def blocks(*sizes, **settings):
    return [triton.Config({"BLOCK": size}, **settings) for size in sizes]


def grid_for(n):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]),)


@triton.jit
def accumulate(x, total, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = 0):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(total + at, tl.load(total + at, at < n) + tl.load(x + at, at < n) * (1 + FAULT), at < n)


@triton.jit
def double(x, out, N: tl.constexpr, BLOCK: tl.constexpr, DROPS_TAIL: tl.constexpr = False):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    end = N
    if DROPS_TAIL:
        end = N - N % BLOCK
    tl.store(out + at, 2 * tl.load(x + at, at < end), at < end)


@triton.jit
def spoil(x, out, N: tl.constexpr, BLOCK: tl.constexpr, SPOILS: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < N)
    tl.store(out + at, value, at < N)
    if SPOILS:
        tl.store(x + at, -value, at < N)


@triton.jit
def partial_sums(x, sums, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(x + at, at < n, 0.0)))


@triton.jit
def clamp(x, out, N: tl.constexpr, BLOCK: tl.constexpr, SCALE: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < N)
    tl.store(out + at, tl.where(value > 0, SCALE * value, 0.0), at < N)


@triton.jit
def histogram(x, counts, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(counts + tl.load(x + at, at < n, 0.0).to(tl.int32), 1.0, at < n)


@triton.jit
def add_pair(pair, bias, out, n, HAS_BIAS: tl.constexpr, EVEN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_real = (at < n) | EVEN
    total = tl.load(pair[0] + at, is_real) + tl.load(pair[1] + at, is_real)
    if HAS_BIAS:
        total += tl.load(bias)
    tl.store(out + at, total, is_real)


@triton.jit
def negate_tiles(source, target, BLOCK: tl.constexpr):
    row = tl.program_id(0) * BLOCK
    target.store([row, 0], -source.load([row, 0]))


def set_tiles(arguments):
    arguments["source"].block_shape = arguments["target"].block_shape = [arguments["BLOCK"], 16]


@triton.autotune(blocks(64, 32, 128), key=["n"])
@triton.jit
def gather(table, rows, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(table + tl.load(rows + at, at < n, 0)), at < n)


def gathered(table, rows):
    gather[grid_for(len(rows))](table, rows, out := torch.empty_like(rows, dtype=table.dtype), len(rows))
    return out
