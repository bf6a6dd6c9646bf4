"""From a model's problems to the steps that a serving engine makes of them."""

from collections.abc import Collection, Mapping

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import InvalidInputError

ENGINES = ("vllm",)
_STEPS = ((4, 1), (64, 1), (64, 4), (64, 64), (64, 4096), (1, 64), (1, 4096))
"""(sequences, most queries): decodes, drafts, short turns and prompts. Neighbours serve the sizes between."""


def check_engine(engine: str | None) -> None:
    if engine not in (None, *ENGINES):
        raise InvalidInputError(f"unknown engine {engine!r}: use {', '.join(ENGINES)}")


def steps_of(calls: Mapping[AttentionProblem, float], fixed: Collection[str]) -> dict[AttentionProblem, float]:
    """Steps for each kind of causal layer, at its longest context, and with its own values of the `fixed` fields.

    Other problems, and those that are steps already, stay as they are and keep their calls.
    """
    contexts: dict[AttentionProblem, int] = {}
    others = {}
    for problem, count in calls.items():
        if problem.causal and not problem.is_step and problem.dtype != "int8" and problem.bias != "mask":
            free = {name: 1 for name in ("batch", "q_len") if name not in fixed}
            layer = problem.replace(phase="step", seqlen=1, **free)
            contexts[layer] = max(contexts.get(layer, 1), problem.seqlen)
        else:
            others[problem] = count
    steps = (
        layer.replace(
            batch=layer.batch if "batch" in fixed else batch,
            q_len=layer.q_len if "q_len" in fixed else min(q_len, context),
            seqlen=context,
        )
        for layer, context in contexts.items()
        for batch, q_len in _STEPS
    )
    return dict.fromkeys(steps, 0.0) | others
