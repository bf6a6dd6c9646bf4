"""A bf16 linear layer for decode-sized batches, tuned and dispatched by autotune.

autotune sweep --op examples/matmul.py:matmul
autotune query --op examples/matmul.py:matmul
python examples/matmul.py
"""

import itertools
from typing import Any

import torch
import triton
import triton.language as tl

import autotune

# The first is the default.
CONFIGS = [
    triton.Config({"BLOCK_M": block_m, "BLOCK_N": block_n, "BLOCK_K": block_k}, num_warps=4, num_stages=stages)
    for block_m, block_n, block_k, stages in itertools.product((16, 64), (64, 32, 16, 128), (128, 64, 256), (3, 5))
]
# The four projections of a Llama 3 8B layer, as (N, K), at three batch sizes.
PROBLEMS = [
    {"M": m, "N": n, "K": k} for m in (1, 16, 64) for n, k in ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
]


def grid(args: dict[str, Any]) -> tuple[int, int]:
    return triton.cdiv(args["N"], args["BLOCK_N"]), triton.cdiv(args["M"], args["BLOCK_M"])


def make_inputs(device: torch.device, M: int, N: int, K: int) -> dict[str, torch.Tensor]:
    return {
        "x": torch.randn(M, K, dtype=torch.bfloat16, device=device),
        "weight": torch.randn(N, K, dtype=torch.bfloat16, device=device),
        "out": torch.empty(M, N, dtype=torch.bfloat16, device=device),
    }


@triton.jit(do_not_specialize=["M"])  # one binary serves every batch size
def matmul_kernel(x, weight, out, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):  # noqa: ANN001, ANN201
    """out[M, N] = x[M, K] @ weight[N, K].T, all contiguous."""
    columns = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.program_id(1).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    inner = tl.arange(0, BLOCK_K)
    x_tile = x + rows[:, None] * K + inner[None, :]  # [BLOCK_M, BLOCK_K]
    weight_tile = weight + columns[None, :] * K + inner[:, None]  # [BLOCK_K, BLOCK_N]
    total = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for start in range(0, K, BLOCK_K):
        in_range = inner < K - start
        x_values = tl.load(x_tile + start, mask=(rows[:, None] < M) & in_range[None, :], other=0.0)
        weights = tl.load(weight_tile + start, mask=in_range[:, None] & (columns[None, :] < N), other=0.0)
        total = tl.dot(x_values, weights, total)
    is_real = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(out + rows[:, None] * N + columns[None, :], total.to(out.dtype.element_ty), mask=is_real)


matmul = autotune.tunable(
    configs=CONFIGS,
    key=["M", "N", "K"],
    grid=grid,
    inputs=make_inputs,
    reference=lambda args: args["x"].float() @ args["weight"].float().T,
    outputs=["out"],
    problems=PROBLEMS,
    flops=lambda key: 2 * key["M"] * key["N"] * key["K"],
    name="matmul",
)(matmul_kernel)


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """As `torch.nn.functional.linear`, for matrices and with no bias."""
    out = x.new_empty(len(x), len(weight))
    matmul(x.contiguous(), weight.contiguous(), out, len(x), *weight.shape)
    return out


if __name__ == "__main__":
    if not torch.cuda.is_available():
        raise SystemExit("this example launches on an NVIDIA GPU, and there is none")
    arguments = make_inputs(torch.device("cuda"), M=16, N=4096, K=4096)
    x, weight = arguments["x"], arguments["weight"]
    torch.testing.assert_close(linear(x, weight), (x.float() @ weight.float().T).bfloat16(), atol=0.5, rtol=0.02)
    print(autotune.stats())
