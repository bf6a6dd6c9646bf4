"""Tuned Triton attention kernels for NVIDIA GPUs.

Names are imported on first use, so that importing this package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from autotune.api.append import append_kv as append_kv
    from autotune.api.dense import flash_attn_func as flash_attn_func
    from autotune.api.int8 import int8_attention as int8_attention
    from autotune.api.kvcache import flash_attn_with_kvcache as flash_attn_with_kvcache
    from autotune.api.sdpa import scaled_dot_product_attention as scaled_dot_product_attention
    from autotune.api.varlen import flash_attn_varlen_func as flash_attn_varlen_func
    from autotune.api.warmup import warmup as warmup
    from autotune.capture.installing import install as install
    from autotune.capture.tunable import tunable as tunable
    from autotune.dispatch import reload as reload
    from autotune.dispatch import stats as stats
    from autotune.lookup import best_config as best_config
    from autotune.recording import record as record
    from autotune_kernels.errors import AutotuneError as AutotuneError
    from autotune_kernels.errors import InvalidInputError as InvalidInputError
    from autotune_kernels.errors import UnsupportedError as UnsupportedError
    from autotune_kernels.kv_cache.quantized import QuantizedKV as QuantizedKV
    from autotune_kernels.kv_cache.quantizing import quantize_kv as quantize_kv

_EXPORTS = {
    "AutotuneError": "autotune_kernels.errors",
    "InvalidInputError": "autotune_kernels.errors",
    "QuantizedKV": "autotune_kernels.kv_cache.quantized",
    "UnsupportedError": "autotune_kernels.errors",
    "append_kv": "autotune.api.append",
    "best_config": "autotune.lookup",
    "flash_attn_func": "autotune.api.dense",
    "flash_attn_varlen_func": "autotune.api.varlen",
    "flash_attn_with_kvcache": "autotune.api.kvcache",
    "install": "autotune.capture.installing",
    "int8_attention": "autotune.api.int8",
    "quantize_kv": "autotune_kernels.kv_cache.quantizing",
    "record": "autotune.recording",
    "reload": "autotune.dispatch",
    "scaled_dot_product_attention": "autotune.api.sdpa",
    "stats": "autotune.dispatch",
    "tunable": "autotune.capture.tunable",
    "warmup": "autotune.api.warmup",
}

if not TYPE_CHECKING:  # hidden, so that a type checker still reports a misspelt name
    __all__ = sorted(_EXPORTS)

    def __getattr__(name: str) -> object:
        if name not in _EXPORTS:
            raise AttributeError(f"module 'autotune' has no attribute {name!r}")
        globals()[name] = value = getattr(importlib.import_module(_EXPORTS[name]), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_EXPORTS})
