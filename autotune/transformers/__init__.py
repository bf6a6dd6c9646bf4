"""Importing this gives transformers 5 `attn_implementation="autotune"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from autotune.transformers import patches
from autotune.transformers.attention import attention_forward
from autotune.transformers.cache import QuantizedCache
from autotune.transformers.masks import make_mask

__all__ = ["QuantizedCache"]

AttentionInterface.register(patches.NAME, attention_forward)
# For a name without a mask function, transformers drops padding and windows in silence.
AttentionMaskInterface.register(patches.NAME, make_mask)
patches.patch_loading()
patches.patch_generate()
patches.patch_generate_batch()
