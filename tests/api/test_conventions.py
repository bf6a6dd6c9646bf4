"""What the docs say of results that other libraries define differently."""

import math
import re
from pathlib import Path

import gguf
import pytest
import torch

import autotune
from tests.kernels.oracle import attend, randn


def as_llama_cpp_stores(values, run):
    """Entry (i, j) of its matrix is negative where i and j share an odd number of bits."""
    matrix = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(run)] for i in range(run)]) / math.sqrt(run)
    rotated = (values.cpu().float().reshape(-1, run) @ matrix).reshape(values.shape)
    return torch.from_numpy(gguf.quantize(rotated.numpy(), gguf.GGMLQuantizationType.Q8_0)).to(values.device)


@pytest.mark.parametrize(("head_dim", "k_run"), [(128, 128), (192, 64)])
def test_the_example_attends_over_a_rotated_cache(device, head_dim, k_run):
    page = (Path(__file__).parents[2] / "docs" / "kv-formats.md").read_text()
    example = re.search(r"## Caches from llama\.cpp.*?```python(.*?)```", page, re.DOTALL)[1]
    q, k, v = (randn(1, tokens, 1, head_dim, device=device) for tokens in (2, 9, 9))
    names = {"q": q, "k_blocks": as_llama_cpp_stores(k, k_run), "v_blocks": as_llama_cpp_stores(v, 64)}
    exec(example, names := names | {"autotune": autotune, "math": math, "torch": torch})
    expected = attend(q, k, v, torch.float32, causal=True)
    assert (names["out"] - expected).norm() < 0.02 * expected.norm()  # q8_0 alone is off by about 1%
    unrotated = autotune.flash_attn_with_kvcache(q, names["k_cache"], names["v_cache"], causal=True)
    assert (unrotated - expected).norm() > 0.5 * expected.norm()


def test_the_log_sum_exp_takes_alibi_by_distance_also_when_causal(device):
    q, k = (randn(1, tokens, 2, 32, device=device) for tokens in (3, 7))
    slopes = torch.tensor([0.5, 0.125], device=device)
    _, lse, _ = autotune.flash_attn_func(q, k, k, causal=True, alibi_slopes=slopes, return_attn_probs=True)
    keys, queries = torch.arange(7, device=device), torch.arange(4, 7, device=device)[:, None]
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) / math.sqrt(32)
    scores, slopes = scores.masked_fill(keys > queries, -math.inf), slopes[:, None, None]
    torch.testing.assert_close(lse, (scores - slopes * (queries - keys)).logsumexp(-1), atol=1e-3, rtol=0)
    as_flash_attn = (scores + slopes * keys).logsumexp(-1)
    torch.testing.assert_close(lse + (slopes * queries)[..., 0], as_flash_attn, atol=1e-3, rtol=0)
