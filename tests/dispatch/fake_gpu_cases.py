"""Run by test_fake_gpu.py, in a process that compiles. They check what reaches the CUDA driver."""

import copy
import dataclasses
import functools
import gc
import json
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from torch.autograd import forward_ad

import autotune
from autotune.devices import Gpu
from autotune.dispatch import state
from autotune.dispatch.preparing import first_that_launches
from autotune.ops.attention.public import public_call
from autotune.tuning.measuring import CudaBench
from autotune_db import Store
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.attention.problem import AttentionProblem
from autotune_kernels.errors import UnsupportedError
from autotune_kernels.op import Launch
from autotune_kernels.runtime import triton_internals
from autotune_kernels.runtime.binding import bind_alike, bind_plan
from autotune_kernels.runtime.launching import DoesNotFitError, compile_plan, load_plan, run_plan
from autotune_kernels.runtime.targets import KNOWN_TARGETS
from tests.dispatch.fake_gpu import FakeGpu
from tests.store.factories import attention_winner
from tests.tuning.toy_kernels import axpy

SMALL = {"head_dim": 32, "heads": 2, "kv_heads": 1, "dtype": "fp16", "kv_quant": "none"}
DECODE = {**SMALL, "phase": "decode", "seqlen": 4096}


@pytest.fixture(scope="session")
def gpu():
    return FakeGpu()


@pytest.fixture(autouse=True)
def empty_database(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_DB", str(tmp_path / "autotune.db"))
    monkeypatch.setenv("AUTOTUNE_TABLES", str(tmp_path / "no-tables"))
    autotune.reload()


def half(*shape):
    return torch.empty(shape, dtype=torch.float16)


def decode(q=None, k=None, v=None):
    q, k = half(1, 1, 2, 32) if q is None else q, half(1, 4096, 1, 32) if k is None else k
    return autotune.flash_attn_with_kvcache(q, k, k if v is None else v, cache_seqlens=1)


def with_scratch_numbered(launched, call):
    """Addresses outside the call's own tensors are scratch, which is new in each run."""
    parts = [
        part for value in vars(call).values() for part in (getattr(value, "codes", value), getattr(value, "scales", 0))
    ]
    own = {part.data_ptr() for part in parts if isinstance(part, torch.Tensor)}
    scratch = {}

    def numbered(value):
        return value if value < 2**32 or value in own else f"scratch {scratch.setdefault(value, len(scratch))}"

    return [launch._replace(parameters=tuple(map(numbered, launch.parameters))) for launch in launched]


@pytest.mark.parametrize(
    "fields",
    [
        DECODE,
        {**DECODE, "kv_quant": "q8_0/fp8_e4m3", "page_size": 16, "bias": "alibi", "sinks": True, "batch": 2},
        {**SMALL, "dtype": "int8", "heads": 1, "seqlen": 17, "varlen": True, "interleaved": True},
    ],
    ids=["split", "paged", "int8"],
)
def test_a_warm_call_gives_the_driver_what_tritons_own_launch_does(gpu, fields, monkeypatch):
    problem = AttentionProblem.from_fields(fields)
    first, second = (ATTENTION.make_inputs(problem, "cpu", seed) for seed in range(2))
    second = dataclasses.replace(second, cu_seqlens_k=second.cu_seqlens_q)  # int8_attention takes one for both
    public_call(problem, first)()
    monkeypatch.setattr("autotune.api.function.prepare", None)
    monkeypatch.setattr(gpu.thread, "stream", 77)
    with gpu.watching() as direct:
        second = dataclasses.replace(second, out=public_call(problem, second)())
    config = ATTENTION.default_configs(problem, gpu.card.target)[0]
    with gpu.watching() as plain:
        run_plan(ATTENTION.plan(problem, config, second, gpu.card.target))
    assert {launch.stream for launch in direct} == {77}
    assert with_scratch_numbered(direct, second) == with_scratch_numbered(plain, second)


@pytest.mark.parametrize("top_k", [None, 128])
def test_no_call_on_a_latent_cache_loads_a_binary_after_warm_up(gpu, top_k, tmp_path):
    latent = {"head_dim": 320, "v_head_dim": 256, "latent": True, "kv_quant": "q8_0", "page_size": 16, "top_k": top_k}
    (tmp_path / "calls.jsonl").write_text(json.dumps({"problem": DECODE | latent | {"seqlen": 512}, "calls": 1}))
    autotune.warmup(tmp_path / "calls.jsonl", "cpu")
    loads, pool = gpu.loads, autotune.QuantizedKV.zeros((40, 16, 1, 320), "q8_0")
    for batch in (1, 3, 50):
        q, new, numbers = half(batch, 1, 2, 320), half(batch, 1, 1, 320), torch.zeros(batch, 1, 128, dtype=torch.int32)
        given = {"cache_seqlens": 9, "block_table": numbers[:, 0, :32], "indices": numbers if top_k else None}
        with gpu.watching() as launched:
            autotune.flash_attn_with_kvcache(q, pool, pool[..., :256], new, new[..., :256], **given)
        assert ("list_keys" in [each.name for each in launched]) == bool(top_k)
    assert gpu.loads == loads


def test_plans_bound_alike_each_launch_on_their_own_tensors(gpu):
    problem, target = AttentionProblem.from_fields(DECODE | {"kv_quant": "q8_0"}), gpu.card.target
    first = ATTENTION.make_inputs(problem, "cpu", 0)
    calls = [first, copy.deepcopy(first)]
    plans = [ATTENTION.plan(problem, ATTENTION.default_configs(problem, target)[0], call, target) for call in calls]
    for call, plan, bound in zip(calls, plans, bind_alike(plans, target), strict=True):
        with gpu.watching() as direct:
            bound()
        with gpu.watching() as plain:
            run_plan(plan)
        assert len(direct) == 2
        assert with_scratch_numbered(direct, call) == with_scratch_numbered(plain, call)


def test_the_measuring_worker_starts_and_launches(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(L2_cache_size=2**20))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**30, 2**30))
    problem, target = AttentionProblem.from_fields(DECODE), gpu.card.target
    call = ATTENTION.make_inputs(problem, "cpu", 0)
    plan = ATTENTION.plan(problem, ATTENTION.default_configs(problem, target)[0], call, target)
    with torch.enable_grad():  # restores the mode that the worker turns off
        bench = CudaBench("attention", target, 0)
    bench.load_binaries(plan)
    with gpu.watching() as launched:
        bench.calls_for([plan])[0]()
    assert [launch.name for launch in launched] == ["portable_split_kv_attention", "combine_splits"]


