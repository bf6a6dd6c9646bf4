"""One rank's share of an expert layer, at one number of tokens."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, NamedTuple

from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Json
from autotune_sweeps.axes import parse_flag, parse_size

TOKEN_COUNTS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 1536, 2048, 3072, 4096)
"""The keys of vLLM's own files. An engine takes the one nearest to a step's tokens."""
DTYPES = ("bf16", "fp16", "fp8", "fp8_block")
MAX_EXPERTS = 992  # vLLM's sort by expert takes no more
SCALE_BLOCKS = (32, 64, 128)

_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "fp8_w8a8": "fp8", "fp8-block": "fp8_block"}


class Matrix(NamedTuple):
    """One expert's weights for one projection."""

    n: int
    k: int


@dataclass(frozen=True, kw_only=True)
class MoeProblem:
    experts: int
    """Of the whole layer. A rank holds `local_experts`."""
    intermediate: int
    """On this rank: the N in a file's name."""
    hidden: int
    top_k: int
    tokens: int
    dtype: str = "bf16"
    ep: int = 1
    block: int = 0
    """The side of the square of weights that shares a scale. 0 unless the dtype is fp8_block."""
    gated: bool = True

    @classmethod
    def from_fields(cls, given: Mapping[str, Any]) -> "MoeProblem":
        values = {name: parse_field(name, value) for name, value in given.items()}
        if missing := [name for name in REQUIRED if name not in values]:
            flags = " ".join(f"--{name.replace('_', '-')}" for name in missing)
            raise InvalidInputError(
                f"an expert layer needs {', '.join(missing)}: give {flags}, or a model whose config states as much"
            )
        values["block"] = _scale_block(values)
        problem = cls(**values)
        if problem.experts > MAX_EXPERTS:
            raise InvalidInputError(f"{problem.experts:,} experts are past the limit of {MAX_EXPERTS} in vLLM's kernel")
        if problem.top_k > problem.experts:
            raise InvalidInputError(f"a token cannot go to {problem.top_k} of {problem.experts} experts: lower top_k")
        if rest := problem.experts % problem.ep:
            totals = ",".join(
                str(total) for total in (problem.experts - rest + each for each in (0, problem.ep)) if total
            )
            raise InvalidInputError(
                f"--ep {problem.ep} does not divide {problem.experts} experts: vLLM gives some ranks one more, "
                f"and --experts {totals} tunes each rank's file"
            )
        return problem

    def to_json(self) -> Json:
        return {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}

    def layer(self) -> Json:
        return {name: value for name, value in self.to_json().items() if name != "tokens"}

    def describe_layer(self) -> str:
        words = [self.dtype, f"e{self.experts} n{self.intermediate} h{self.hidden} top{self.top_k}"]
        words += [f"ep{self.ep}"] * (self.ep > 1) + [f"block{self.block}"] * (0 < self.block < SCALE_BLOCKS[-1])
        return " ".join(words + ["ungated"] * (not self.gated))

    def describe(self) -> str:
        return f"{self.describe_layer()} t{self.tokens}"

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("fp8")

    @property
    def itemsize(self) -> int:
        return 1 if self.is_fp8 else 2

    @property
    def local_experts(self) -> int:
        """The E in a file's name."""
        return self.experts // self.ep

    @property
    def routes(self) -> int:
        """Pairs of a token and one of its experts, on all ranks."""
        return self.tokens * self.top_k

    @property
    def matrices(self) -> tuple[Matrix, Matrix]:
        """Of the up projection, which has the gate too, and of the down projection."""
        return Matrix(self.intermediate * (1 + self.gated), self.hidden), Matrix(self.hidden, self.intermediate)

    @property
    def expert_weights(self) -> int:
        return sum(n * k for n, k in self.matrices)

    @property
    def active_experts(self) -> float:
        """How many of this rank's get a token, on average, under even routing."""
        return self.local_experts * (1 - (1 - self.top_k / self.experts) ** self.tokens)

    def flops(self) -> int:
        return 2 * self.routes * self.expert_weights // self.ep

    def bytes_moved(self) -> int:
        inputs = self.tokens * self.hidden + self.routes * self.intermediate / self.ep
        outputs = self.routes * sum(n for n, _ in self.matrices) / self.ep
        return round((self.active_experts * self.expert_weights + inputs) * self.itemsize + 2 * outputs)


FIELDS = tuple(each.name for each in fields(MoeProblem))
REQUIRED = tuple(each.name for each in fields(MoeProblem) if each.default is MISSING)


def parse_field(name: str, value: Any) -> Any:
    if name not in FIELDS:
        raise InvalidInputError(f"an expert layer has no field {name!r}: its fields are {', '.join(FIELDS)}")
    if name == "gated":
        return parse_flag(name, value)
    if name != "dtype":
        return parse_size(name, value, least=0 if name == "block" else 1)
    text = str(value).strip().lower().removeprefix("torch.")
    if (dtype := _SPELLINGS.get(text, text)) not in DTYPES:
        raise InvalidInputError(
            f"experts in {value!r} cannot be tuned, only those in {', '.join(DTYPES)}: "
            "if you serve the model in one of these, name it with --dtype"
        )
    return dtype


def _scale_block(values: Json) -> int:
    """Where a rank's share cuts through a block, vLLM loads finer ones, and names its file after those."""
    if values.get("dtype") != "fp8_block":
        return 0
    block: int = values.get("block") or SCALE_BLOCKS[-1]
    if block not in SCALE_BLOCKS:
        raise InvalidInputError(f"block must be one of {', '.join(map(str, SCALE_BLOCKS))}, not {block}")
    intermediate, hidden = values["intermediate"], values["hidden"]
    if intermediate % block and (block := math.gcd(block, intermediate, hidden)) < SCALE_BLOCKS[0]:
        raise InvalidInputError(
            f"no block of fp8 scales divides intermediate {intermediate} and hidden {hidden}: lower --tp, or use --ep"
        )
    return block
