"""Patches where transformers has no interface to register with. Each leaves other implementations alone."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers import AttentionInterface, CompileConfig, GenerationMixin, PreTrainedModel
from transformers.generation.continuous_batching import ContinuousBatchingManager, PagedAttentionCache, initialization
from transformers.generation.continuous_batching import cache as paged_cache
from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingAsyncIOs

from autotune.transformers.attention import attention_forward
from autotune.transformers.cache import QuantizedCache
from autotune.transformers.paged import UPDATE_TAKES_THE_BATCH, is_read_in_place, takes_a_block_table
from autotune.transformers.replay import Replayer
from autotune_kernels.errors import UnsupportedError

NAME, PAGED_NAME = "autotune", "autotune_paged"


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function with one that gets the original first. One that this release lacks is skipped."""

    def install(patch: Callable[..., Any]) -> None:
        if original := getattr(owner, name, None):
            setattr(owner, name, functools.wraps(original)(lambda *args, **named: patch(original, *args, **named)))

    return install


def _is_ours(config: Any) -> bool:
    return config is not None and config.get_text_config(decoder=True)._attn_implementation in (NAME, PAGED_NAME)


def _cache_among(inputs: dict[str, Any]) -> QuantizedCache | None:
    return next((each for each in inputs.values() if isinstance(each, QuantizedCache)), None)


def _static_cache_among(inputs: dict[str, Any]) -> QuantizedCache | None:
    cache = _cache_among(inputs)
    return cache if cache is not None and cache.is_compileable else None


def patch_generate() -> None:
    @_around(GenerationMixin, "_prefill")
    def announce_length(
        original: Any, model: Any, input_ids: Any, generation_config: Any, model_kwargs: Any, *args: Any, **named: Any
    ) -> Any:
        """A cache that knows the prompt's length takes its room once, and not again for later chunks."""
        prefill = functools.partial(original, model, input_ids, generation_config, model_kwargs, *args, **named)
        cache = _cache_among(model_kwargs)
        if cache is None or generation_config.prefill_chunk_size is None:
            return prefill()
        shared = cache.quantized_layers[0].shared
        shared.prompt_length = input_ids.shape[1]
        try:
            return prefill()
        finally:
            shared.prompt_length = 0

    @_around(GenerationMixin, "_valid_auto_compile_criteria")
    def may_replay(original: Any, model: Any, model_kwargs: dict[str, Any], generation_config: Any) -> Any:
        if _static_cache_among(model_kwargs) is None:
            return original(model, model_kwargs, generation_config)
        is_asked_for = model.device.type == "cuda" or getattr(
            generation_config.compile_config, "_compile_all_devices", 0
        )
        return bool(is_asked_for) and _is_ours(model.config) and not generation_config.disable_compile

    @_around(PreTrainedModel, "get_compiled_call")
    def replaying_call(original: Any, model: Any, compile_config: CompileConfig | None) -> Any:
        if not _is_ours(model.config):
            return original(model, compile_config)
        replayer = Replayer(model, compile_config)
        compiled = functools.cache(lambda: original(model, compile_config))

        def call(*args: Any, **inputs: Any) -> Any:
            if (cache := _static_cache_among(inputs)) is None:
                return compiled()(*args, **inputs)
            return model(*args, **inputs) if args else replayer(cache, inputs)

        return call


def patch_generate_batch() -> None:
    """transformers knows only its own implementations there. Ours needs what flash-attn does: no mask, and pages."""
    AttentionInterface.register(PAGED_NAME, attention_forward)  # with no mask function, so that none is made

    @_around(ContinuousBatchingManager, "switch_to_cb_friendly_attn")
    def keep_attention(original: Any, manager: Any, model: Any, *args: Any, **named: Any) -> None:
        if not _is_ours(model.config):
            original(manager, model, *args, **named)
        elif model.dtype not in (torch.float16, torch.bfloat16):
            raise UnsupportedError(
                f"generate_batch on autotune needs a model in bfloat16 or float16, not {model.dtype}"
            )
        elif model.config._attn_implementation == NAME:
            model.set_attn_implementation(PAGED_NAME)
            manager._original_attn_impl = NAME

    def needs_no_mask(original: Any, config: Any = None, *args: Any, **named: Any) -> Any:
        return _is_ours(config) or original(config, *args, **named)

    for module in (initialization, paged_cache):
        _around(module, "is_flash_attention_requested")(needs_no_mask)

    def keep_block_table(original: Any, config: Any, batching: Any, *args: Any, **named: Any) -> None:
        if not _is_ours(config):
            original(config, batching, *args, **named)
        elif not takes_a_block_table(config):
            batching.max_blocks_per_request = 0

    for name in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
        _around(initialization, name)(keep_block_table)

    def then_wait(original: Any, batches: Any, *args: Any, **named: Any) -> None:
        """Earlier releases zero a batch's inputs on one stream, and fill them on another without waiting."""
        original(batches, *args, **named)
        if _is_ours((inputs := batches.io_pairs[0].device_io).config):
            torch.accelerator.synchronize(inputs.device)

    for name in ("__init__", "reset"):
        _around(ContinuousBatchingAsyncIOs, name)(then_wait)

    def leave_in_place(
        original: Any, cache: Any, key_states: Any, value_states: Any, layer_idx: int, kwargs: Any
    ) -> Any:
        if _is_ours(cache.config):
            kwargs["paged_cache"] = cache
            if is_read_in_place(cache, layer_idx):
                return key_states, value_states
        return original(cache, key_states, value_states, layer_idx, kwargs)

    if UPDATE_TAKES_THE_BATCH:
        _around(PagedAttentionCache, "update")(torch.compiler.disable(leave_in_place))


class _AttentionClasses(dict[str, Any]):
    """A model's own attention class for each implementation."""

    model_name: str

    def __missing__(self, name: str) -> NoReturn:
        if name != NAME:
            raise KeyError(name)
        raise UnsupportedError(
            f'{self.model_name} cannot take attn_implementation="{NAME}": it computes its attention itself, '
            f"as {' or '.join(self)}"
        )


def patch_loading() -> None:
    @_around(PreTrainedModel, "get_correct_attn_implementation")
    def refuse_by_name(original: Any, model: Any, requested_attention: str | None, *args: Any, **named: Any) -> Any:
        """The error waits for the lookup, since only one part of a model may make it."""
        names = vars(sys.modules[type(model).__module__]) if requested_attention == NAME else {}
        for name, table in names.items():
            if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict):
                names[name] = _AttentionClasses(table)
                names[name].model_name = f"{type(model).__name__} ({model.config.model_type})"
        return original(model, requested_attention, *args, **named)
