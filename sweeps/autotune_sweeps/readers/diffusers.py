"""A diffusion transformer's config, as diffusers saves it."""

import re
from dataclasses import replace

from autotune_kernels.op import Json
from autotune_sweeps.grid import Reading
from autotune_sweeps.models import Usage, context_for, reading_of_model
from autotune_sweeps.readers.config_fields import asking_for_flags, stated_layer, unused_fields

# In a UNet's config, attention_head_dim is the number of heads.
_TRANSFORMER = re.compile(r"\w*(Transformer|DiT)([123]D)?Model")


def is_config(document: Json) -> bool:
    return "_class_name" in document and "model_type" not in document


def read_config(document: Json, context: int | None) -> Reading:
    name = str(document["_class_name"])
    if not _TRANSFORMER.fullmatch(name):
        raise asking_for_flags(f"its _class_name {name!r} is no diffusion transformer", {})
    if not (stated := stated_layer(document)):
        raise asking_for_flags("the file lacks a whole number for num_attention_heads or attention_head_dim", {})
    layers = [replace(stated, causal=False, role="encoder")]
    if unused := unused_fields(document, layers):
        raise asking_for_flags(f"cannot tell what {', '.join(unused)} means for the attention of {name}", document)
    notes = ["the number of tokens depends on the size of the image or video, which no config gives: --seqlen sets it"]
    return reading_of_model(layers, Usage(context=context_for(None, context, notes)), notes)
