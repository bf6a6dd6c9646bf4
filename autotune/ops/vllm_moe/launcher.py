"""Every use of vLLM's code. Its own launcher decides each argument, and is handed a kernel that only takes notes."""

import functools
import importlib
import weakref
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune.ops.vllm_moe import installed
from autotune.ops.vllm_moe.problem import MoeProblem
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.op import Config, Launch
from autotune_kernels.runtime.targets import Target


class Assignment(NamedTuple):
    """Which routes each tile of rows takes, and whose weights."""

    sorted_token_ids: Tensor | None
    expert_ids: Tensor
    num_tokens_post_padded: Tensor


class Projection(NamedTuple):
    rows: Tensor
    weights: Tensor
    out: Tensor
    row_scales: Tensor | None
    weight_scales: Tensor | None


def assign(problem: MoeProblem, topk_ids: Tensor, expert_map: Tensor | None, block_rows: int) -> Assignment:
    prepare = _vllm()._prepare_expert_assignment
    if topk_ids.is_meta:
        no_sort = SimpleNamespace(moe_align_block_size=lambda *arguments: None)
        prepare = _rebound(
            prepare,
            current_platform=SimpleNamespace(is_integrated_gpu=lambda index: False),
            moe_align_block_size=_rebound(_vllm().moe_align_block_size, ops=no_sort),
        )
    sizes = (problem.tokens, problem.top_k, problem.experts)
    return Assignment(*prepare(topk_ids, {"BLOCK_SIZE_M": block_rows}, *sizes, expert_map, ignore_invalid_experts=True))


def launch_of(
    problem: MoeProblem,
    config: Config,
    target: Target,
    projection: Projection,
    assignment: Assignment,
    route_weights: Tensor | None,
) -> Launch:
    """The down projection has a row for each route, and applies `route_weights`."""
    if projection.weights.is_meta:
        projection = projection._replace(weights=projection.weights.as_subclass(_AsOnCard))
    launch: Callable[..., None] = _launcher(target)
    recorder = _Recorder(_vllm().fused_moe_kernel)
    _rebound(launch, fused_moe_kernel=recorder)(
        *projection,
        route_weights,
        *assignment,
        mul_routed_weight=route_weights is not None,
        top_k=problem.top_k if route_weights is None else 1,
        config=config,
        compute_type=tl.float16 if problem.dtype == "fp16" else tl.bfloat16,
        use_fp8_w8a8=problem.is_fp8,
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=False,
        block_shape=[problem.block] * 2 if problem.block else None,
    )
    (recorded,) = recorder.launches
    return recorded


class _Recorder:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self.launches: list[Launch] = []

    def __getitem__(self, grid: Callable[[Config], tuple[int, ...]]) -> Callable[..., None]:
        def record(*values: Any, **named: Any) -> None:
            options = {name: named.pop(name) for name in list(named) if name not in self._kernel.arg_names}
            arguments = dict(zip(self._kernel.arg_names, values, strict=False)) | named
            for descriptor in (each for each in arguments.values() if isinstance(each, TensorDescriptor)):
                # A bound plan keeps it until the next garbage collection, and must not keep the weights that long.
                descriptor.base = weakref.proxy(descriptor.base)
            self.launches.append(Launch(self._kernel, grid(arguments), arguments, options))

        return record


class _AsOnCard(Tensor):
    """vLLM uses TMA only for weights on a card, and what is compiled ahead must be what runs there."""

    device = torch.device("cuda")


@functools.cache
def _vllm() -> Any:
    installed.require_vllm()
    try:
        return importlib.import_module(installed.MODULE)
    except ImportError as error:
        raise UnsupportedError(f"vLLM is installed, but cannot be imported: {error}") from error


@functools.cache
def _launcher(target: Target) -> Any:
    """As on the target's card, which a process that compiles does not have."""
    vllm = _vllm()
    interface = importlib.import_module("vllm.platforms.interface")
    capability = interface.DeviceCapability(*divmod(target.capability, 10))
    members = {"_enum": interface.PlatformEnum.CUDA, "get_device_capability": lambda *_, **__: capability}
    platform = type("TargetPlatform", (interface.Platform,), members)()
    return _rebound(
        vllm.invoke_fused_moe_triton_kernel,
        current_platform=platform,
        enable_swap_ab=_rebound(vllm.enable_swap_ab.__wrapped__, current_platform=platform),
        set_triton_allocator=lambda device: None,  # running a plan brings its own
    )


def _rebound(function: Any, **names: Any) -> Any:
    """A copy that sees other values for these global names. An engine in this process keeps the original."""
    copy = FunctionType(function.__code__, function.__globals__ | names, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
