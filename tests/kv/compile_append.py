"""Compiles the append kernel, with every format and way of addressing, for the architectures named."""

import sys

import torch

from autotune_kernels.kv_cache.append import plan_append
from autotune_kernels.kv_cache.append_call import AppendCall, Queries, Rotary
from autotune_kernels.kv_cache.quantized import QuantizedKV
from autotune_kernels.runtime.launching import compile_plan
from autotune_kernels.runtime.targets import target_named


def values(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def integers(*shape):
    return torch.empty(shape, dtype=torch.int32, device="meta")


def call(k_format, v_format, new_shape=(2, 5), **fields):
    k_cache, v_cache = (
        values(4, 16, 8, 256) if name == "none" else QuantizedKV.zeros((4, 16, 8, 256), name, "meta")
        for name in (k_format, v_format)
    )
    k, v = values(*new_shape, 8, 256), values(*new_shape, 8, 256)
    return AppendCall(k_cache=k_cache, v_cache=v_cache, k=k, v=v, **fields)


def rotary(interleaved):
    q, table = values(2, 5, 16, 256), values(16, 48)
    return Rotary(cos=table, sin=table, interleaved=interleaved, q=q, q_out=q, q_advances=interleaved)


def engines(k_format, v_format):
    queries = Queries(values(5, 16, 256), values(5, 16, 256))
    return call(k_format, v_format, (5,), slot_mapping=integers(5), rotates_k=True, rotates_v=True, queries=queries)


CALLS = [
    engines("q8_0", "q4_0"),
    engines("q5_1", "iq4_nl"),
    call("q4_1", "q5_0", cache_seqlens=integers(2), rotary=rotary(False), rotates_k=True),
    AppendCall(k_cache=values(1, 5, 3, 96), v_cache=None, k=values(5, 3, 96), v=None, rotates_k=True),
    call("q8_0", "q4_0", cache_seqlens=integers(2), rotary=rotary(True)),
    call("none", "q4_1", cache_seqlens=integers(2), cache_batch_idx=integers(2), rotary=rotary(False)),
    call("q5_0", "q5_1", cache_seqlens=integers(2), block_table=integers(2, 2)),
    call("fp8_e4m3", "fp8_e5m2", new_shape=(5,), slot_mapping=integers(5)),
    AppendCall(k_cache=QuantizedKV.zeros((1, 7, 1, 96), "iq4_nl", "meta"), v_cache=None, k=values(1, 7, 1, 96), v=None),
]

if __name__ == "__main__":
    for arch in sys.argv[1:]:
        for each in CALLS:
            print(compile_plan(plan_append(each), target_named(arch)).spill_bytes)
