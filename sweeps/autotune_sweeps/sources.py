"""Finds what kind of thing a WORKLOAD is, from its content, and hands it to its reader."""

import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import limits
from autotune_sweeps.files import TextFile, open_binary
from autotune_sweeps.grid import Reading, located
from autotune_sweeps.profiles.table import is_profiler_table, read_table_calls
from autotune_sweeps.profiles.trace import is_trace, read_trace_calls
from autotune_sweeps.readers import diffusers, fmha, gguf, hugging_face, llama_cpp, recorded, shapes_csv, sweep_file
from autotune_sweeps.readers.hugging_face import CONFIG, Tracer

_PRESETS = Path(__file__).parent / "presets"
_MODEL_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_NAME = re.compile(r".*\.(toml|jsonl?|gz|gguf|csv|tsv|txt|log|sh)", re.IGNORECASE)
_JSON_START = re.compile(r'\s*(//|/\*|\{\s*["\'}/]|\[\s*[{\]])')
_SPACE = re.compile(r"\s*")
_KINDS = (
    "a sweep file with [[grid]] tables, a model's config.json or GGUF file, a llama.cpp log, an fmha command list, "
    "a CSV with head_dim and seqlen columns, recorded calls, or a torch.profiler trace"
)


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS.glob("*.toml"))


def read_source(source: str, context: int | None, tracer: Tracer | None = None) -> Reading:
    """`context` is the longest sequence to tune a model for."""
    with located(source):
        if path := _PRESETS / f"{source}.toml" if source in preset_names() else file_of(source):
            return _read_file(path, context, tracer)
        close = get_close_matches(source.lower(), preset_names(), n=1)
        hint = f"did you mean {close[0]}?" if close else f"the presets are {', '.join(preset_names())}"
        raise InvalidInputError(f"no such file, folder or preset, and a model's id is OWNER/NAME: {hint}")


def file_of(source: str) -> Path | None:
    """The file of that name, or the config of the model with that folder or id."""
    if source and os.path.exists(path := Path(os.path.expanduser(source))):
        return _model_file_in(path) if os.path.isdir(path) else path
    is_model_id = _MODEL_ID.fullmatch(source) and not _FILE_NAME.fullmatch(source)
    return hugging_face.download(source, CONFIG) if is_model_id else None


def file_beside(source: str, name: str) -> Path | None:
    """Another file of the model whose config `file_of` found. A renamed config has left its model's folder."""
    if not os.path.exists(path := Path(os.path.expanduser(source))):
        return hugging_face.download(source, name)
    beside = (path.parent if path.name == CONFIG else path) / name
    return beside if os.path.lexists(beside) else None


def _model_file_in(folder: Path) -> Path:
    if os.path.exists(config := folder / CONFIG):
        return config
    weights = sorted(path.name for path in folder.glob("*.gguf"))
    hint = f"name one of its files, such as {weights[0]}" if weights else "name a model's folder, or a file"
    raise InvalidInputError(f"the folder has no config.json: {hint}")


def _read_file(path: Path, context: int | None, tracer: Tracer | None) -> Reading:
    with open_binary(path) as stream:
        if stream.peek(4).startswith(gguf.MAGIC):
            return gguf.read_gguf(stream, context)
        file = TextFile(stream)
        if is_trace(file.head):
            return read_trace_calls(file)
        text = file.whole()
    if recorded.is_recording(text):
        return recorded.read_recording(text)
    if sweep_file.is_sweep_file(text):
        return sweep_file.read_sweep_file(text)
    if llama_cpp.is_log(text):
        return llama_cpp.read_log(text, context)
    if _JSON_START.match(text):
        return _read_json(text, context, tracer)
    if is_profiler_table(text):
        return read_table_calls(text)
    if fmha.is_command_list(text):
        return fmha.read_commands(text)
    if header := shapes_csv.find_header(text):
        return shapes_csv.read_csv(text, header)
    if text.startswith("version https://git-lfs"):
        raise InvalidInputError("this is a Git LFS pointer, not the file itself: run `git lfs pull`")
    raise InvalidInputError(f"cannot tell what this file is: a workload is {_KINDS}")


def _read_json(text: str, context: int | None, tracer: Tracer | None) -> Reading:
    limits.Nesting().check(text.encode())
    values = list(json_values(text))
    _, first = values[0]
    if len(values) == 1 and isinstance(first, dict) and not recorded.is_entry(first):
        if "traceEvents" in first:
            raise InvalidInputError("a trace is streamed as it was exported: remove what stands before its first {")
        if diffusers.is_config(first):
            return diffusers.read_config(first, context)
        return hugging_face.read_config(first, context, tracer)
    if len(values) == 1 and isinstance(first, list):
        values = [(f"entry {number}", entry) for number, entry in enumerate(first, start=1)]
    return recorded.read_entries(values)


def json_values(text: str) -> Iterator[tuple[str, Any]]:
    """One value, or several in a row as in JSON Lines, each with its place."""
    line, previous, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, previous = line + text.count("\n", previous, start), start
        try:
            value, end = limits.JSON_DECODER.raw_decode(text, start)
        except JSONDecodeError as error:
            raise InvalidInputError(f"not valid JSON: {error}") from error
        yield f"line {line}", value