def test_one_tensor_as_k_and_v_does_not_bind_them_together(gpu):
    decode()
    k, v = half(2, 1, 4096, 1, 32)
    with gpu.watching() as launched:
        decode(k=k, v=v)
    assert {k.data_ptr(), v.data_ptr()} <= set(launched[0].parameters)


def test_another_alignment_gets_another_binary(gpu):
    with gpu.watching() as launched:
        for q in (half(1, 1, 2, 32), half(65)[1:].view(1, 1, 2, 32), half(72)[8:].view(1, 1, 2, 32)):
            decode(q)
    aligned, shifted, aligned_again = (launch.function for launch in launched if launch.name == launched[0].name)
    assert aligned == aligned_again != shifted


@pytest.mark.parametrize(
    "other",
    [half(1, 4096, 2, 32)[:, :, :1], half(1, 4096, 1, 33)[..., :32], half(1, 4096, 1, 32)[:, :3000]],
    ids=["wider rows", "odd rows", "fewer rows"],
)
def test_another_layout_is_launched_as_it_would_be_with_nothing_warm(gpu, other):
    q, out = half(1, 1, 2, 32), half(1, 1, 2, 32)

    def launches(k):
        with gpu.watching() as launched:
            autotune.flash_attn_with_kvcache(q, k, k, out=out, num_splits=1)
        return [
            launch._replace(parameters=[value for value in launch.parameters if value < 2**32]) for launch in launched
        ]

    plain, after_plain = launches(half(1, 4096, 1, 32)), launches(other)
    autotune.reload()
    assert plain != after_plain == launches(other)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_with_other_tokens_is_warm_and_launched_as_if_cold(gpu, compiled):
    pool, table = half(8, 16, 1, 32), torch.zeros(3, 2, dtype=torch.int32)
    starts, used = torch.zeros(4, dtype=torch.int32), torch.zeros(3, dtype=torch.int32)

    def step(q):
        keywords = {"block_table": table, "seqused_k": used, "return_attn_probs": True}
        return autotune.flash_attn_varlen_func(q, pool, pool, starts, None, 30, 32, **keywords)

    call = torch.compile(step, dynamic=True, fullgraph=True, backend="aot_eager") if compiled else step

    def launches(tokens):
        with gpu.watching() as launched:
            call(half(tokens, 2, 32))
        return [(launch.function, [value for value in launch.parameters if value < 2**32]) for launch in launched]

    first, second = launches(41), launches(43)
    assert len(state.warm_calls.entries) == 1
    autotune.reload()
    assert first != second == launches(43)


