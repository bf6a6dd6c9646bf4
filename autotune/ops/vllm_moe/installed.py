"""What the installed vLLM would choose, read from its files: importing it takes seconds, and brings torch along."""

import __future__

import ast
import functools
import importlib.util
import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from autotune.ops.vllm_moe.names import vllm_name
from autotune.ops.vllm_moe.problem import MoeProblem
from autotune.ops.vllm_moe.space import as_launched
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.op import Config
from autotune_kernels.runtime.source_hash import hash_sources

MODULE = "vllm.model_executor.layers.fused_moe.fused_moe"
_TESTED = "autotune is tested with vLLM 0.35 and 0.36"
_HEURISTIC = "get_default_config"
_DECIDING = ("fused_moe_kernel", "invoke_fused_moe_triton_kernel", "_prepare_expert_assignment", _HEURISTIC)


@functools.cache
def source_file() -> Path | None:
    """The kernel's. None with no vLLM."""
    package = importlib.util.find_spec("vllm")
    if package is None or package.origin is None:
        return None
    return Path(package.origin).parent.joinpath(*MODULE.split(".")[1:]).with_suffix(".py")


def require_vllm() -> None:
    if source_file() is None:
        raise UnsupportedError(
            "vllm-moe times vLLM's own kernel, and vLLM is not installed here: install autotune beside it. "
            "--dry-run, query and db export need none"
        )
    if missing := [name for name in _DECIDING if name not in _functions()]:
        raise UnsupportedError(f"{source_file()} has no {missing[0]}: {_TESTED}")


@functools.cache
def source_hash() -> str:
    """Empty where there is no kernel to tell by."""
    functions = _functions()
    if not functions.keys() >= set(_DECIDING):
        return ""
    return hash_sources(functions[name].text for name in _DECIDING)


def shipped_configs(problem: MoeProblem, card: str) -> dict[int, Config]:
    """By tokens, from the file that vLLM comes with for this layer and card, if it has one."""
    source = source_file()
    entries = _read_configs(source.with_name("configs") / vllm_name(problem, card)) if source else {}
    return {tokens: as_launched(problem, entry) for tokens, entry in entries.items()}


def shipped_config(problem: MoeProblem, card: str) -> Config | None:
    configs = shipped_configs(problem, card)
    return configs[min(configs, key=lambda tokens: abs(tokens - problem.tokens))] if configs else None


def heuristic_config(problem: MoeProblem) -> Config | None:
    """What vLLM runs where it has no file."""
    if not source_hash():
        return None
    sizes = (problem.tokens, problem.local_experts, problem.intermediate, problem.hidden, problem.top_k)
    dtype, block_shape = "fp8_w8a8" if problem.is_fp8 else None, [problem.block] * 2 if problem.block else None
    try:
        return as_launched(problem, _heuristic()(*sizes, dtype, block_shape))
    except (AttributeError, KeyError, NameError, TypeError) as error:
        raise UnsupportedError(f"this vLLM's {_HEURISTIC} cannot be run ({error}): {_TESTED}") from error


@functools.cache
def _functions() -> dict[str, SimpleNamespace]:
    source = source_file()
    text = source.read_text(encoding="utf-8") if source and source.is_file() else ""
    lines = text.split("\n")
    return {
        node.name: SimpleNamespace(node=node, text="\n".join(lines[node.lineno - 1 : node.end_lineno]))
        for node in ast.parse(text).body
        if isinstance(node, ast.FunctionDef)
    }


@functools.cache
def _heuristic() -> Callable[..., Config]:
    """It is arithmetic on sizes, so it runs apart from its module."""
    names: dict[str, Any] = {
        "envs": SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        "current_platform": SimpleNamespace(is_rocm=lambda: False),
    }
    module = ast.Module([_functions()[_HEURISTIC].node], [])
    exec(compile(module, str(source_file()), "exec", __future__.annotations.compiler_flag), names)
    heuristic: Callable[..., Config] = names[_HEURISTIC]
    return heuristic


@functools.cache
def _read_configs(path: Path) -> dict[int, Config]:
    entries = json.loads(path.read_bytes()) if path.is_file() else {}
    return {int(tokens): entry for tokens, entry in entries.items() if tokens.isdecimal()}
