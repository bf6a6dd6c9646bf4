"""The classes that vLLM asks of a back end for MLA layers."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import MLAAttention, MLACommonMetadata
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MLAAttentionImpl,
)
from vllm.v1.attention.backends.utils import split_decodes_and_prefills
from vllm.v1.kv_cache_interface import AttentionSpec

from autotune.integrations.vllm.attention import Layer
from autotune.integrations.vllm.backend import (
    WARMUP,
    AutotuneBackend,
    cache_refusals,
    limits_of,
    refuse,
    refuse_foreign_layers,
    report_warmup,
    step_of,
)
from autotune.integrations.vllm.cache_dtypes import PLUGIN_DTYPES
from autotune.integrations.vllm.latent import Chunks, LatentLayer, keys_at_once, plan_chunks
from autotune.integrations.vllm.pages import Caches, PageLayout
from autotune_kernels.quant.formats import kv_format_named
from autotune_sweeps.engines import MOST_ABSORBED_QUERIES


class AutotuneMLABackend(AutotuneBackend):
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[Any]:
        return AutotuneMLAImpl

    @staticmethod
    def get_builder_cls() -> type[Any]:
        return AutotuneMLAMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def token_bytes(cls, spec: AttentionSpec) -> int:
        return kv_format_named(cls.plugin_dtype).row_bytes(spec.head_size)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        """Latents of 256 and 512, with a rotary part of 64."""
        return head_size in (320, 576)

    @classmethod
    def supports_sink(cls) -> bool:
        return False

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return False

    @classmethod
    def supports_non_causal(cls) -> bool:
        return False

    @classmethod
    def validate_configuration(cls, **configuration: Any) -> list[str]:
        reasons = super().validate_configuration(**configuration)
        if configuration["use_sparse"]:
            reasons.append("sparse MLA models, such as DeepSeek-V3.2, need another back end")
        return reasons


@dataclass
class LatentStep(MLACommonMetadata):
    """vLLM takes the first tokens, its `decode`, as absorbed, and the others as they are."""

    chunks: list[Chunks] = field(default_factory=list)


class AutotuneMLAImpl(MLAAttentionImpl):
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        kv_cache_dtype: str,
        attn_type: str,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        **others: Any,
    ) -> None:
        config, dtype = get_current_vllm_config(), torch.get_default_dtype()
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.kv_b_proj = float(scale), kv_cache_dtype, kv_b_proj
        features = [f"MLA with {name}" for name, value in others.items() if value is not None]
        if kv_cache_dtype in PLUGIN_DTYPES and config.model_config.is_hybrid:  # vLLM sizes their pages without us
            features.append(f"a {kv_cache_dtype} cache in a hybrid MLA model")
        refuse([*features, *cache_refusals(config, kv_cache_dtype)])
        layout = PageLayout(kv_cache_dtype, head_size, kv_lora_rank, latent=True)
        absorbed = Layer(heads=num_heads, kv_heads=1, layout=layout, dtype=dtype, scale=self.scale)
        self.layer = LatentLayer(absorbed, qk_head_dim, v_head_dim)
        self._most_keys = keys_at_once(*limits_of(config))
        self._modules = config.compilation_config.static_forward_context
        self._views = WeakTensorKeyDictionary()  # vLLM frees the pool on which it measures graphs
        if kv_cache_dtype in PLUGIN_DTYPES:
            AutotuneBackend.plugin_dtype = kv_cache_dtype
            # That pass would write the cache with vLLM's kernel, in vLLM's layout.
            config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False

    def do_kv_cache_update(
        self, kv_c_normed: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, *others: Any, **named: Any
    ) -> None:
        if kv_cache.numel():
            self.layer.append(kv_c_normed[:, None], k_pe, self._caches(kv_cache), slot_mapping)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, attn_metadata: LatentStep, layer: Any
    ) -> tuple[Tensor, None]:
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        return self.layer.attend_absorbed(q, self._caches(layer.kv_cache), attn_metadata.decode), None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        attn_metadata: LatentStep,
        k_scale: Tensor,
        output: Tensor,
        output_scale: Tensor | None = None,
    ) -> None:
        """The new keys are read from the cache too, so no answer depends on where a prompt was cut."""
        caches, out = self._caches(self._module.kv_cache), output.unflatten(1, (self.num_heads, -1))
        self.layer.attend_decompressed(q, caches, attn_metadata.chunks, self._project, out)

    def reserve_workspace(self) -> None:
        """vLLM is measuring memory, and already holds a projection of its own workspace's size."""
        layer, module = self.layer, self._module
        held = module.chunked_prefill_workspace_size * self.num_heads * layer.projected_dim
        missing = self._most_keys * layer.bytes_for_a_key - held * layer.absorbed.dtype.itemsize
        torch.empty(max(missing, 0), dtype=torch.uint8, device=module._k_scale.device)

    def _project(self, latents: Tensor) -> Tensor:
        projected: Tensor = self.kv_b_proj(latents.contiguous())[0]
        return projected

    @cached_property
    def _module(self) -> Any:
        return next(module for module in self._modules.values() if getattr(module, "impl", None) is self)

    def _caches(self, pool: Tensor) -> Caches:
        """`pool` is the layer's own tensor: vLLM hands `forward` a new view of a quantized one each time."""
        caches: Caches | None = self._views.get(pool)
        if caches is None:
            own, scale = self.layer.absorbed, self._module._k_scale
            caches = self._views[pool] = own.layout.views(pool.detach()[:, None], own.dtype, (scale, scale))
        return caches


