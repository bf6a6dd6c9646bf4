"""Attention of one sequence by PyTorch's own SDPA, sharing no code with autotune's reference."""

import math

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def randn(*shape, device, dtype=torch.float16):
    return torch.randn(shape).to(device, dtype)


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def dequantized(cache):
    return cache if isinstance(cache, torch.Tensor) else cache.dequantize()


def attend(q, k, v, dtype, *, causal=False, window_size=(-1, -1), softmax_scale=None, alibi_slopes=None, sinks=None):
    """q, k and v are [..., tokens, heads, dim], and the last query stands at the last key."""
    q, k, v = (dequantized(part).transpose(-2, -3).to(dtype) for part in (q, k, v))
    (heads, q_len), seqlen = q.shape[-3:-1], k.shape[-2]
    after = torch.arange(seqlen, device=q.device) - torch.arange(seqlen - q_len, seqlen, device=q.device)[:, None]
    left, right = window_size[0], 0 if causal else window_size[1]
    bias = torch.zeros(heads, q_len, seqlen, device=q.device)
    if alibi_slopes is not None:
        bias = bias - alibi_slopes[..., None, None] * after.abs()
    bias = bias.masked_fill(((after < -left) & (left >= 0)) | ((after > right) & (right >= 0)), -math.inf)
    if sinks is not None:  # one more key, which is zero, as is its value
        k, v = (torch.nn.functional.pad(part, (0, 0, 0, 1)) for part in (k, v))
        bias = torch.cat([bias, sinks.float()[:, None, None].expand(*bias.shape[:-1], 1)], dim=-1)
    if k.shape[-2] == 0:
        return q.new_zeros(*q.shape[:-1], v.shape[-1]).transpose(-2, -3)
    with sdpa_kernel(SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, bias.to(dtype), scale=softmax_scale, enable_gqa=True
        )
    return out.transpose(-2, -3)


def assert_within_tolerance(out, compute):
    """Twice plain PyTorch's own error against fp32, plus one unit in the last place. `compute` takes a dtype."""
    exact = compute(torch.float32)
    assert out.shape == exact.shape
    if out.numel():
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # or the math back end works in fp32
        try:
            plain_error = (compute(out.dtype).float() - exact).abs().max().item()
        finally:
            torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False)
        last_place = torch.finfo(out.dtype).eps * 2.0 ** math.floor(math.log2(max(exact.abs().max().item(), 1e-4)))
        assert (out.float() - exact).abs().max().item() <= 2 * plain_error + last_place


def assert_attention(out, q, k, v, **features):
    assert_within_tolerance(out, lambda dtype: attend(q, k, v, dtype, **features))
