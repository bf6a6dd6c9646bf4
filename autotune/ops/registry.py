"""The built-in ops. Each is a folder, and this is all that is known of it outside."""

BUILT_IN = {
    "attention": "autotune.ops.attention.front:FRONT",
    "vllm-moe": "autotune.ops.vllm_moe.front:FRONT",
}
"""By name, where each op's `Front` is. It is imported on first use, and must import neither torch nor Triton."""

DEFAULT_OP = next(iter(BUILT_IN))
