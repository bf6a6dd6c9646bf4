"""What a kernel does, and whether it is Triton's, from its name."""

import re

ATTENTION = "attention"
MOE = "MoE"
OTHER = "other"

# Inductor names a pointwise or reduction kernel after every op around it, matmuls and attention included.
_NOT_FUSED = r"^(?!triton_(poi|red|per)_).*"
# The first match wins: a MoE or attention kernel's name may well mention a GEMM, and a GEMM's a copy.
_RULES = [
    (category, re.compile(pattern, re.IGNORECASE))
    for category, pattern in (
        (
            "communication",
            r"[nr]ccl|nvshmem|all_?(reduce|gather|to_?all)|reduce_?scatter|cross_device|deep_?ep",
        ),
        (
            "copies",
            r"^mem(cpy|set)|(reshape|concat)_and_cache|(store|set)_(mla_)?kv|append_?(paged_?)?kv|^append_kernel$",
        ),
        (
            ATTENTION,
            _NOT_FUSED + r"(attention|attn|flash::|flash_(fwd|bwd)|fmha|sdpa|(?<![a-z])(mla|mha)(?![a-z])|flashmla"
            r"|(prefill|decode)with\w{0,99}kvcache|batchmla|merge\w{0,99}states|^_fwd_(grouped_)?kernel"
            r"|(?<![a-z])(sage|xqa|pa_fwd)(?![a-z])|flash_?decod|^reduce_segments"
            r"|^(combine_(splits|pieces)|stage_(kv|pages)|reset_claims)$)",
        ),
        (MOE, r"moe|expert|group(ed)?_?(gemm|mm|problem)|router|topk_?(softmax|gating)|expandinputrows|doactivation"),
        (
            "matmul",
            _NOT_FUSED + r"(gem[mv]|matmul|mul_mat|nvjet|xmma|cublas|marlin|machete|(?<![a-z])(add|b)?mm(?![a-z])"
            r"|(?<![a-z])Cijk_|wvSplitK|splitKreduce)",
        ),
        ("norm", r"norm(?!al)|rowwisemoments"),
        ("quantization", r"quant|cvt_fp"),
        ("copies", _NOT_FUSED + r"(copy|catarray)"),
    )
]
CATEGORIES = (ATTENTION, "matmul", MOE, "communication", "norm", "quantization", "copies", OTHER)
# Libraries whose kernels have plain names too, and Inductor, which tunes its own.
_NOT_USERS_TRITON = re.compile(
    r"_Z|triton_(poi|red|per|tem|for|spl|unk|mm|bmm)|triton_$|Mem(cpy|set)|[nr]ccl|nvjet|cutlass|kernel_(cutlass|cute)"
    r"|cudnn|cublas|(sm\d+|volta|turing|ampere|hopper)_|Cijk_|fmha|bmm_[A-Z]|(main_)?kernel$"
)


def is_triton(kernel_name: str) -> bool:
    """A Triton kernel has its Python function's name, and a C++ kernel a signature."""
    name = kernel_name.removesuffix("...")
    return name.isidentifier() and not _NOT_USERS_TRITON.match(name)


def category_of(kernel_name: str) -> str:
    return next((category for category, pattern in _RULES if pattern.search(kernel_name)), OTHER)
