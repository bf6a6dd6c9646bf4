"""Attention on the command line, in the report and in the service."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from autotune.ops.front import Advice, Flag, Footprint, Front, Serving
from autotune.tables import PRESETS
from autotune.workloads import load_workload
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.samples import sample_defaults
from autotune_kernels.attention.step.mix import batch_bucket, q_len_bucket, seqlen_bucket
from autotune_kernels.errors import InvalidInputError
from autotune_kernels.op import Config
from autotune_kernels.quant.formats import KV_FORMATS
from autotune_kernels.runtime.targets import Target
from autotune_sweeps import Axes, Workload
from autotune_sweeps.attention import ATTENTION_SCHEMA
from autotune_sweeps.axes import spell_kv_quant
from autotune_sweeps.profiles.categories import ATTENTION
from autotune_sweeps.profiles.summary import Profile

_BUCKETS = {"batch": batch_bucket, "q_len": q_len_bucket, "seqlen": seqlen_bucket}
_FLAGS = {
    "phase": Flag("LIST", "prefill, decode or step."),
    "dtype": Flag("LIST", "bf16, fp16 or int8."),
    "head_dim": Flag("LIST", "Size of a head."),
    "v_head_dim": Flag("LIST", "Size of a V head, where it differs."),
    "seqlen": Flag("LIST", "Keys. 4k is 4096."),
    "q_len": Flag("LIST", "Query tokens: 1 in decode, else seqlen."),
    "min_seqlen": Flag("LIST", "The shortest sequence of a ragged batch."),
    "batch": Flag("LIST", "Sequences in a batch."),
    "mix": Flag("LIST", "A step's sequences, such as 60*1:~1500+1988:6000: 60 decodes and a chunk."),
    "heads": Flag("LIST", "Query and KV heads, such as 16/8."),
    "kv_heads": Flag("LIST", "KV heads alone."),
    "kv_quant": Flag("LIST", "KV format: none, q8_0, q4_0 and others. q8_0/q4_0 sets K and V each."),
    "k_quant": Flag("LIST", "K's format alone."),
    "v_quant": Flag("LIST", "V's format alone."),
    "window": Flag("LIST", "LEFT/RIGHT or none. A sliding window of 1024 is 1023/0."),
    "page_size": Flag("LIST", "Tokens in a page of the cache, or none."),
    "top_k": Flag("LIST", "Keys listed for each query in sparse attention, or none."),
    "bias": Flag("LIST", "none, alibi or mask."),
    "causal": Flag("true|false", "A query sees no later key."),
    "softcap": Flag("true|false", "Scores are capped with tanh."),
    "sinks": Flag("true|false", "Each head has a sink logit."),
    "varlen": Flag("true|false", "Sequences are packed end to end."),
    "latent": Flag("true|false", "V is K's first columns, as in MLA."),
    "interleaved": Flag("true|false", "The interleaved int8 layout."),
}


class _AttentionFront(Front):
    flags = _FLAGS
    peers = ("cudnn", "flash", "efficient", "fa3", "flashmla", "flex")
    usual_peers = ("cudnn", "flash", "efficient", "fa3")
    contenders = "autotune.ops.attention.contenders:AttentionContenders"
    legend = "KV format"

    def workload(self, sources: Sequence[str], axes: Axes, serving: Serving) -> Workload:
        return load_workload(sources, axes, tp=serving.tp, context=serving.context, engine=serving.engine)

    def footprints(self, workload: Workload, serving: Serving) -> Iterator[Footprint]:
        """In each format that can hold the model's heads, and in each pair of formats that is swept."""
        pairs = [(name, name) for name in KV_FORMATS] + [(each.k_quant, each.v_quant) for each in workload.problems]
        for source, cache in workload.caches.items():
            sizes = {}
            for k_quant, v_quant in dict.fromkeys(pairs):
                with suppress(InvalidInputError):
                    sizes[spell_kv_quant(k_quant, v_quant)] = cache.size(k_quant, v_quant, serving.tp)
            share = f", on each of {serving.tp} ranks" * (serving.tp > 1)
            yield Footprint(
                f"KV cache of {source}, for one sequence of {cache.context:,} tokens{share}", "format", sizes
            )

    def names_problems(self, axes: Axes) -> bool:
        has_mix = "mix" in axes and all(each["mix"] for each in axes["mix"])
        return "head_dim" in axes and (has_mix or axes.keys() >= {"phase", "seqlen"})

    def as_held_by(self, problem: AttentionProblem, name: str, value: Any) -> Any:
        if problem.is_step and name in _BUCKETS:
            return _BUCKETS[name](value)
        return list(value) if isinstance(value, tuple) else value

    def stored_forms(self, name: str, values: list[Any]) -> Mapping[str, list[Any]]:
        """A stored problem leaves its defaults out, and a step holds the buckets of its sizes."""
        if name in _BUCKETS:
            values = [*values, *map(_BUCKETS[name], values)]
        if name == "v_head_dim":
            return {name: values, "head_dim": values}
        if name == "q_len":
            return {name: values + [None] * (1 in values), "seqlen": values}
        default = vars(AttentionProblem.from_fields({"head_dim": 1, "seqlen": 1}))[name]
        return {name: values + [None] * (default in values)}

    def presets(self) -> Iterator[tuple[str, Sequence[AttentionProblem]]]:
        return ((preset, load_workload([preset]).problems) for preset in PRESETS)

    def x_axis(self, problems: Sequence[AttentionProblem]) -> str:
        return "seqlen"

    def curve(self, problem: AttentionProblem, x_axis: str) -> tuple[str, str]:
        words = problem.replace(k_quant=None, v_quant=None).describe().split()
        shape = " ".join(word for word in words if word != f"s{problem.seqlen}")
        return shape, spell_kv_quant(problem.k_quant, problem.v_quant)

    def samples(self, target: Target) -> Sequence[tuple[AttentionProblem, Config]]:
        return sample_defaults(target)

    def advice(self, profile: Profile, file: str) -> Advice | None:
        kernels = [kernel for kernel in profile.kernels if kernel.category == ATTENTION]
        if profile.has_shapes:
            return Advice(ATTENTION, kernels, shlex.join(["autotune", "sweep", file]))
        remark = f"The file cannot be swept: {profile.why_no_shapes}."
        return Advice(ATTENTION, kernels, "autotune sweep MODEL", remark) if kernels or profile.unlisted_us else None


FRONT = _AttentionFront(ATTENTION_SCHEMA)