def test_a_warm_call_of_a_users_kernel_gets_its_own_arguments(gpu):
    x, y, shifted = half(128), half(128), half(129)[1:]
    with gpu.watching() as launched:
        axpy(x, x, 128, 2.0)
        axpy(x, y, 128, 2.0)
        axpy(x=x, y=y, n=128, alpha=2.0)
        axpy(y=x, x=y, n=128, alpha=2.0)
        axpy(x, y, 64, 2.0)
        axpy(x, shifted, 128, 2.0)
    expected = [(x, x, 128), (x, y, 128), (x, y, 128), (y, x, 128), (x, y, 64), (x, shifted, 128)]
    assert [launch.parameters[:3] for launch in launched] == [(a.data_ptr(), b.data_ptr(), n) for a, b, n in expected]
    assert [launch.function == launched[0].function for launch in launched] == [True] * 5 + [False]
    with pytest.raises(UnsupportedError, match="x of axpy_kernel is a Wrapper"):
        axpy(Wrapper(x), y, 128, 2.0)


def test_a_warm_call_still_refuses_gradients():
    q = half(1, 1, 2, 32).requires_grad_()
    with torch.no_grad():
        decode(q)
    with pytest.raises(UnsupportedError, match="needs gradients"):
        decode(q)


def test_a_warm_call_still_refuses_a_tangent(gpu, monkeypatch):
    q = half(1, 1, 2, 32)
    decode(q)
    monkeypatch.setattr("autotune.api.function.prepare", None)
    with forward_ad.dual_level(), gpu.watching() as launched:
        with pytest.raises(UnsupportedError, match="q has a tangent"):
            decode(forward_ad.make_dual(q, q.clone()))
        assert not launched
        decode(q)
    assert launched[0].parameters[0] == q.data_ptr()


@pytest.mark.parametrize(
    "lazy", [torch._neg_view, lambda q: torch._efficientzerotensor(q.shape, dtype=q.dtype)], ids=["negated", "zeros"]
)
def test_a_warm_call_is_not_given_the_memory_of_a_lazy_tensor(gpu, lazy):
    q = half(1, 1, 2, 32)
    decode(q)
    with gpu.watching() as launched, pytest.warns(RuntimeWarning, match="copies q on every call"):
        decode(lazy(q))
    assert launched[0].parameters[0] not in (0, q.data_ptr())


