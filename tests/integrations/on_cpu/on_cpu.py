"""With this folder on PYTHONPATH, vLLM's CUDA wheel runs on a CPU, in all its processes and with any back end."""

import dataclasses
import os


def platform():
    return "on_cpu_platform.AnyBackendPlatform"


def stand_in():
    _stand_in_for_compiled_ops()
    _choose_our_kernels()


def _stand_in_for_compiled_ops():
    """Only vLLM's CPU wheel has them."""
    import torch
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d

    torch.library.define("_C::init_cpu_memory_env", "(int[] nodes) -> ()")
    torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)
    for name in ("silu_and_mul", "gelu_tanh_and_mul", "gelu_and_mul"):  # looked up, and never called
        torch.library.define(f"_C::{name}", "(Tensor(a!) out, Tensor x) -> ()")
    utils.check_cpu_sgl_kernel = lambda *arguments: False

    def convolve(x, states, weight, bias, activation, conv_state_indices):
        own = states[conv_state_indices]
        out = causal_conv1d.causal_conv1d_update_torch(x[..., None], own, weight, bias, activation)
        states[conv_state_indices] = own
        return out[..., 0]

    causal_conv1d.causal_conv1d_update_cpu = convolve


def _choose_our_kernels():
    """vLLM's own kernels always need the interpreter. Our attention is by default the far quicker reference."""
    from autotune.devices import Gpu
    from autotune.dispatch import preparing
    from autotune_kernels.runtime.targets import KNOWN_TARGETS

    small = Gpu.compile_only(
        dataclasses.replace(KNOWN_TARGETS["sm86"], multiprocessors=2)
    )  # a step has programs for each
    preparing.gpu_of = lambda device: small if os.environ.get("INTERPRET_OUR_KERNELS") else None
