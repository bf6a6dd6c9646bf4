"""What each engine calls the file for a layer on a card."""

import re
from pathlib import PurePosixPath

from autotune.ops.vllm_moe.problem import MoeProblem

_MIG = " MIG "


def is_slice(card: str) -> bool:
    return _MIG in card


def vllm_name(problem: MoeProblem, card: str) -> PurePosixPath:
    """Within VLLM_TUNED_CONFIG_FOLDER. Every model of H200 reads the same file, and a MIG slice its card's."""
    card = "NVIDIA H200" if "H200" in card.split() else card.partition(_MIG)[0]
    return PurePosixPath(_name(problem, card).replace(" ", ""))


def sglang_name(problem: MoeProblem, card: str, triton: str) -> PurePosixPath:
    """Within SGLANG_MOE_CONFIG_DIR. SGLang fails on a folder whose version is anything but numbers."""
    version = "_".join(re.findall(r"[0-9]+", triton)[:3]) or "0"
    return PurePosixPath("configs", f"triton_{version}", _name(problem, card))


def _name(problem: MoeProblem, card: str) -> str:
    device = re.sub(r"[\s/\\\0]+", "_", card)
    parts = [f"E={problem.local_experts}", f"N={problem.intermediate}", f"device_name={device}"]
    parts += ["dtype=fp8_w8a8"] * problem.is_fp8 + [f"block_shape={[problem.block] * 2}"] * bool(problem.block)
    return f"{','.join(parts)}.json"
