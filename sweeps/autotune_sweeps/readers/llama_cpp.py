"""What llama.cpp, or a program built on it, prints as it loads a model."""

import re
from dataclasses import dataclass, field
from json import JSONDecodeError
from typing import Any

from autotune_kernels.errors import InvalidInputError
from autotune_sweeps import limits
from autotune_sweeps.axes import parse_size, parse_value
from autotune_sweeps.grid import Reading, located
from autotune_sweeps.models import DEFAULT_CHUNK, Layer, Usage, reading_of_model
from autotune_sweeps.readers.gguf import layers_of
from autotune_sweeps.readers.left_out import LeftOut

_ANY_LINE_OF_A_LOG = re.compile(
    r"llama_model_load\w{0,99}:|llm_load_print_meta:|print_info:|llama_context:|srv\s+\w*load_model:|ggml_cuda_init:",
    re.IGNORECASE,
)
_VALUE = r"(\[[^\]]*\]?|[\w.+-]+)"
_NEW_MODEL = re.compile(r"llama_model_loader:\s+loaded meta data")
_METADATA = re.compile(rf"llama_model_loader:\s+-\s+kv\s+\d+:\s+[\w-]+\.([\w.]+)\s+\S+\s+=\s+{_VALUE}")
_MODEL_FACT = re.compile(rf"(?:llm_load_print_meta|print_info):\s+(\w+|causal attn)\s*=\s*{_VALUE}")
_SETTING = re.compile(r"llama_(?:context|init_from_model|new_context_with_model):\s+(n_\w+)\s*=\s*(\d+)")
_CACHE_TYPES = re.compile(r"type_k = '(\w+)', type_v = '(\w+)'|\bk \((\w+)\):.{0,99}\bv \((\w+)\):")
_CACHE_LAYERS = re.compile(r"cells,\s*(\d+) layers")
_OFFLOADED = re.compile(r"offloaded (\d+)/\d+ layers")
# Of two figures, the last is for generation. The first also counts weights that visit the GPU for large batches.
_SPLITS = re.compile(r"graph splits\s*=\s*(?:\d+ \(with bs=\d+\), )?(\d+)")
_FAILURE = re.compile(r"(error loading|failed to load) model|failed to (create|initialize)( the)? context")
_GGUF_KEYS = {
    "n_embd": "embedding_length",
    "n_layer": "block_count",
    "n_expert": "expert_count",
    "n_head": "attention.head_count",
    "n_head_kv": "attention.head_count_kv",
    "n_rot": "rope.dimension_count",
    "n_swa": "attention.sliding_window",
    "n_embd_head_k": "attention.key_length",
    "n_embd_head_v": "attention.value_length",
    "n_embd_head_k_swa": "attention.key_length_swa",
    "n_embd_head_v_swa": "attention.value_length_swa",
    "n_embd_head_k_mla": "attention.key_length_mla",
    "n_embd_head_v_mla": "attention.value_length_mla",
    "n_lora_kv": "attention.kv_lora_rank",
    "f_max_alibi_bias": "attention.max_alibi_bias",
    "causal attn": "attention.causal",
    "arch": "arch",
    "is_swa_any": "is_swa_any",
    "no_alloc": "no_alloc",
    "vocab_only": "vocab_only",
}
_SPLITS_OF_MANY_GPUS = 9


@dataclass
class _Run:
    line: int
    facts: dict[str, Any] = field(default_factory=dict)
    """About the model, by GGUF key."""
    settings: dict[str, int] = field(default_factory=dict)
    cache_types: list[str] = field(default_factory=list)
    cache_layers: int = 0
    """The layers that have attention, and so a KV cache."""
    splits: int = 0
    failed: bool = False

    @property
    def describes_model(self) -> bool:
        return "attention.head_count" in self.facts

    @property
    def why_left_out(self) -> str | None:
        if self.facts.get("no_alloc") or self.facts.get("vocab_only"):  # to fit the memory, or for the tokenizer
            return "a trial load"
        if self.failed:
            return "it failed to load"
        if not self.describes_model:
            return "it does not describe its model"
        return None if "n_ctx" in self.settings else "it ends before its context is made"


def is_log(text: str) -> bool:
    return _ANY_LINE_OF_A_LOG.search(text) is not None


def read_log(text: str, context: int | None) -> Reading:
    runs = _runs(text)
    if not any(run.describes_model for run in runs):
        raise InvalidInputError("this llama.cpp log has no model facts: name the GGUF file, or log again with -lv 4")
    if all(run.why_left_out for run in runs):
        raise InvalidInputError(
            "no model finishes loading in this llama.cpp log: give all of it, or name the GGUF file"
        )
    whole = Reading([], _notes_on_left_out(runs))
    facts, layers = None, []
    for run in runs:
        if not run.why_left_out:
            with located(f"the run from line {run.line}"):
                if run.facts is not facts:  # contexts on one model share its facts
                    facts = run.facts
                    layers = _layers(facts, whole.notes)
                usage, notes = _usage(run, context), _notes(run)
                if context and context > usage.context:
                    notes.append(f"a run's context ends at {usage.context:,} tokens: use --seqlen to tune past it")
                reading = reading_of_model(layers, usage, notes)
            whole.grids += reading.grids
            whole.notes += reading.notes
            limits.require_problems(len(whole.grids))
    return Reading(whole.grids, list(dict.fromkeys(whole.notes)))


