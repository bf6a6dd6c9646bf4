"""The values of `--kv-cache-dtype`, and the formats of K and V that each stands for."""

from autotune_kernels.quant.formats import KV_FORMATS, UNQUANTIZED

Formats = tuple[str, str]

VLLM_DTYPES: dict[str, Formats] = {
    **dict.fromkeys(("auto", "float16", "bfloat16"), (UNQUANTIZED, UNQUANTIZED)),
    **dict.fromkeys(("fp8", "fp8_e4m3"), ("fp8_e4m3", "fp8_e4m3")),
    "fp8_e5m2": ("fp8_e5m2", "fp8_e5m2"),
}
"""Their pages keep vLLM's own layout."""

PLUGIN_DTYPES: dict[str, Formats] = {
    **{name: (name, name) for name, kv_format in KV_FORMATS.items() if kv_format.has_blocks},
    **{f"{k}/{v}": (k, v) for k in KV_FORMATS for v in KV_FORMATS if k != v},
}

CACHE_DTYPES = VLLM_DTYPES | PLUGIN_DTYPES
