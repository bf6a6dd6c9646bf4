"""Attention's configs as release 0.1.0 stored them, in today's names.

Revision 0003 rewrites a database by this. What cannot be rewritten, a read-only file or an export, is read through it.
"""

from typing import Any

_VARIANTS = {
    "tiled": "portable",
    "transposed": "swap_ab",
    "sliced": "warp_split",
    "hopper": "sm90",
    "hopper_transposed": "sm90_swap_ab",
}
_KEYS = {"claims_jobs": "claims_tiles", "packs_heads": "pack_gqa"}
_FEWEST_BALANCED_KEYS = 1500


def renamed(op: Any, problem: Any, config: Any) -> Any:
    """Any other config comes back as it is. No two get the same name, and choices that were rules become keys."""
    if op != "attention" or not (isinstance(config, dict) and isinstance(problem, dict)):
        return config
    if (variant := _VARIANTS.get(str(config.get("variant")))) is None:
        return config
    config = {_KEYS.get(key, key): value for key, value in config.items()} | {"variant": variant}
    if variant not in ("portable", "sm90") and config.get("staged") is False:
        del config["staged"]
    if variant.startswith("sm90"):
        config["fills_waves"] = True
    elif problem.get("phase") == "decode":
        config["stream_k"] = _was_balanced(problem)
    return dict(sorted(config.items()))


def _was_balanced(problem: dict[str, Any]) -> bool:
    """Or, with one sequence, would have been in a batch."""
    try:
        left = (problem.get("window") or [-1])[0]
        keys = problem["seqlen"] if left < 0 else min(problem["seqlen"], left + problem.get("q_len", 1))
        is_long = keys >= _FEWEST_BALANCED_KEYS and problem.get("bias") != "mask" and problem.get("dtype") != "int8"
        return bool(is_long or problem.get("batch", 1) == 1)
    except (LookupError, TypeError):  # no release can use such a problem
        return False
