"""Importing this gives transformers 5 `attn_implementation="autotune"`."""

from packaging.version import Version
from transformers import AttentionInterface, AttentionMaskInterface
from transformers import __version__ as _release

from autotune.requirements import supported
from autotune.transformers import patches
from autotune.transformers.attention import attention_forward
from autotune.transformers.cache import QuantizedCache
from autotune.transformers.masks import make_mask

__all__ = ["QuantizedCache"]

# An older one may import, and then read the wrong keys for a sliding layer in `generate_batch`.
if Version(_release) < (_needed := supported("transformers")).floor:
    raise ImportError(f"autotune cannot use transformers {_release}: pip install '{_needed.requirement}'")

AttentionInterface.register(patches.NAME, attention_forward)
# For a name without a mask function, transformers drops padding and windows in silence.
AttentionMaskInterface.register(patches.NAME, make_mask)
patches.patch_loading()
patches.patch_generate()
patches.patch_generate_batch()
