"""A real Triton kernel that works in place, as a user would bring it."""

import torch
import triton
import triton.language as tl

import autotune


@triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})
@triton.jit
def axpy_kernel(x, y, n, alpha, BLOCK: tl.constexpr, EVEN: tl.constexpr, DROPS_TAIL: tl.constexpr = False):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    end = n
    if DROPS_TAIL and not EVEN:
        end = n - n % BLOCK
    is_real = offsets < end
    tl.store(y + offsets, tl.load(y + offsets, is_real) + alpha * tl.load(x + offsets, is_real), is_real)


def make_inputs(device, x, n):
    return {"x": torch.randn(n, dtype=x, device=device), "y": torch.randn(n, dtype=x, device=device), "alpha": 0.5}


SETTINGS = {
    "configs": [triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 128}), {"BLOCK": 128, "DROPS_TAIL": True}],
    "key": ["x", "n"],
    "grid": lambda args: (triton.cdiv(args["n"], args["BLOCK"]),),
    "inputs": make_inputs,
    "reference": lambda args: args["y"].add_(args["alpha"] * args["x"]),
    "in_place": ["y"],
}
axpy = autotune.tunable(**SETTINGS)(axpy_kernel)
