"""What a preset shares with a model, beyond its sweep file: a context that can grow, and a cache."""

from autotune_kernels.attention.problem import AttentionProblem
from autotune_sweeps.caches import CachedLayer, ModelCache
from autotune_sweeps.grid import Grid, Reading

_LAYERS = {
    "gemma3-12b": {CachedLayer(8, 256, 256, None): 8, CachedLayer(8, 256, 256, 1024): 40},
    "llama3-8b": {CachedLayer(8, 128, 128, None): 32},
}


def as_a_model(name: str, preset: Reading, context: int | None, *, may_lengthen: bool) -> Reading:
    """The decodes, chunks and steps on its longest cache are also tuned at a longer context."""
    problems = [AttentionProblem.from_fields(row) for grid in preset.grids for row in grid.rows()]
    cached = [problem for problem in problems if problem.q_len < problem.seqlen and not problem.mix]
    longest = max((problem.seqlen for problem in cached), default=0)
    context = context or longest
    longer = [each.replace(seqlen=context) for each in cached if may_lengthen and each.seqlen == longest < context]
    cache = ModelCache(_LAYERS[name], context) if name in _LAYERS else None
    return Reading([*preset.grids, *(Grid.point(problem.to_json()) for problem in longer)], preset.notes, cache)
