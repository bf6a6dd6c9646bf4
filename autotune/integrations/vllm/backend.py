"""The classes that vLLM asks of an attention back end."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import PrefillPrefixLMAttention
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode
from vllm.v1.kv_cache_layout import KVCacheLayout

from autotune import UnsupportedError
from autotune.api.append import append_rotated
from autotune.integrations.vllm import NAME, logger
from autotune.integrations.vllm.attention import Layer, Step, with_slots
from autotune.integrations.vllm.cache_dtypes import CACHE_DTYPES, PLUGIN_DTYPES
from autotune.integrations.vllm.pages import PAGE_MULTIPLE, Caches, PageLayout
from autotune.integrations.vllm.report import describe_configs
from autotune.integrations.vllm.warmup import Limits, Warmup
from autotune_kernels.attention.problem import MAX_HEAD_DIM, MAX_V_HEAD_DIM

WARMUP = Warmup()


class AutotuneBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(CACHE_DTYPES)
    # Only forward() has the queries, which rotate in the append's launch.
    forward_includes_kv_cache_update = True

    plugin_dtype: ClassVar[str] = ""
    """That of the latest layer to have one of ours. vLLM's cache spec does not hold the name."""

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type["AutotuneImpl"]:
        return AutotuneImpl

    @staticmethod
    def get_builder_cls() -> type["AutotuneMetadataBuilder"]:
        return AutotuneMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(PAGE_MULTIPLE)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """Those in which a page is one run of bytes, and so is each head in it."""
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        if spec.kv_quant_mode != KVQuantMode.CUSTOM:
            return spec
        return dataclasses.replace(spec, state_content_bytes=cls.token_bytes(spec))

    @classmethod
    def token_bytes(cls, spec: AttentionSpec) -> int:
        return PageLayout(cls.plugin_dtype, spec.head_size, spec.head_size_v).token_bytes

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_V_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size <= MAX_HEAD_DIM and head_size_v <= MAX_V_HEAD_DIM

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def validate_configuration(cls, **configuration: Any) -> list[str]:
        reasons: list[str] = super().validate_configuration(**configuration)
        if configuration["use_mm_prefix"]:
            reasons.append("images would attend both ways: serve text alone, with --language-model-only")
        return reasons


class AutotuneImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        config = get_current_vllm_config()
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.is_encoder = attn_type == AttentionType.ENCODER_ONLY
        self.may_be_non_causal = config.attention_config.use_non_causal
        self._modules = config.compilation_config.static_forward_context
        self._dtype = torch.get_default_dtype()
        self._variants: dict[str, Any] = {
            "sliding_window": sliding_window,
            "softcap": float(logits_soft_cap or 0),
            "alibi_slopes": None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32),
            "sinks": sinks,
        }
        self._layer: Layer | None = None
        self._needs_keys = kv_cache_dtype in PLUGIN_DTYPES and kv_sharing_target_layer_name is None
        """Until its first call: a layer that never passes any writes its cache itself, in vLLM's layout."""
        self._views = WeakTensorKeyDictionary()  # vLLM frees the pool on which it measures graphs
        features = [name for name, value in others.items() if value is not None and value != -1]
        if config.model_config is not None and config.model_config.is_diffusion:
            features.append("diffusion models, whose sequences differ in their masks")
        refuse([*features, *cache_refusals(config, kv_cache_dtype)])
        if kv_cache_dtype in PLUGIN_DTYPES:
            AutotuneBackend.plugin_dtype = kv_cache_dtype

    def layer_of(self, module: Any) -> Layer:
        """`module` is the `Attention` that has this impl. Only it knows V's head size."""
        if self._layer is None:
            cache_dtype = "auto" if self.is_encoder else self._owner(module).kv_cache_dtype
            self._layer = Layer(
                heads=self.num_heads,
                kv_heads=self.num_kv_heads,
                layout=PageLayout(cache_dtype, self.head_size, module.head_size_v),
                dtype=self._dtype,
                scale=self.scale,
                **self._variants,
            )
        return self._layer

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise UnsupportedError(f"the {NAME} attention back end does not quantize its output")
        if self._needs_keys and key is None:
            refuse([f"a {self.kv_cache_dtype} cache in {layer.layer_name}, which the model writes itself"])
        self._needs_keys = False
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        if self.is_encoder:
            assert key is not None
            assert value is not None
            self.layer_of(layer).encode(query, key, value, attn_metadata, output)
            return output
        if layer.kv_sharing_target_layer_name is not None:
            key = value = None
        self.layer_of(layer).attend(query, key, value, self._caches(layer, kv_cache), attn_metadata, output)
        return output

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        """Some drafters write their context's keys and values with no attention."""
        if kv_cache.numel():
            append_rotated(*self._caches(layer, kv_cache), *with_slots(key, value, slot_mapping), None)

    def _caches(self, module: Any, pool: Tensor) -> Caches:
        caches: Caches | None = self._views.get(pool)
        if caches is None:
            owner, layout = self._owner(module), self.layer_of(module).layout
            caches = self._views[pool] = layout.views(pool, self._dtype, (owner._k_scale, owner._v_scale))
        return caches

    def _owner(self, module: Any) -> Any:
        """The layer that writes this one's cache, in its own format and with its own scales."""
        name = module.kv_sharing_target_layer_name
        return module if name is None else self._owner(self._modules[name])


