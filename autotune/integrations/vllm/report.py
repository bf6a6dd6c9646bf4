"""The log line that says where the configs came from, and how to tune them."""

import shlex
from collections import Counter
from collections.abc import Mapping

from autotune.lookup import SOURCES
from autotune_kernels.attention.problem import AttentionProblem
from autotune_sweeps.axes import spell_kv_quant


def describe_configs(sources: Mapping[AttentionProblem, str], model: str, tp: int, context: int) -> str:
    counts = Counter(sources.values())
    tally = ", ".join(f"{counts[source]} {source}" for source in SOURCES if counts[source])
    flags: dict[str, set[object]] = {"--context": {context}, "--tp": {tp}, "--dtype": {each.dtype for each in sources}}
    words = ["autotune", "sweep", model]
    if steps := [problem for problem in sources if problem.is_step]:
        words += ["--engine", "vllm"]
        flags["--page-size"] = {step.page_size for step in steps}
        flags["--kv-quant"] = {spell_kv_quant(step.k_quant, step.v_quant) for step in steps}
    for flag, values in flags.items():
        words += [flag, ",".join(sorted(map(str, values)))]
    return f"autotune is warm for {len(sources)} problems. Configs: {tally}. To tune them here: {shlex.join(words)}"
