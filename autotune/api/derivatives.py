"""Refuses tensors whose derivatives a kernel would drop."""

from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from autotune_kernels.errors import UnsupportedError


def refuse_derivatives(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and is_grad_enabled():
        raise UnsupportedError(
            f"{name} needs gradients, and autotune is for inference only: call it under torch.no_grad()"
        )
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise UnsupportedError(
            f"{name} has a tangent of forward-mode AD, and autotune is for inference only: pass {name}.detach()"
        )
