"""Ops by name: the built-in one, and users' own kernels."""

from autotune.ops.loading import ATTENTION_OP, AnyOp, load_op

__all__ = ["ATTENTION_OP", "AnyOp", "load_op"]
