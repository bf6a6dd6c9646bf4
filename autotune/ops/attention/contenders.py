"""Attention in `autotune bench`: the public functions, SDPA's back ends, FlexAttention, FA3 and FlashMLA."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from autotune.api.warmup import compile_group
from autotune.bench.contenders import Contenders
from autotune.bench.runner import Binder, Runner
from autotune.ops.attention import fa3, flashmla, pytorch_peers
from autotune.ops.attention.libraries import LIBRARIES
from autotune.ops.attention.public import public_call
from autotune_kernels.attention.call import AttentionCall
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.op import Config
from autotune_kernels.quant.formats import KV_FORMATS, UNQUANTIZED
from autotune_kernels.runtime.launching import run_plan


class AttentionContenders(Contenders):
    def peer(self, name: str) -> Sequence[Binder]:
        if name == "fa3":
            return fa3.forms()
        return [flashmla.flashmla if name == "flashmla" else getattr(pytorch_peers, name)]

    def peers_problem(self, problem: AttentionProblem) -> AttentionProblem:
        """In 16 bits, on a contiguous cache. A step keeps its pages, and fp8. FlashMLA has its own of each."""
        if problem.latent and problem.is_step:
            return problem.replace(k_quant=UNQUANTIZED, v_quant=UNQUANTIZED, page_size=flashmla.PAGE_SIZE)
        if problem.latent and problem.top_k and KV_FORMATS[problem.k_quant].code_bits == 8:
            return problem.replace(k_quant="fp8_e4m3", v_quant="fp8_e4m3", page_size=None)
        if problem.is_step:
            is_fp8 = problem.k_quant == problem.v_quant == "fp8_e4m3"
            return problem if is_fp8 else problem.replace(k_quant=UNQUANTIZED, v_quant=UNQUANTIZED)
        dtype = "fp16" if problem.dtype == "int8" else problem.dtype
        is_packed = problem.varlen and (problem.min_seqlen is not None or problem.q_len != problem.seqlen)
        return problem.replace(
            dtype=dtype, k_quant=UNQUANTIZED, v_quant=UNQUANTIZED, page_size=None, interleaved=False, varlen=is_packed
        )

    def load_library(self, peer: str, path: Path) -> None:
        LIBRARIES[peer].load(path)

    def dispatched(self, problem: AttentionProblem, inputs: AttentionCall) -> Runner:
        return Runner(public_call(problem, inputs))

    def with_config(self, config: Config) -> Binder:
        outputs: dict[AttentionProblem, Tensor] = {}

        def bind(problem: AttentionProblem, call: AttentionCall) -> Runner:
            # One output for all the inputs, which is what the allocator gives those that allocate theirs.
            out = outputs.setdefault(problem, call.out)
            launches = self.op.plan(problem, config, dataclasses.replace(call, out=out), self.gpu.target)

            def run() -> Tensor:
                run_plan(launches)
                return out

            return Runner(run)

        return bind

    def as_called(self, problem: AttentionProblem) -> AttentionProblem:
        return problem.replace(mix=None)

    def compile_group(self, problem: AttentionProblem) -> object:
        return compile_group(problem)
