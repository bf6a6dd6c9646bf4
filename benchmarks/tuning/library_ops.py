"""Ops of fla-core and liger-kernel, as a training program calls them. Nothing here knows of autotune."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import logsigmoid, normalize

Step = Callable[[], list[torch.Tensor]]

FLA = (
    "chunk_gated_delta_rule",
    "chunk_delta_rule",
    "chunk_retention",
    "fused_recurrent_retention",
    "chunk_hgrn",
    "fused_recurrent_gla",
    "fused_recurrent_hgrn",
    "fused_recurrent_simple_gla",
)
# Only the first three have kernels under `triton.autotune`.
LIGER = ("dyt", "mlp", "fused_moe", "rms_norm", "layer_norm", "swiglu", "geglu", "cross_entropy")


def training_step(name: str, tokens: int = 4096) -> Step:
    """Forward and backward, on a batch of 2 in bf16. The step returns the output and the gradients."""
    torch.manual_seed(0)
    function, inputs = _fla(name, tokens) if name in FLA else _liger(name, 2 * tokens)
    leaves = [each.requires_grad_() for each in inputs if torch.is_tensor(each) and each.is_floating_point()]
    upstream: list[torch.Tensor] = []

    def step() -> list[torch.Tensor]:
        copies = [each.clone() if name in LIGER and torch.is_tensor(each) else each for each in inputs]  # it overwrites
        out = result[0] if isinstance(result := function(*copies), tuple) else result
        upstream[:] = upstream or [torch.randn_like(out)]
        return [out.detach(), *torch.autograd.grad(out, leaves, upstream[0].clone())]

    return step


def _random(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda") * scale


def _fla(name: str, tokens: int) -> tuple[Any, list[Any]]:
    q, k, v, gates = (_random(2, tokens, 16, 128) for _ in range(4))
    q, k, gates = normalize(q, dim=-1), normalize(k, dim=-1), logsigmoid(gates) / 16
    decay, beta = logsigmoid(_random(2, tokens, 16).float()), _random(2, tokens, 16).sigmoid()
    if name == "chunk_retention":  # on sequences of several lengths
        starts = torch.tensor([0, 37, tokens // 2, 2 * tokens], device="cuda")
        retention = pkgutil.resolve_name("fla.ops:chunk_retention")
        return lambda *qkv: retention(*qkv, cu_seqlens=starts), [x.flatten(0, 1)[None] for x in (q, k, v)]
    if name == "chunk_gated_delta_rule":  # as its layer calls it
        rule = pkgutil.resolve_name("fla.ops:chunk_gated_delta_rule")
        return functools.partial(rule, use_qk_l2norm_in_kernel=True), [q, k, v, decay, beta]
    inputs = {
        "chunk_delta_rule": [q, k, v, beta],
        "fused_recurrent_retention": [q, k, v],
        "chunk_hgrn": [v.flatten(2), gates.flatten(2)],
        "fused_recurrent_gla": [q, k, v, gates],
        "fused_recurrent_hgrn": [v.flatten(2), gates.flatten(2)],
        "fused_recurrent_simple_gla": [q, k, v, decay],
    }
    return pkgutil.resolve_name(f"fla.ops{'.hgrn' * ('hgrn' in name)}:{name}"), inputs[name]


def _liger(name: str, rows: int) -> tuple[Any, list[Any]]:
    x, weight, bias = _random(rows, 2048), _random(2048), _random(2048)
    scores, experts = _random(rows, 8).softmax(-1).topk(2)
    up, gate, down = _random(4096, 2048, scale=0.02), _random(4096, 2048, scale=0.02), _random(2048, 4096, scale=0.02)
    stacked = _random(8, 1024, 2048, scale=0.02), _random(8, 2048, 512, scale=0.02)
    function, inputs = {
        "dyt": ("DyT", [x, torch.full((1,), 0.5, device="cuda"), weight, bias]),
        "mlp": ("MLP", [x.view(2, -1, 2048), gate, up, down]),
        "fused_moe": ("FusedMoE", [x, *stacked, experts.int(), scores]),
        "rms_norm": ("RMSNorm", [x, weight, 1e-6]),
        "layer_norm": ("LayerNorm", [x, weight, bias, 1e-6]),
        "swiglu": ("SiLUMul", [x, _random(rows, 2048)]),
        "geglu": ("GELUMul", [x, _random(rows, 2048)]),
        "cross_entropy": ("CrossEntropy", [x, torch.randint(2048, (rows,), device="cuda"), None]),
    }[name]
    return pkgutil.resolve_name(f"liger_kernel.ops.{name}:Liger{function}Function").apply, inputs
