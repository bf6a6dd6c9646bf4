"""The one launch that appends to a KV cache."""

from torch import Tensor

from autotune_kernels.arithmetic import ceil_div
from autotune_kernels.kv_cache.append_call import AppendCall, Rotary, Sizes, token_bucket
from autotune_kernels.kv_cache.append_kernel import Angles, Rows, Transfer, TransferSpec, append_kernel
from autotune_kernels.kv_cache.quantized import QuantizedKV, format_of
from autotune_kernels.op import Launch, Size
from autotune_kernels.quant.formats import BLOCK_SIZE, KV_FORMATS
from autotune_kernels.quant.rotation import require_whole_blocks

_TILE_BLOCKS = 32
_OPTIONS = {"num_warps": 4, "enable_fp_fusion": False}


def plan_append(call: AppendCall) -> list[Launch]:
    """Reads no tensor's values, and allocates nothing.

    Bound, the plan of a packed call serves other `Sizes`, where both counts of tokens stay in their `token_bucket`.
    """
    rotary, queries, table = call.rotary, call.any_queries, call.block_table
    batch, new_tokens = (1, *call.k.shape)[-4:-2]
    q_len = queries.q.shape[-3] if queries else 0
    parts = {"k": _transfer(call.k, call.k_cache, rotary, call.rotates_k)}
    if call.v is not None and call.v_cache is not None:
        parts["v"] = _transfer(call.v, call.v_cache, None, call.rotates_v)
    if queries and q_len:
        parts["q"] = _transfer(queries.q, queries.q_out, rotary, call.rotates_k)
    is_packed, tiles = call.k.ndim == 3, 0
    for name, (_, spec) in parts.items():
        tokens = batch * (q_len if name == "q" else new_tokens)
        tiles += ceil_div((token_bucket(tokens) if is_packed else tokens) * spec.heads * spec.blocks, _TILE_BLOCKS)
    if tiles == 0:
        return []
    sizes = Sizes(call.k_cache.shape[1], q_len, new_tokens)._asdict()
    arguments = {
        **dict.fromkeys(("v", "v_spec", "q", "q_spec")),
        **{name: transfer for name, (transfer, _) in parts.items()},
        **{f"{name}_spec": spec for name, (_, spec) in parts.items()},
        **{name: Size(size, index) if is_packed else size for index, (name, size) in enumerate(sizes.items())},
        "angles": Angles(rotary.cos, rotary.cos.stride(0), rotary.sin, rotary.sin.stride(0)) if rotary else None,
        "cache_seqlens": call.cache_seqlens,
        "cache_batch_idx": call.cache_batch_idx,
        "block_table": table,
        "slot_mapping": call.slot_mapping,
        "batch": batch,
        "cache_batch": call.k_cache.shape[0],
        "table_stride": 0 if table is None else table.stride(0),
        "table_width": 0 if table is None else table.shape[1],
        "angle_count": rotary.cos.shape[0] if rotary else 0,
        "q_advances": rotary.q_advances if rotary else False,
        "tile_blocks": _TILE_BLOCKS,
    }
    return [Launch(append_kernel, (tiles,), arguments, _OPTIONS)]


def _transfer(
    source: Tensor, cache: Tensor | QuantizedKV, rotary: Rotary | None, hadamard: bool
) -> tuple[Transfer, TransferSpec]:
    kv_format = KV_FORMATS[format_of(cache)]
    heads, dim = source.shape[-2:]
    if hadamard:
        require_whole_blocks(dim)
    spec = TransferSpec(
        format=kv_format.name,
        code_bits=kv_format.code_bits,
        scales_per_block=kv_format.scales_per_block,
        heads=heads,
        dim=dim,
        blocks=ceil_div(dim, BLOCK_SIZE),
        rotary_dim=2 * rotary.cos.shape[1] if rotary else 0,
        rotary_interleaved=rotary.interleaved if rotary else False,
        hadamard=hadamard,
    )
    if isinstance(cache, Tensor):
        return Transfer(_rows(source), _rows(cache), None, None), spec
    if kv_format.has_blocks:
        return Transfer(_rows(source), _rows(cache.codes), _rows(cache.scales), None), spec
    return Transfer(_rows(source), _rows(cache.codes), None, cache.scales), spec


def _rows(tensor: Tensor) -> Rows:
    return Rows(tensor, *(0, *tensor.stride())[-4:])