class Wrapper(torch.Tensor):
    """Like a pending collective's result, it has no address of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*(each.inner if isinstance(each, cls) else each for each in args), **kwargs or {})


def test_a_wrapper_of_a_tensor_is_unwrapped_even_after_a_warm_call(gpu):
    q = half(1, 1, 2, 32)
    decode(q)
    with gpu.watching() as launched:
        decode(Wrapper(q))
    assert launched[0].parameters[0] == q.data_ptr()


def test_a_setting_given_as_a_tensor_is_read_on_every_call(gpu):
    q, k, splits = half(1, 1, 2, 32), half(1, 4096, 1, 32), torch.tensor(2)
    with gpu.watching() as launched:
        for count in (2, 3):
            autotune.flash_attn_with_kvcache(q, k, k, cache_seqlens=1, num_splits=splits.fill_(count))
    assert [launch.grid_and_block[1] for launch in launched[::2]] == [2, 3]


def test_nothing_keeps_a_calls_tensors_alive():
    gc.disable()
    try:
        k = half(1, 4096, 1, 32)
        references = [weakref.ref(k), weakref.ref(decode(k=k))]
        del k
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_every_length_takes_a_handful_of_binaries_and_bounded_memory(gpu):
    loads, defaults, tokens = gpu.loads, autotune.stats()["default"], half(1, 4096, 2, 32)
    for length in range(1, 4097):
        decode(k=tokens[:, :length, :1])
    for length in random.Random(0).sample(range(17, 4097), 200):
        autotune.flash_attn_func(tokens[:, :length], tokens[:, :length, :1], tokens[:, :length, 1:], causal=True)
    assert gpu.loads - loads <= 8
    assert len(state.warm_calls.entries) <= state.MAX_WARM_CALLS < 4096
    assert autotune.stats()["default"] == defaults + 4296


def test_eight_threads_make_their_first_call_during_reloads(gpu):
    queries, start, defaults = half(8, 1, 1, 2, 32), threading.Barrier(9), autotune.stats()["default"]

    def work(number):
        gpu.thread.stream = number
        start.wait()
        for _ in range(30):
            decode(queries[number])

    with gpu.watching() as launched, ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(work, number) for number in range(8)]
        start.wait()
        while not all(future.done() for future in futures):
            autotune.reload()
            threading.Event().wait(0.002)
    assert [future.result() for future in futures] == [None] * 8
    assert autotune.stats()["default"] == defaults + 240
    for number in range(8):
        own = [launch for launch in launched if launch.stream == number]
        assert len(own) == 60
        for attend, combine in zip(own[::2], own[1::2], strict=True):
            assert queries[number].data_ptr() in attend.parameters
            assert {value for value in combine.parameters if value >= 2**32} <= set(attend.parameters)


def test_calls_that_overlap_share_no_scratch(gpu):
    q, k, out = half(1, 1, 2, 32), half(1, 4096, 1, 32), half(1, 1, 2, 32)
    call = functools.partial(autotune.flash_attn_with_kvcache, q, k, k, out=out)
    call()
    overlapping = iter([call])
    with gpu.watching(during_launch=lambda: next(overlapping, int)()) as launched:
        call()
    outer, inner = (
        {value for value in launch.parameters if value >= 2**32} - {tensor.data_ptr() for tensor in (q, k, out)}
        for launch in launched[:2]
    )
    assert [launch.name for launch in launched[:2]] == ["portable_split_kv_attention"] * 2
    assert outer
    assert outer.isdisjoint(inner)


def test_cold_and_warm_calls_follow_their_tensors_from_another_current_gpu(gpu, monkeypatch):
    with gpu.watching() as at_home:
        decode()
    autotune.reload()
    monkeypatch.setattr(gpu.thread, "device", 1)
    with gpu.watching() as launched:
        decode()
        decode()
    assert [(launch.device, launch.function) for launch in launched] == [(0, each.function) for each in at_home] * 2
    assert gpu.thread.device == 1


def store_winner(gpu, **changes):
    winner = attention_winner(gpu.card.device, problem=DECODE)
    winner = dataclasses.replace(winner, config=winner.config | changes)
    Store(writable=True).set_winner(winner)
    return winner.config


def test_a_sweeps_winner_is_launched_after_reload(gpu):
    before = autotune.stats()
    decode()
    store_winner(gpu, warps=1)
    decode()
    autotune.reload()
    with gpu.watching() as launched:
        decode()
        decode(k=half(1, 3000, 1, 32))
    assert launched[0].grid_and_block[3] == 32
    gained = {source: count - before[source] for source, count in autotune.stats().items() if count != before[source]}
    assert gained == {"default": 2, "measured": 1, "nearest": 1}


def test_a_stored_config_that_does_not_fit_is_skipped_with_one_warning(gpu):
    store_winner(gpu, block_n=256, stages=5, warps=8)
    defaults = autotune.stats()["default"]
    with pytest.warns(RuntimeWarning, match="skips the measured config .* and sm86 has 101,376") as warned:
        [decode(k=half(1, length, 1, 32)) for length in (4096, 4000, 3000)]
    assert len(warned) == 1
    assert autotune.stats()["default"] == defaults + 3


@pytest.mark.parametrize(("error", "attempts"), [(RuntimeError("bad layout"), 1), (UnsupportedError("unaligned"), 2)])
def test_a_compiler_error_is_remembered_and_a_refusal_of_some_tensors_is_not(gpu, monkeypatch, error, attempts):
    stored, plan, failures = store_winner(gpu, warps=1), ATTENTION.plan, []

    def failing(problem, config, *others):
        if config == stored:
            failures.append(problem)
            raise error
        return plan(problem, config, *others)

    monkeypatch.setattr(ATTENTION, "plan", failing)
    with pytest.warns(RuntimeWarning, match=str(error)) as warned:
        [decode(k=half(1, length, 1, 32)) for length in (4096, 4000)]
    assert (len(warned), len(failures)) == (1, attempts)


@pytest.mark.parametrize("error", [RuntimeError("no such layout"), DoesNotFitError("too much shared memory")])
def test_a_hopper_default_that_fails_gives_way_to_plain_triton_with_a_warning(gpu, error):
    hopper_card = Gpu.card("NVIDIA H200", KNOWN_TARGETS["sm90"], 0)
    problem = AttentionProblem.from_fields({"head_dim": 128, "seqlen": 4096})

    def load(choice):
        if choice.config["variant"] == "sm90":
            raise error
        return choice

    with pytest.warns(RuntimeWarning, match=str(error)):
        assert first_that_launches(ATTENTION, problem, hopper_card, load).config["variant"] == "portable"


@pytest.mark.parametrize("batch", [1, 64])
def test_a_quantized_cache_of_any_size_is_fed_by_tma(batch):
    target, sizes = KNOWN_TARGETS["sm90"], {"batch": batch, "heads": 16, "q_len": 64, "seqlen": 2**17}
    problem = AttentionProblem.from_fields({"head_dim": 256, "kv_quant": "q8_0", **sizes})
    config = ATTENTION.default_configs(problem, target)[0]
    assert ATTENTION.plan(problem, config, ATTENTION.make_inputs(problem, "meta", 0), target)[0].arguments["BY_TMA"]


def test_the_hopper_variant_names_a_tensor_that_is_too_large_for_it():
    target = KNOWN_TARGETS["sm90"]
    problem = AttentionProblem.from_fields({"head_dim": 128, "batch": 64, "seqlen": 2**17})
    config = ATTENTION.default_configs(problem, target)[0]
    with pytest.raises(UnsupportedError, match="q to lie within 32 GiB"):
        ATTENTION.plan(problem, config, ATTENTION.make_inputs(problem, "meta", 0), target)


def test_a_call_that_fails_under_every_config_costs_later_calls_no_winner(gpu, monkeypatch):
    def failing(*arguments):
        raise RuntimeError("out of memory")

    store_winner(gpu, warps=1)
    with monkeypatch.context() as patch:
        patch.setattr(ATTENTION, "plan", failing)
        with pytest.warns(RuntimeWarning, match="skips"), pytest.raises(RuntimeError, match="out of memory"):
            decode()
    measured = autotune.stats()["measured"]
    decode()
    assert autotune.stats()["measured"] == measured + 1


@pytest.mark.filterwarnings("error")
def test_a_default_that_is_too_large_shrinks_in_silence(gpu, monkeypatch):
    problem = AttentionProblem.from_fields(DECODE)
    fitting = ATTENTION.default_configs(problem, gpu.card.target)[0]
    too_large = attention_winner(gpu.card.device, problem=DECODE).config | {"block_n": 256, "stages": 5, "warps": 8}
    monkeypatch.setattr(ATTENTION, "default_configs", lambda problem, target: [too_large, fitting])
    with gpu.watching() as launched:
        decode()
    assert launched[0].grid_and_block[3] == 32 * fitting["warps"]
    monkeypatch.setattr(ATTENTION, "default_configs", lambda problem, target: [too_large])
    autotune.reload()
    with pytest.raises(UnsupportedError, match=r"no config for .* fits Fake RTX 3060"):
        decode()


def new_kernel():
    @triton.jit
    def fill(out, value, SIZE: tl.constexpr = 16):
        tl.store(out + tl.arange(0, SIZE), value)

    return fill


@pytest.mark.parametrize("override", [None, "sm80"])
def test_compiling_ahead_makes_the_binary_that_a_launch_wants(gpu, monkeypatch, override):
    if override:
        monkeypatch.setenv("TRITON_OVERRIDE_ARCH", override)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 6))
    kernel, target, compiles = new_kernel(), KNOWN_TARGETS[override or "sm86"], len(gpu.compiles)
    for arch in (target.arch, "sm90"):
        resources = compile_plan([Launch(kernel, (1,), {"out": half(16).to("meta"), "value": 2})], KNOWN_TARGETS[arch])
        assert resources.registers > 0
    assert len(gpu.compiles) == compiles + 2
    monkeypatch.setenv("CC", "false")
    out = half(16)
    with gpu.watching() as launched:
        bind_plan([Launch(kernel, (3, 2), {"out": out, "value": 5})], [out], target)([4096])
    assert len(gpu.compiles) == compiles + 2
    assert (launched[0].grid_and_block[:3], launched[0].parameters[:2]) == ((3, 2, 1), (4096, 5))


def test_a_loaded_binary_can_be_collected_while_compiling_for_another_card(gpu, monkeypatch):
    seen = []
    monkeypatch.setattr(
        triton_internals, "compile_for_current_device", lambda *_: seen.append(triton.runtime.driver.active.utils)
    )
    triton_internals.compile_for_target(new_kernel(), {}, {}, KNOWN_TARGETS["sm90"])
    assert seen == [triton.runtime.driver.active.utils]


def test_what_the_driver_refuses_is_launched_by_triton(gpu):
    out = half(16)
    bound = bind_plan([Launch(new_kernel(), (3,), {"out": out, "value": -5})], [out], gpu.card.target)
    with gpu.watching() as launched:
        bound([4096])
        gpu.refuse_a_launch()
        bound([4096])
    assert launched[0].parameters[:2] == (4096, 2**32 - 5)
    assert launched == [launched[0]] * 2


def test_a_parameter_that_only_triton_converts_is_bound_too(gpu):
    @triton.jit
    def fill(out, value: tl.float16):
        tl.store(out, value)

    out = half(16)
    with gpu.watching() as launched:
        bind_plan([Launch(fill, (1,), {"out": out, "value": 1.0})], [out], gpu.card.target)([4096])
    assert (launched[0].parameters[0], launched[0].parameters[1] & 0xFFFF) == (4096, 0x3C00)


def test_binding_refuses_a_tensor_that_it_could_not_find_again(gpu):
    out = half(32)
    with pytest.raises(ValueError, match="not views or copies"):
        bind_plan([Launch(new_kernel(), (1,), {"out": out[16:], "value": 5})], [out], gpu.card.target)


def test_too_many_registers_do_not_fit_the_second_time_either(gpu):
    launches = [Launch(new_kernel(), (1,), {"out": half(16), "value": 5}, {"num_warps": 32})]
    (binary,) = load_plan(launches, gpu.card.target)
    binary.n_max_threads = 512
    with pytest.raises(DoesNotFitError, match="too many registers for 32 warps"):
        load_plan(launches, gpu.card.target)


def test_global_scratch_comes_from_our_allocator_and_leaves_the_users(gpu, monkeypatch):
    @triton.jit
    def clear(out):
        tl.make_tensor_descriptor(out, [16, 16], [16, 1], [16, 16]).store([0, 0], tl.zeros([16, 16], tl.float16))

    def users(size, alignment, stream):
        raise AssertionError

    scratch = torch.empty(4096, dtype=torch.uint8)
    monkeypatch.setattr(triton.runtime.driver.active, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(triton_internals, "_allocate", lambda size, alignment, stream: scratch)
    triton.set_allocator(users)
    out = half(16, 16)
    launches = [Launch(clear, (2,), {"out": out})]
    with gpu.watching() as launched:
        run_plan(launches)
        bind_plan(launches, [out], KNOWN_TARGETS["sm90"])([out.data_ptr()])
    assert launched[0].parameters[:2] == (out.data_ptr(), scratch.data_ptr())
    assert launched[1].parameters[0] == out.data_ptr()
    assert launched[1].parameters[1] >= 2**32
    assert triton.runtime._allocation._allocator.get() is users
