"""The one launch that appends to a KV cache."""

from torch import Tensor

from autotune_kernels.kv_cache.append_call import AppendCall, Rotary
from autotune_kernels.kv_cache.append_kernel import Angles, Rows, Transfer, TransferSpec, append_kernel
from autotune_kernels.kv_cache.quantized import QuantizedKV, format_of
from autotune_kernels.op import Launch
from autotune_kernels.quant.formats import BLOCK_SIZE, KV_FORMATS

_TILE_BLOCKS = 32
_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


def plan_append(call: AppendCall) -> list[Launch]:
    """Reads no tensor's values, and allocates nothing."""
    rotary, table = call.rotary, call.block_table
    batch, new_tokens = (1, *call.k.shape)[-4:-2]
    # K, V and the queries go by their place on the grid's second axis.
    parts = {"k": _transfer(call.k, call.k_cache, rotary)}
    if call.v is not None and call.v_cache is not None:
        parts["v"] = _transfer(call.v, call.v_cache, None)
    q_len = rotary.q.shape[1] if rotary else 0
    if rotary and q_len:
        parts["q"] = _transfer(rotary.q, rotary.q_out, rotary)
    units = max(
        batch * (q_len if name == "q" else new_tokens) * spec.heads * spec.blocks for name, (_, spec) in parts.items()
    )
    if units == 0:
        return []
    arguments = {
        **dict.fromkeys(("v", "v_spec", "q", "q_spec")),
        **{name: transfer for name, (transfer, _) in parts.items()},
        **{f"{name}_spec": spec for name, (_, spec) in parts.items()},
        "angles": Angles(rotary.cos, rotary.cos.stride(0), rotary.sin, rotary.sin.stride(0)) if rotary else None,
        "cache_seqlens": call.cache_seqlens,
        "cache_batch_idx": call.cache_batch_idx,
        "block_table": table,
        "slot_mapping": call.slot_mapping,
        "batch": batch,
        # The kernel divides by this. With only queries to rotate, a cache of no rows keeps K and V idle.
        "new_tokens": max(new_tokens, 1),
        "q_len": q_len,
        "cache_batch": call.k_cache.shape[0] if new_tokens else 0,
        "cache_tokens": call.k_cache.shape[1],
        "table_stride": 0 if table is None else table.stride(0),
        "table_width": 0 if table is None else table.shape[1],
        "angle_count": rotary.cos.shape[0] if rotary else 0,
        "q_advances": rotary.q_advances if rotary else False,
        "tile_blocks": _TILE_BLOCKS,
    }
    return [Launch(append_kernel, (-(-units // _TILE_BLOCKS), 3 if q_len else len(parts)), arguments, _OPTIONS)]


def _transfer(source: Tensor, cache: Tensor | QuantizedKV, rotary: Rotary | None) -> tuple[Transfer, TransferSpec]:
    kv_format = KV_FORMATS[format_of(cache)]
    heads, dim = source.shape[-2:]
    spec = TransferSpec(
        format=kv_format.name,
        code_bits=kv_format.code_bits,
        scales_per_block=kv_format.scales_per_block,
        heads=heads,
        dim=dim,
        blocks=-(-dim // BLOCK_SIZE),
        rotary_dim=2 * rotary.cos.shape[1] if rotary else 0,
        rotary_interleaved=rotary.interleaved if rotary else False,
    )
    if isinstance(cache, Tensor):
        return Transfer(_rows(source), _rows(cache), None, None), spec
    if kv_format.has_blocks:
        return Transfer(_rows(source), _rows(cache.codes), _rows(cache.scales), None), spec
    return Transfer(_rows(source), _rows(cache.codes), None, cache.scales), spec


def _rows(tensor: Tensor) -> Rows:
    return Rows(tensor, *(0, *tensor.stride())[-4:])
