"""Ops by name: the built-in ones, and users' own kernels."""

from autotune.ops.loading import AnyOp, load_op
from autotune.ops.registry import BUILT_IN, DEFAULT_OP

__all__ = ["BUILT_IN", "DEFAULT_OP", "AnyOp", "load_op"]
