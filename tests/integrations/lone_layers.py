"""vLLM's attention layers, made and called as some models do that are too large or too tied to a GPU to serve here."""

from types import SimpleNamespace

import torch

from autotune.integrations import vllm as plugin


def make(trait, cache_dtype):
    from vllm.config import CacheConfig, VllmConfig, set_current_vllm_config

    plugin.register()
    torch.set_default_dtype(torch.float16)
    config = VllmConfig()
    config.cache_config = CacheConfig(cache_dtype=cache_dtype)
    with set_current_vllm_config(config):
        trait(config)


def skips_validation_with_a_connector(config):
    """As MiMo-V2."""
    from vllm.config import KVTransferConfig

    config.kv_transfer_config = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")
    _layer(config)


def writes_its_own_cache(config):
    """As MiniMax-M3's drafter."""
    _measure_memory(_layer(config), None)


def loops(config):
    """As LoopCoder."""
    layer = _layer(config)
    _measure_memory(layer, torch.zeros(1, 2, 64))
    _measure_memory(layer, None)


def fixes_another_back_end(config):
    """As MiniMax-M3, in its sparse layers."""
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

    ours = _layer(config)
    config.compilation_config.static_forward_context["layers.1"] = SimpleNamespace(
        kv_cache_dtype=ours.kv_cache_dtype, get_attn_backend=lambda: TritonAttentionBackend
    )
    config.model_config = SimpleNamespace(max_model_len=16)
    ours.attn_backend.get_builder_cls()(None, [], config, torch.device("cpu"))


def local_step_and_its_limits():
    """Each of 4 requests crosses a chunk's end, and the last crosses 3."""
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.utils import make_local_attention_virtual_batches

    from autotune.integrations.vllm.backend import limits_of

    starts, table = torch.tensor([0, 2, 4, 6, 72]), torch.zeros(4, 16, dtype=torch.int32)
    step = CommonAttentionMetadata(starts, starts, torch.tensor([33, 33, 33, 97]), 4, 72, 66, 97, table, starts)
    local, _ = make_local_attention_virtual_batches(32, step, 16)
    scheduler = SimpleNamespace(max_num_seqs=4, max_num_batched_tokens=72)
    config = SimpleNamespace(scheduler_config=scheduler, model_config=SimpleNamespace(max_model_len=256))
    return (local.num_reqs, local.num_actual_tokens, local.max_seq_len), tuple(limits_of(config, 32))


def _layer(config):
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    backend = AttentionBackendEnum[plugin.NAME].get_class()
    return Attention(2, 64, 1.0, cache_config=config.cache_config, prefix="layers.0", attn_backend=backend)


def _measure_memory(layer, keys):
    layer.impl.forward(layer, torch.zeros(1, 2, 64), keys, keys, layer.kv_cache, None, torch.empty(1, 2, 64))