class AutotuneMetadataBuilder(AttentionMetadataBuilder):
    # The device deals a step's work out by its real lengths, so a graph replays any step.
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        """The first moment at which the page size is known, and before any graph is captured: so it warms up."""
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        refuse_foreign_layers(vllm_config)
        for name in layer_names:
            module = vllm_config.compilation_config.static_forward_context[name]
            page_size = None if module.impl.is_encoder else kv_cache_spec.block_size
            limits = limits_of(vllm_config, getattr(module, "attention_chunk_size", None))
            for causal in _masks(module):
                WARMUP.run(module.impl.layer_of(module), causal, page_size, limits, torch.device(device))

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        report_warmup(self.vllm_config)
        if isinstance(common_attn_metadata.causal, Tensor):
            refuse(["a mask for each sequence"])
        return step_of(common_attn_metadata, common_attn_metadata.num_reqs)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A step holds only vLLM's own buffers, which the drafter has updated."""


def _masks(module: Any) -> tuple[bool, ...]:
    """The values that a step's `causal` may have for this layer."""
    if module.impl.is_encoder or isinstance(module, PrefillPrefixLMAttention):
        return (False,)
    return (True, False) if module.impl.may_be_non_causal else (True,)


def step_of(common: CommonAttentionMetadata, batch: int) -> Step:
    """Of the first `batch` sequences."""
    return Step(
        num_actual_tokens=common.num_actual_tokens,
        max_query_len=int(common.max_query_len),
        max_seq_len=int(common.max_seq_len),
        query_start_loc=common.query_start_loc[: batch + 1],
        seq_lens=common.seq_lens[:batch],
        block_table=common.block_table_tensor[:batch],
        slot_mapping=common.slot_mapping,
        causal=common.causal,
    )


def limits_of(config: VllmConfig, local_chunk: int | None = None) -> Limits:
    """For chunked local attention, vLLM makes a sequence of each chunk that a request's queries reach into."""
    sequences, tokens = config.scheduler_config.max_num_seqs, config.scheduler_config.max_num_batched_tokens
    context = config.model_config.max_model_len
    if local_chunk is None or local_chunk >= context:
        return Limits(sequences, tokens, context)
    return Limits(min(2 * sequences + tokens // local_chunk, tokens), tokens, local_chunk)


def report_warmup(config: VllmConfig) -> None:
    """At the first step, by when every builder has warmed up."""
    if WARMUP.sources:
        model, tp = config.model_config, config.parallel_config.tensor_parallel_size
        if config.parallel_config.rank == 0:
            logger.info("%s", describe_configs(WARMUP.sources, model.model, tp, model.max_model_len))
        WARMUP.sources.clear()


def cache_refusals(config: VllmConfig, cache_dtype: str) -> Iterator[str]:
    """Called while a layer is made, when the default dtype is the model's. MiMo-V2 skips `validate_configuration`."""
    dtype, modules = torch.get_default_dtype(), config.compilation_config.static_forward_context
    if cache_dtype in ("float16", "bfloat16") and getattr(torch, cache_dtype) != dtype:
        yield f"a {cache_dtype} cache for a model in {dtype}"
    in_use = {cache_dtype, *(getattr(module, "kv_cache_dtype", "") for module in modules.values())}
    if len(ours := sorted(in_use & PLUGIN_DTYPES.keys())) > 1:
        yield f"{' and '.join(ours)} caches in one engine"
    if cache_dtype in PLUGIN_DTYPES and config.kv_transfer_config and config.kv_transfer_config.is_kv_transfer_instance:
        # Connectors cut and reorder pages by token, and a token is no run of bytes in ours.
        yield f"a KV connector with --kv-cache-dtype {cache_dtype}"


def refuse_foreign_layers(config: VllmConfig) -> None:
    """Some models fix a layer's back end. vLLM then checks nothing, and its own take our bytes for fp8."""
    for name, module in config.compilation_config.static_forward_context.items():
        cache_dtype = getattr(module, "kv_cache_dtype", None)
        if cache_dtype in PLUGIN_DTYPES and not issubclass(backend := module.get_attn_backend(), AutotuneBackend):
            refuse([f"a {cache_dtype} cache in {name}, which the model gives to {backend.get_name()}"])


def refuse(features: Sequence[str]) -> None:
    if features:
        raise UnsupportedError(f"the {NAME} attention back end does not support {', or '.join(features)}")
