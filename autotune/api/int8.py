"""`int8_attention`: self-attention on packed int8 Q, K and V, in the layouts of TensorRT's fused attention."""

from dataclasses import dataclass

import torch
from torch import Tensor

from autotune.api import checks
from autotune.api.arguments import Arguments, Result, Work
from autotune.api.function import Function
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import InvalidInputError

_RUN = 32
"""The channels that lie together in the interleaved layout."""


@dataclass
class _Int8Arguments(Arguments):
    INDEX_TENSORS = ("cu_seqlens",)

    qkv: Tensor
    cu_seqlens: Tensor
    out: Tensor | None

    max_seqlen: int
    qk_scale: float
    v_scale: float
    out_scale: float | None
    interleaved: bool
    causal: bool

    def check(self) -> None:
        qkv = self.qkv
        checks.dtype("qkv", qkv, [torch.int8])
        if self.interleaved:
            checks.rank("interleaved qkv", qkv, "3, heads, head_dim / 32, tokens, 32")
            checks.shape("interleaved qkv", qkv, (3, *qkv.shape[1:4], _RUN))
            if qkv.stride(-1) != 1:
                raise InvalidInputError("interleaved qkv must be contiguous in its last dimension")
        else:
            checks.rank("qkv", qkv, "tokens, heads, 3, head_dim")
            checks.shape("qkv", qkv, (*qkv.shape[:2], 3, qkv.shape[3]))
        batch = checks.offsets("cu_seqlens", self.cu_seqlens)
        if qkv.numel() and checks.count("max_seqlen", self.max_seqlen) * batch == 0:
            raise InvalidInputError(f"qkv has tokens, but there are {batch} sequences of up to {self.max_seqlen}")
        if self.out_scale is not None and checks.finite("out_scale", self.out_scale) <= 0:
            raise InvalidInputError(f"out_scale must be positive, not {self.out_scale}")
        if self.out is not None:
            checks.dtype("out", self.out, [self._output().dtype])
            checks.shape("out", self.out, self._output().shape)

    def _output(self) -> Result:
        shape = tuple(self.qkv.shape[1:]) if self.interleaved else (*self.qkv.shape[:2], self.qkv.shape[-1])
        return Result(shape, torch.float16 if self.out_scale is None else torch.int8)

    def results(self) -> dict[str, Result]:
        return {"out": self._output()} if self.out is None else {}

    def _part(self, index: int) -> Tensor:
        return self.view(self.qkv, lambda qkv: qkv[index].movedim(2, 0) if self.interleaved else qkv[:, :, index])

    def work(self) -> Work:
        assert self.out is not None
        if self.out.numel() == 0:
            return Work()
        q, k, v = map(self._part, range(3))
        call = AttentionCall(
            q=q,
            k=k,
            v=v,
            out=self.view(self.out, lambda out: out.movedim(2, 0)) if self.interleaved else self.out,
            softmax_scale=checks.finite("qk_scale", self.qk_scale),
            out_factor=checks.finite("v_scale", self.v_scale) / float(self.out_scale or 1),
            cu_seqlens_q=self.cu_seqlens,
            cu_seqlens_k=self.cu_seqlens,
            capacity=q.shape[0],
        )
        problem = AttentionProblem.from_fields(
            {
                "dtype": "int8",
                "batch": self.cu_seqlens.shape[0] - 1,
                "seqlen": self.max_seqlen,
                "heads": q.shape[1],
                "kv_heads": q.shape[1],
                "head_dim": q.shape[2:].numel(),
                "causal": bool(self.causal),
                "varlen": True,
                "interleaved": bool(self.interleaved),
            }
        )
        return Work(call=call, problem=problem)


_FUNCTION = Function("int8_attention", _Int8Arguments, writes=("out",))


def int8_attention(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    qk_scale: float,
    v_scale: float,
    out_scale: float | None = None,
    interleaved: bool = False,
    *,
    causal: bool = False,
) -> Tensor:
    """`softmax(qk_scale * Q @ K.T) @ V * v_scale` for each packed sequence, on integer tensor cores.

    `qk_scale` is the whole factor: Q's scale times K's, over the root of head_dim. The output is fp16, or with
    `out_scale` int8 that stands for `output * out_scale`.

    qkv is [tokens, heads, 3, dim] and the output [tokens, heads, dim]. Interleaved, they are
    [3, heads, dim / 32, tokens, 32] and [heads, dim / 32, tokens, 32].
    """
    settings = (checks.whole("max_seqlen", max_seqlen), qk_scale, v_scale, out_scale, interleaved, causal)
    return _FUNCTION.run((qkv, cu_seqlens, None), settings)["out"]
