"""The vLLM plugin. vLLM loads it in every process, whichever back end is picked, so it only registers names."""

import logging
import multiprocessing
from typing import Any

from autotune.integrations.vllm.cache_dtypes import PLUGIN_DTYPES

NAME = "AUTOTUNE"
SUPPORTED_VERSIONS = ("0.35", "0.36")

logger = logging.getLogger("vllm.autotune")  # under vLLM's, for its handler and its level


def register() -> None:
    """The `vllm.general_plugins` entry point."""
    import vllm

    if ".".join(vllm.__version__.split(".")[:2]) not in SUPPORTED_VERSIONS:
        if multiprocessing.parent_process() is None:
            logger.warning(
                "The %s attention back end needs vLLM %s, and this is %s. It is not available; other back ends work.",
                *(NAME, " or ".join(SUPPORTED_VERSIONS), vllm.__version__),
            )
        return
    _registered_backend()


def _registered_backend() -> Any:
    from vllm.config.cache import register_kv_cache_dtype
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, f"{__name__}.selection.Selection")
        # A spawned engine unpickles its config before it loads plugins, and would not know this member.
        AttentionBackendEnum[NAME].__reduce_ex__ = lambda protocol: (_registered_backend, ())
        for name in PLUGIN_DTYPES:
            register_kv_cache_dtype(name)(type("Handler", (_PackedBytes,), {"name": name}))
    return AttentionBackendEnum[NAME]


class _PackedBytes:
    """A `KVCacheDTypeHandler`: vLLM allocates bytes, and leaves their meaning to the back end."""

    def torch_dtype(self) -> Any:
        import torch

        return torch.uint8

    def quant_mode(self) -> Any:
        from vllm.v1.kv_cache_interface import KVQuantMode

        return KVQuantMode.CUSTOM
