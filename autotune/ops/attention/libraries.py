"""Peers that come as compiled libraries in vLLM's wheel."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from autotune_kernels.errors import InvalidInputError


@dataclass(frozen=True)
class Library:
    namespace: str
    """Of its ops, and the start of its file's name."""
    first_op: str

    def load(self, path: Path) -> None:
        advice = f"name vLLM's {self.namespace} library"
        if not path.is_file():
            raise InvalidInputError(f"there is no file {path}: {advice}")
        try:
            torch.ops.load_library(path)
        except OSError as error:
            raise InvalidInputError(f"cannot load {path}: {error.__cause__ or error}") from error
        if not self.is_loaded:
            raise InvalidInputError(f"{path} does not define {self.namespace}::{self.first_op}: {advice}")

    @property
    def is_loaded(self) -> bool:
        return hasattr(getattr(torch.ops, self.namespace), self.first_op)

    def bind(self, name: str, /, **given: Any) -> Any:
        """Its ops have dozens of optional arguments without defaults, and gain more with each release."""
        op = getattr(getattr(torch.ops, self.namespace), name).default
        return functools.partial(op, *(given.get(each.name, each.default_value) for each in op._schema.arguments))


LIBRARIES = {"fa3": Library("_vllm_fa3_C", "fwd"), "flashmla": Library("_flashmla_C", "dense_decode_fwd")}
