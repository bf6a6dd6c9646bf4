"""The flags that name problems, written once for every command that takes them."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from autotune.cli.output import print_note
from autotune.workloads import load_workload
from autotune_sweeps import Axes, Workload, parse_axes, preset_names
from autotune_sweeps.axes import parse_size

_AXIS_FLAGS = {
    "phase": ("LIST", "prefill, decode or step. Like every axis, it takes a comma list."),
    "dtype": ("LIST", "bf16, fp16 or int8."),
    "head_dim": ("LIST", "Size of a head."),
    "v_head_dim": ("LIST", "Size of a V head, where it differs."),
    "seqlen": ("LIST", "Keys. 4k is 4096."),
    "q_len": ("LIST", "Query tokens: 1 in decode, else seqlen."),
    "min_seqlen": ("LIST", "The shortest sequence of a ragged batch."),
    "batch": ("LIST", "Sequences in a batch."),
    "mix": ("LIST", "A step's sequences, such as 60*1:~1500+1988:6000: 60 decodes and a chunk."),
    "heads": ("LIST", "Query and KV heads, such as 16/8."),
    "kv_heads": ("LIST", "KV heads alone."),
    "kv_quant": ("LIST", "KV format: none, q8_0, q4_0 and others. q8_0/q4_0 sets K and V each."),
    "k_quant": ("LIST", "K's format alone."),
    "v_quant": ("LIST", "V's format alone."),
    "window": ("LIST", "LEFT/RIGHT or none. A sliding window of 1024 is 1023/0."),
    "page_size": ("LIST", "Tokens in a page of the cache, or none."),
    "bias": ("LIST", "none, alibi or mask."),
    "causal": ("true|false", "A query sees no later key."),
    "softcap": ("true|false", "Scores are capped with tanh."),
    "sinks": ("true|false", "Each head has a sink logit."),
    "varlen": ("true|false", "Sequences are packed end to end."),
    "interleaved": ("true|false", "The interleaved int8 layout."),
}

Command = Callable[..., Any]


def with_axes(command: Command) -> Command:
    """Turns a command's parameter `axes: Axes` into the axis flags."""
    return _with_flags(command, "axes", _axis_parameters(), _axes)


def with_workload(command: Command) -> Command:
    """Turns a command's parameter `workload: Workload` into WORKLOAD arguments, the axis flags, --tp and the like."""
    kinds = f"A preset ({', '.join(preset_names())}), a file, or a model's folder or id."
    sources = typer.Argument(metavar="WORKLOAD", help=kinds, show_default=False)
    tp = typer.Option("--tp", min=1, metavar="N", help="Divide the heads among N tensor-parallel ranks.")
    context = typer.Option("--context", metavar="TOKENS", help="The longest sequence, such as 32k.")
    engine = typer.Option("--engine", metavar="vllm", help="Take the steps that this engine makes of the workload.")
    parameters = [
        _parameter("sources", Annotated[list[str] | None, sources]),
        _parameter("tp", Annotated[int, tp], default=1),
        _parameter("context", Annotated[str | None, context]),
        _parameter("engine", Annotated[str | None, engine]),
    ]
    return _with_flags(command, "workload", parameters + _axis_parameters(), _workload)


def _axes(**flags: list[str] | None) -> Axes:
    return parse_axes({name: ",".join(texts) for name, texts in flags.items() if texts})


def _workload(
    sources: list[str] | None, tp: int, context: str | None, engine: str | None, **flags: list[str] | None
) -> Workload:
    longest = None if context is None else parse_size("--context", context)
    workload = load_workload(sources or (), _axes(**flags), tp=tp, context=longest, engine=engine)
    for note in workload.notes:
        print_note(note)
    return workload


def _axis_parameters() -> list[inspect.Parameter]:
    return [
        _parameter(
            name, Annotated[list[str] | None, typer.Option(f"--{name.replace('_', '-')}", metavar=form, help=text)]
        )
        for name, (form, text) in _AXIS_FLAGS.items()
    ]


def _parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _with_flags(command: Command, name: str, flags: list[inspect.Parameter], combine: Command) -> Command:
    """Typer reads flags from a signature, so the wrapper gets one in which `flags` stand for the named parameter."""

    @functools.wraps(command)
    def wrapper(**values: Any) -> Any:
        combined = combine(**{flag.name: values.pop(flag.name) for flag in flags})
        return command(**values, **{name: combined})

    own = inspect.signature(command, eval_str=True).parameters.values()
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own if each.name != name] + flags
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper
