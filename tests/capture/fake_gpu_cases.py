"""Run by test_fake_gpu.py, in a process where Triton really compiles, for a driver that runs nothing."""

import collections
import sys
import time
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

sys.path.insert(0, str(Path(__file__).parent))
sys.path.insert(0, str(Path(__file__).parents[1] / "dispatch"))

import plain_kernels
from fake_gpu import FakeGpu
from plain_kernels import blocks, grid_for

import autotune
from autotune.capture import compiling, dispatcher, installing, sketches, summary, triton_internals
from autotune.capture.autotuner import TritonsAutotuner
from autotune.capture.calls import Call
from autotune.capture.op import KernelOp, flattened
from autotune.lookup import toolchain_of
from autotune_db import Store, Winner

Pair = collections.namedtuple("Pair", "first second")
STEP = tl.constexpr(3)


@pytest.fixture(scope="module")
def gpu():
    gpu = FakeGpu()
    autotune.install(frozen=True)
    return gpu


@pytest.fixture(autouse=True)
def _own_database(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_DB", str(tmp_path / "autotune.db"))
    monkeypatch.setenv("AUTOTUNE_EVENTS", str(tmp_path / "events"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    autotune.reload()


@pytest.mark.parametrize("key", [["n"], []])
def test_what_reaches_the_driver_is_what_triton_would_send(gpu, key):
    inner = triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})(plain_kernels.add_pair)
    ours = triton.autotune(blocks(64, num_warps=2), key=key)(inner)
    theirs, x = TritonsAutotuner(inner, inner.arg_names, ours.configs, ["n"], None, None), torch.ones(300)
    gpu.thread.stream = 5
    for pair, bias, n in 2 * [
        ((x, x), None, 128),
        ((x, x[1:]), None, 128),
        ((x, x), x, 1),
        ((x, x), None, 100),
        ((x, x), None, 144),
    ]:
        with gpu.watching() as launched:
            binaries = [kernel[grid_for(n)](pair, bias, x, n, bias is not None) for kernel in (ours, theirs)]
        assert (launched[0], binaries[0]) == (launched[1], binaries[1])


def test_a_repeated_launch_follows_the_key_the_cache_and_a_reload(gpu):
    kernel, x = triton.autotune(blocks(32, 64), key=["n"])(plain_kernels.partial_sums), torch.ones(4096)

    def programs(n):
        with gpu.watching() as launched:
            for _ in range(2):
                kernel[grid_for(n)](x, x, n)
        assert launched[0] == launched[1]
        return launched[0].grid_and_block[0]

    assert programs(64) == 2
    store_winner(gpu, kernel, Call((x, x, 64), {}))
    assert [programs(64), programs(4096), programs(64)] == [1, 128, 1]  # Triton specializes both sizes alike
    kernel.cache[64, "torch.float32", "torch.float32"] = triton.Config({"BLOCK": 16})
    assert programs(64) == 4
    kernel.configs = blocks(8)
    assert programs(64) == 8
    kernel.configs[:] = blocks(4)
    assert programs(64) == 16


def test_a_call_without_a_grid_is_bound_to_the_same_launch(gpu):
    kernel = autotune.tunable(blocks(64), ["n"], grid=lambda args: grid_for(args["n"])(args))(plain_kernels.accumulate)
    x, y = torch.ones(2, 256)
    for first, second, n in ((x, x, 256), (x, y, 256), (y, x, 256), (x, y, 100)):
        with gpu.watching() as launched:
            kernel(first, n=n, total=second)
            plain_kernels.accumulate[grid_for(n)](first, second, n, 64)
        assert launched[0]._replace(function=0) == launched[1]._replace(function=0)


def test_dynamo_still_takes_a_kernel_with_heuristics_into_its_graph(gpu, monkeypatch):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda *_, **__: True)
    tuner, graphs = triton.autotune(blocks(64), key=["n"])(plain_kernels.accumulate), []
    kernel = triton.heuristics({"FAULT": lambda args: args["n"] % 2})(tuner)

    @torch.compile(backend=lambda graph, _: graphs.append(graph.code) or graph, fullgraph=True)
    def step(x):
        kernel[(2,)](x, total := x * 2, 100)
        return total

    with gpu.watching() as launched:
        step(torch.ones(100))
    assert (["triton_kernel_wrapper" in code for code in graphs], len(launched)) == ([True], 1)


def test_a_profilers_hook_and_a_changed_global_are_noticed(gpu, monkeypatch):
    @triton.autotune(blocks(32), key=[])
    @triton.jit
    def count(x, BLOCK: tl.constexpr):
        tl.store(x + tl.arange(0, BLOCK), STEP)

    seen, x = [], torch.ones(32)
    count.fn.add_pre_run_hook(lambda *_, **__: seen.append("run"))
    count[(1,)](x)
    count.fn.pre_run_hooks.clear()
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    count[(1,)](x)
    triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    count[(1,)](x)
    assert (len(seen), seen[0], seen[1].get()["name"]) == (2, "run", "count")
    monkeypatch.setitem(globals(), "STEP", tl.constexpr(4))
    with pytest.raises(RuntimeError, match="STEP has changed"):
        count[(1,)](x)


@triton.jit
def picky(x, n, BLOCK: tl.constexpr, LARGEST: tl.constexpr):
    tl.static_assert(BLOCK <= LARGEST)
    tl.store(x + tl.arange(0, BLOCK), n)


def test_the_first_that_fits_serves_and_if_none_does_the_error_is_tritons(gpu):
    kernel, x = triton.autotune(blocks(64, 32), key=[])(picky), torch.ones(64)
    assert [kernel[(1,)](x, 5, LARGEST=size) and kernel.best_config.kwargs["BLOCK"] for size in (64, 32)] == [64, 32]
    with pytest.raises(triton.compiler.errors.CompileTimeAssertionFailure):
        triton.autotune(blocks(64), key=[])(picky)[(1,)](x, 5, LARGEST=16)


def test_a_kernel_that_makes_pointers_is_left_to_triton(gpu, monkeypatch):
    @triton.autotune(blocks(32, 64), key=[], do_bench=lambda call, quantiles: count.append(call()) or [1.0])
    @triton.jit
    def poke(addresses, BLOCK: tl.constexpr):
        tl.store(tl.load(addresses).to(tl.pointer_type(tl.int32)) + tl.arange(0, BLOCK), 1)

    count, obstacle = [], dispatcher.obstacle_to_timing
    monkeypatch.setattr(installing, "may_tune", True)
    monkeypatch.setattr(dispatcher, "obstacle_to_timing", lambda call, *rest: obstacle(Call((), {}), *rest))
    for _ in range(2):
        poke[(1,)](torch.zeros(1, dtype=torch.int64))
    assert (len(count), summary.events()["begun"]) == (2, {})
    assert "Triton tunes poke itself: it may reach memory" in next(iter(summary.events()["trouble"]))


def make_kernel(SHIFT):
    @triton.constexpr_function
    def twice(value):
        return 2 * value

    @triton.jit
    def kernel(x, pair, BLOCK: tl.constexpr):
        plain_kernels.accumulate(x + twice(SHIFT) + STEP, pair[0], pair[1], BLOCK)

    return kernel


@pytest.mark.parametrize(("pair", "is_sent"), [(tuple, True), (Pair._make, False)], ids=["worker", "thread"])
def test_a_closure_compiles_in_the_background_to_the_binary_that_a_launch_needs(gpu, pair, is_sent):
    op = KernelOp(triton.autotune(blocks(32 << is_sent), key=[])(make_kernel(tl.constexpr(1))))
    call, (config,) = Call((torch.ones(9), pair((torch.ones(9), 9))), {}, (1,)), op.tuner.configs
    job, compiles = op.launcher.job(call, config), len(gpu.compiles)
    assert (job.packed() is not None, compiling.background(gpu.card.target).submit(job).result().ok) == (is_sent, True)
    op.launcher.launch(call, config, gpu.card.target)
    assert len(gpu.compiles) - compiles == (not is_sent)


def store_winner(gpu, tuner, call):
    op, config = KernelOp(tuner), flattened(tuner.configs[-1])
    problem = op.problem_of(call.named(tuner.arg_names))
    where = {"op": op.name, "kind": op.kind(problem), "problem": op.problem_to_json(problem), "device": gpu.card.device}
    evidence = {"config": config, "latency_us": 1.0, "launch": sketches.outline(call)}
    Store(writable=True).add([Winner(**where, toolchain=toolchain_of(op, config), **evidence)])
    autotune.reload()
    return op


def test_one_cold_winner_has_the_programs_others_compiled_ahead(gpu):
    first = triton.autotune(blocks(16, 512), key=["n"])(plain_kernels.partial_sums)
    second, x = triton.autotune(blocks(16, 512), key=["N"])(plain_kernels.double), torch.ones(99)
    store_winner(gpu, first, Call((x, x, 99), {}))
    op = store_winner(gpu, second, call := Call((x, x, 99), {}))
    first[(1,)](x, x, 99)
    deadline = time.monotonic() + 100
    while op.launcher.job(call, second.configs[1]) and time.monotonic() < deadline:
        time.sleep(0.1)
    second[(1,)](x, x, 99)
    assert (second.best_config, "double" in gpu.compiles) == (second.configs[1], False)


def test_warmup_compiles_and_loads_a_recordings_winners(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.api.warmup.gpu_of", lambda device: gpu.card)
    kernel, arguments = plain_kernels.gather, (torch.ones(5), torch.zeros(70, dtype=torch.int32), torch.ones(70), 70)
    with autotune.record(recording := tmp_path / "launches.jsonl"):
        kernel[grid_for(70)](*arguments)
    store_winner(gpu, kernel, Call(arguments, {}))
    compiles, loads = len(gpu.compiles), gpu.loads
    autotune.warmup(recording)
    assert (len(gpu.compiles), gpu.loads) == (compiles, loads + 1)
    kernel[grid_for(70)](*arguments)
    assert (kernel.best_config, len(gpu.compiles), gpu.loads) == (kernel.configs[-1], compiles, loads + 1)


def test_an_option_may_be_a_dict(gpu):
    kernel, x = triton.autotune(blocks(64), key=[])(plain_kernels.accumulate), torch.ones(64)
    libraries = {"libdevice": str(Path(triton.__file__).parent / "backends/nvidia/lib/libdevice.10.bc")}
    with gpu.watching() as launched:
        for each, config in ((kernel, {}), (kernel, {}), (kernel.fn, {"BLOCK": 64})):
            each[(1,)](x, x, 64, extern_libs=libraries, **config)
    assert [launch._replace(function=0) for launch in launched] == 3 * [launched[-1]._replace(function=0)]


def test_a_hook_that_needs_real_tensors_to_shape_the_descriptors(gpu):
    def hook(arguments):
        assert not arguments["source"].base.is_meta
        plain_kernels.set_tiles(arguments)

    @triton.autotune(blocks(8, pre_hook=hook), key=[])
    @triton.jit
    def clear(source, target, BLOCK: tl.constexpr):
        target.store([0, 0], tl.zeros([BLOCK, 16], tl.float32))

    tiles = TensorDescriptor.from_tensor(torch.ones(64, 16), [1, 16])
    with gpu.watching() as launched:
        clear[(1,)](tiles, tiles)
    assert len(launched) == 1


@pytest.mark.parametrize(
    ("how", "does"), [("add", False), ("exp", False), ("cast", True), ("compare", True), ("bits", True), ("call", True)]
)
def test_whether_floats_could_decide_an_address(gpu, how, does):
    @triton.jit
    def kernel(x, HOW: tl.constexpr):
        at = tl.arange(0, 32)
        value = tl.load(x + at) + at.to(tl.float32)
        if HOW == "exp":
            value = libdevice.exp(value)
        elif HOW == "cast":
            at = value.to(tl.int32)
        elif HOW == "compare":
            at += value < 1
        elif HOW == "bits":
            at = value.to(tl.int32, bitcast=True)
        elif HOW == "call":
            at = libdevice.float2int_rd(value)
        tl.store(x + at, value)

    assert triton_internals.makes_integers_of_floats(kernel.warmup(torch.ones(32), how, grid=(1,))) == does
