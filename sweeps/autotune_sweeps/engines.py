"""From a model's problems to the steps that a serving engine makes of them."""

from collections.abc import Collection, Iterator, Mapping

from autotune_kernels.arithmetic import next_power_of_two
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.attention.step.mix import q_len_bucket
from autotune_kernels.errors import InvalidInputError

ENGINES = ("vllm",)
_STEPS = ((4, 1), (64, 1), (64, 4), (64, 64), (64, 4096), (1, 64), (1, 4096))
"""(sequences, most queries): decodes, drafts, short turns and prompts. Neighbours serve the sizes between."""
MOST_ABSORBED_QUERIES = 128
"""An MLA layer decompresses its keys for a longer chunk. DeepSeek's two forms take as many FLOPs at 171."""
MOST_DECOMPRESSED_KEYS = 16_384
"""At once, unless a step may hold more tokens than that."""
_SHORT_PROMPT = 512
"""Such prompts come several to a step."""


def check_engine(engine: str | None) -> None:
    if engine not in (None, *ENGINES):
        raise InvalidInputError(f"unknown engine {engine!r}: use {', '.join(ENGINES)}")


def steps_of(
    calls: Mapping[AttentionProblem, float], fixed: Collection[str], decompressed: Collection[AttentionProblem]
) -> dict[AttentionProblem, float]:
    """Steps for each kind of causal layer, at its longest context, and with its own values of the `fixed` fields.

    What MLA has `decompressed` becomes packed chunks instead. Other problems, and those that are steps already, stay as
    they are and keep their calls.
    """
    contexts: dict[AttentionProblem, int] = {}
    others = {}
    for problem, count in calls.items():
        if problem.is_step or problem.top_k or not problem.causal or problem.dtype == "int8" or problem.bias == "mask":
            others[problem] = count
        elif problem in decompressed:
            others |= dict.fromkeys(_chunks(problem, fixed), 0.0)
        else:
            free = {name: 1 for name in ("batch", "q_len") if name not in fixed}
            layer = problem.replace(phase="step", seqlen=1, **free)
            contexts[layer] = max(contexts.get(layer, 1), problem.seqlen)
    steps = (
        layer.replace(
            batch=layer.batch if "batch" in fixed else batch,
            q_len=layer.q_len if "q_len" in fixed else min(q_len, context),
            seqlen=context,
        )
        for layer, context in contexts.items()
        for batch, q_len in _STEPS
    )
    absorbed = q_len_bucket(MOST_ABSORBED_QUERIES)
    return {step: 0.0 for step in steps if not step.latent or step.q_len <= absorbed} | others


def _chunks(problem: AttentionProblem, fixed: Collection[str]) -> Iterator[AttentionProblem]:
    if problem.q_len <= MOST_ABSORBED_QUERIES:
        return
    q_len = next_power_of_two(problem.q_len)
    seqlen = max(next_power_of_two(min(problem.seqlen, MOST_DECOMPRESSED_KEYS)), q_len)
    chunk = problem.replace(varlen=True, page_size=None, q_len=q_len, seqlen=seqlen)
    yield chunk
    if "batch" not in fixed and q_len == seqlen <= _SHORT_PROMPT:
        yield chunk.replace(batch=4)
    if problem.seqlen > seqlen:  # the earlier keys take passes of their own
        yield chunk.replace(causal=False, batch=1)