def _notes_on_left_out(runs: list[_Run]) -> list[str]:
    left_out = LeftOut()
    for run in runs:
        if run.why_left_out and (run.facts or run.settings or run.failed):
            left_out.add(f"the run from line {run.line}", run.why_left_out)
    return left_out.notes()


def _layers(facts: dict[str, Any], notes: list[str]) -> list[Layer]:
    if facts.get("is_swa_any") == 0:  # the file has a window, which no layer uses
        facts = facts | {"attention.sliding_window": 0}
    return list(dict.fromkeys(layers_of(str(facts.get("arch", facts.get("architecture"))), facts, notes)))


def _runs(text: str) -> list[_Run]:
    runs = [_Run(1)]
    for number, line in enumerate(text.lower().split("\n"), start=1):
        run = runs[-1]
        if _NEW_MODEL.search(line):
            runs.append(_Run(number))
        elif match := _METADATA.search(line):
            if not _is_cut(match[2]) or match[1] == "attention.sliding_window_pattern":  # print_info has the others
                run.facts[match[1]] = _literal(match[2])
        elif (match := _MODEL_FACT.search(line)) and match[1] in _GGUF_KEYS:
            if run.settings or run.failed or (match[1] == "arch" and "arch" in run.facts):
                runs.append(run := _Run(number))
            run.facts[_GGUF_KEYS[match[1]]] = _literal(match[2])
            if _is_cut(match[2]):
                raise InvalidInputError(f"line {number}: the list {match[1]} is cut short: give the log unwrapped")
        elif match := _SETTING.search(line):
            if match[1] in run.settings:  # another context on the same model
                runs.append(run := _Run(number, run.facts))
            run.settings[match[1]] = limits.whole_number(match[2])
        elif match := _CACHE_TYPES.search(line):
            run.cache_types = [name for name in match.groups() if name]
            if layers := _CACHE_LAYERS.search(line):  # sliding layers have a cache of their own
                run.cache_layers += limits.whole_number(layers[1])
        elif match := _OFFLOADED.search(line):
            run.facts["offloaded"] = limits.whole_number(match[1])
        elif match := _SPLITS.search(line):
            run.splits = limits.whole_number(match[1])
        elif _FAILURE.search(line) and not run.splits:  # after its graph is built, a failure is the next run's
            run.failed = True
    return runs


def _is_cut(text: str) -> bool:
    return text.startswith("[") and not text.endswith("]")


def _literal(text: str) -> Any:
    """A long list is printed cut short, in the middle of an item, so that item is dropped."""
    if _is_cut(text):
        text = text.rsplit(",", 1)[0] + "]"
    limits.Nesting().check(text.encode())
    try:
        return limits.JSON_DECODER.decode(text)
    except JSONDecodeError:
        return text


def _usage(run: _Run, context: int | None) -> Usage:
    settings = run.settings
    own_context = parse_size("n_ctx", settings.get("n_ctx_seq") or settings.get("n_ctx_per_seq") or settings["n_ctx"])
    types = "/".join("none" if name == "f32" else name for name in run.cache_types) or "none"
    return Usage(
        context=min(own_context, context or own_context),
        sequences=settings.get("n_seq_max") or 1,
        chunk=settings.get("n_ubatch") or DEFAULT_CHUNK,
        **parse_value("kv_quant", types),
    )


def _notes(run: _Run) -> list[str]:
    notes = []
    if not run.cache_types and run.facts.get("attention.causal", True):
        notes.append("the log does not say how the cache is stored, so it is taken as 16-bit: --kv-quant sets it")
    if run.splits > _SPLITS_OF_MANY_GPUS and 0 < (layers := _attention_layers_on_gpu(run)) <= run.splits:
        unless = ", unless the experts were put there on purpose" if run.facts.get("expert_count") else ""
        notes.append(
            f"graph splits = {run.splits}: in llama.cpp, attention fell to the CPU in {layers} layers{unless}. "
            "autotune speeds up PyTorch programs, not llama.cpp itself"
        )
    return notes


def _attention_layers_on_gpu(run: _Run) -> int:
    """In a hybrid model, only some layers have attention."""
    blocks = run.facts.get("block_count")
    if not isinstance(blocks, int) or blocks <= 0:
        blocks = run.cache_layers or run.facts.get("offloaded") or 1
    offloaded = min(run.facts.get("offloaded", blocks), blocks)
    return int((run.cache_layers or blocks) * offloaded // blocks)
