"""What a peer cannot take."""

from torch import Tensor

from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import UnsupportedError

_NAMES = {"top_k": "indices", "latent": "latent cache"}


def refuse(problem: AttentionProblem, *features: str) -> None:
    """Raises if the problem has one of these: softcap, sinks, alibi, mask, window, latent or top_k."""
    for feature in features:
        if problem.bias == feature or getattr(problem, feature, False):
            raise UnsupportedError(f"it takes no {_NAMES.get(feature, feature)}")


def plain_tensors(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
    if call.block_table is not None:
        raise UnsupportedError("it takes no pages")
    assert isinstance(call.k, Tensor)
    assert isinstance(call.v, Tensor)
    return call.q, call.k, call.v
