"""A few problems whose defaults reach every variant, and every kernel. `autotune doctor` and CI compile them."""

from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.op import Config, Json
from autotune_kernels.runtime.targets import Target

_MLA: Json = {"head_dim": 576, "v_head_dim": 512, "latent": True, "kv_heads": 1, "seqlen": 8192, "q_len": 1}
SAMPLE_PROBLEMS: tuple[Json, ...] = (
    {"head_dim": 128, "seqlen": 4096},
    {"head_dim": 128, "seqlen": 4096, "kv_quant": "q8_0", "varlen": True, "batch": 4},  # staged, with overruns
    {"head_dim": 256, "seqlen": 8192, "q_len": 64, "kv_quant": "q8_0"},  # a short chunk
    {"head_dim": 128, "seqlen": 512, "q_len": 1, "kv_quant": "q4_0"},  # split
    {"head_dim": 128, "seqlen": 32768, "q_len": 1, "batch": 4, "kv_quant": "q8_0", "page_size": 16},  # stream-K
    {"head_dim": 128, "seqlen": 8192, "q_len": 1, "batch": 9},
    {"head_dim": 128, "seqlen": 700, "q_len": 1},
    {"head_dim": 128, "seqlen": 700, "q_len": 1, "heads": 128},  # 16 rows for each KV head
    {"head_dim": 128, "seqlen": 8192, "q_len": 8, "batch": 32, "page_size": 16},  # drafts
    {**_MLA, "heads": 16, "batch": 32},
    {**_MLA, "heads": 128, "batch": 32, "top_k": 2048, "kv_quant": "q8_0"},
    {"head_dim": 128, "mix": "60*1:~1500+1988:6000"},
    {"head_dim": 128, "mix": "60*1:~1500+1988:6000", "kv_quant": "q8_0"},
    {**_MLA, "heads": 16, "mix": "30*1:~1500+100:900", "q_len": None},
    {"head_dim": 128, "mix": "32*4:~2500", "heads": 64},  # a step of drafts
)


def sample_defaults(target: Target) -> list[tuple[AttentionProblem, Config]]:
    """Each problem with its first default, and with its first of any variant that no problem starts with."""
    problems = map(ATTENTION.problem_from_json, SAMPLE_PROBLEMS)
    defaults = {problem: ATTENTION.default_configs(problem, target) for problem in problems}
    samples = [(problem, configs[0]) for problem, configs in defaults.items()]
    for problem, configs in defaults.items():
        for config in configs:
            if all(ATTENTION.variant(config) != ATTENTION.variant(other) for _, other in samples):
                samples.append((problem, config))
    return samples
