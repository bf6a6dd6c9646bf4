"""From a model's problems to the steps that a serving engine makes of them."""

from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import InvalidInputError

ENGINES = ("vllm",)
_STEPS = ((4, 1), (64, 1), (64, 4), (64, 64), (64, 4096), (1, 64), (1, 4096))
"""(sequences, most queries): decodes, drafts, short turns and prompts. Neighbours serve the sizes between."""


def check_engine(engine: str | None) -> None:
    if engine not in (None, *ENGINES):
        raise InvalidInputError(f"unknown engine {engine!r}: use {', '.join(ENGINES)}")


def steps_of(problems: list[AttentionProblem]) -> list[AttentionProblem]:
    """For each kind of causal layer, at its longest context. An engine runs the others as they are."""
    contexts: dict[AttentionProblem, int] = {}
    others = []
    for problem in problems:
        if problem.causal and problem.dtype != "int8" and problem.bias != "mask":
            layer = problem.replace(phase="step", mix=None, batch=1, q_len=1, seqlen=1)
            contexts[layer] = max(contexts.get(layer, 1), problem.seqlen)
        else:
            others.append(problem)
    steps = (
        layer.replace(batch=batch, q_len=min(q_len, context), seqlen=context)
        for layer, context in contexts.items()
        for batch, q_len in _STEPS
    )
    return list(dict.fromkeys([*steps, *others]))
