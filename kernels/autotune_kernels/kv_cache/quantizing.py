"""`quantize_kv`: a new cache from values, by the append kernel where there is a GPU."""

import importlib.util

import torch
from torch import Tensor
from torch.autograd import forward_ad

from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.kv_cache.append_call import AppendCall
from autotune_kernels.kv_cache.quantized import (
    QuantizedKV,
    allocate,
    checked_format,
    describe_value,
    map_rows,
    write_rows,
)

_HAS_TRITON = importlib.util.find_spec("triton") is not None

if _HAS_TRITON:
    from autotune_kernels.kv_cache.append import plan_append
    from autotune_kernels.runtime.launching import run_plan


def quantize_kv(values: Tensor, format: str) -> QuantizedKV:
    """Quantizes fp16, bf16 or fp32 keys or values [..., head_dim]. The fp8 formats get a scale of 1."""
    if not isinstance(values, Tensor) or values.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise InvalidInputError(f"quantize_kv takes an fp16, bf16 or fp32 tensor, not {describe_value(values)}")
    checked_format(format, values.shape)
    if not torch.compiler.is_compiling() and forward_ad.unpack_dual(values).tangent is not None:
        raise UnsupportedError("quantize_kv got a tensor with a tangent, and autotune is for inference only")
    # torch.compile must not see the arithmetic: it would fuse it, and change the bytes.
    quantize = _quantize_op if torch.compiler.is_compiling() else _quantize
    codes, scales = quantize(values.detach(), format)
    return QuantizedKV(codes, scales, format)


def _quantize(values: Tensor, format: str) -> tuple[Tensor, Tensor]:
    cache = allocate(values.shape, format, values.device, torch.empty)
    if values.is_cuda and _HAS_TRITON:
        _quantize_with_kernel(values, cache)
    else:
        write_rows(cache, ..., values)
    return cache.codes, cache.scales


def _quantize_with_kernel(values: Tensor, cache: QuantizedKV) -> None:
    if values.is_neg() or values._is_zerotensor():  # the kernel reads memory as it is
        values = values.clone()
    if values.ndim != 4:
        values = values.reshape(1, -1, 1, values.shape[-1])
        cache = map_rows(cache, lambda rows: rows.view(1, -1, 1, rows.shape[-1]))
    run_plan(plan_append(AppendCall(k_cache=cache, v_cache=None, k=values, v=None)))


_quantize_op = torch.library.custom_op("autotune::quantize_kv", _quantize, mutates_args=())


@_quantize_op.register_fake
def _(values: Tensor, format: str) -> tuple[Tensor, Tensor]:
    cache = allocate(values.shape, format, values.device, torch.empty)
    return cache.codes, cache.scales