class AutotuneMLAMetadataBuilder(AttentionMetadataBuilder):
    # What is decompressed depends on the step's lengths, so a full graph holds only decodes and drafts.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(MOST_ABSORBED_QUERIES, supports_spec_as_decode=True)
        refuse_foreign_layers(vllm_config)
        limits = limits_of(vllm_config)
        self._most_keys = keys_at_once(*limits)
        for name in layer_names:
            module = vllm_config.compilation_config.static_forward_context[name]
            if getattr(type(module), "forward_impl", None) is not MLAAttention.forward_impl:
                refuse([f"{type(module).__name__}, an MLA layer that reads or writes its cache itself"])
            if module.non_causal_multi_token_decode:
                refuse(["MLA drafts that attend both ways"])
            if hasattr(module.kv_b_proj, "apply_mla_absorbed_kv_b_lora"):  # vLLM knows no cached key's adapter
                refuse(["LoRA on MLA's kv_b_proj: name the other modules with --lora-target-modules"])
            page_size, most_absorbed = kv_cache_spec.block_size, self.reorder_batch_threshold
            WARMUP.run_latent(module.impl.layer, page_size, most_absorbed, limits, torch.device(device))

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> LatentStep:
        common, threshold = common_attn_metadata, self.reorder_batch_threshold
        report_warmup(self.vllm_config)
        if common.causal is not True:
            refuse(["MLA that attends both ways"])
        decodes, prefills, decode_tokens, _ = split_decodes_and_prefills(common, decode_threshold=threshold)
        decode, chunks = step_of(common, decodes), []
        if prefills:
            queries = common.query_start_loc_cpu[: common.num_reqs + 1].diff().tolist()
            decode.num_actual_tokens, decode.max_query_len = decode_tokens, max(queries[:decodes], default=0)
            keys = common.seq_lens_cpu_upper_bound[decodes : common.num_reqs].tolist()  # exact for prompts
            table, page_size = common.block_table_tensor[decodes:], self.kv_cache_spec.block_size
            chunks = plan_chunks(queries[decodes:], keys, table, page_size, self._most_keys)
        return LatentStep(
            num_reqs=common.num_reqs,
            max_query_len=common.max_query_len,
            max_seq_len=common.max_seq_len,
            num_actual_tokens=common.num_actual_tokens,
            query_start_loc=common.query_start_loc,
            slot_mapping=common.slot_mapping,
            num_decodes=decodes,
            num_decode_tokens=decode_tokens,
            num_prefills=prefills,
            decode=decode,
            chunks=chunks,
        )

    def update_draft_decode_metadata(self, metadata: LatentStep) -> None:
        """A step of drafts holds only vLLM's own buffers, which the drafter has updated."""
