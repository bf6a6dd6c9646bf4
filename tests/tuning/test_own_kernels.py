import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch.autograd import forward_ad
from toy_kernels import SETTINGS, axpy, axpy_kernel

import autotune
from autotune.cli import main
from autotune.devices import select_gpu
from autotune.dispatch.preparing import gpu_of
from autotune.lookup import choices_in, toolchain_of, triton_version
from autotune.ops import load_op
from autotune.ops.front import Serving, front_of
from autotune.tuning.measuring import Bench
from autotune.tuning.timing import HostClock
from autotune_db import Toolchain, Winner
from autotune_kernels.runtime.launching import run_plan
from autotune_kernels.runtime.targets import KNOWN_TARGETS

OP = load_op("toy_kernels:axpy")
PROBLEM = OP.problem_from_json({"x": "float32", "n": 128})
TARGET = KNOWN_TARGETS["sm86"]


def problems_of(op, settings):
    front = front_of(op)
    return front.workload((), front.axes({}, settings), Serving()).problems


@pytest.fixture
def bench(device, monkeypatch):
    monkeypatch.setattr(Bench, "free_bytes", lambda self: 2**30)
    monkeypatch.setattr("autotune.tuning.measuring.VETTING_RUNS", 3)
    return Bench("toy_kernels:axpy", TARGET, device, HostClock(), l2_bytes=0)


def test_an_in_place_kernel_passes_however_often_it_has_run(bench):
    bench.prepare(PROBLEM)
    assert bench.screen(PROBLEM, OP.configs[1], best_us=0).ok
    assert bench.vet(PROBLEM, OP.configs[1]).ok


def test_a_config_that_is_wrong_off_a_tile_multiple_fails_on_the_ragged_twin(bench):
    statuses = []
    for problem in (PROBLEM, OP.ragged_twin(PROBLEM)):
        bench.prepare(problem)
        statuses.append(bench.vet(problem, OP.configs[2]).status)
    assert statuses == ["ok", "wrong"]


@pytest.fixture
def is_timed(store, device):
    """Stores, for 144 float32 numbers, the config that leaves the tail."""
    gpu, config = gpu_of(torch.empty(0, device=device).device), OP.configs[2]
    identity = {"op": OP.name, "kind": OP.kind(PROBLEM), "problem": {"x": "float32", "n": 144}, "device": gpu.device}
    latency_us = 1.0 if gpu.device.is_card else None
    store.set_winner(Winner(**identity, toolchain=toolchain_of(OP, config), config=config, latency_us=latency_us))
    autotune.reload()
    return gpu.device.is_card


def test_a_call_launches_the_stored_winner_once_and_counts_its_source(is_timed, device):
    before = autotune.stats()
    # The stored config shows itself by leaving the tail, and float16 is another kind, which gets the default.
    for dtype, tail in ((torch.float32, 0), (torch.float32, 0), (torch.float16, 2)):
        y = torch.zeros(144, dtype=dtype, device=device)
        axpy(torch.ones_like(y), y, alpha=2.0, n=144)
        assert y.tolist() == [2] * 128 + [tail] * 16
    counts = {source: count - before[source] for source, count in autotune.stats().items() if count > before[source]}
    assert counts == {"measured" if is_timed else "compiled": 2, "default": 1}


def test_a_call_at_an_untuned_size_gets_the_winner_and_makes_no_inputs(is_timed, device):
    kernel = autotune.tunable(**SETTINGS | {"inputs": lambda device, x, n: pytest.fail("inputs made")})(axpy_kernel)
    y = torch.zeros(160, device=device)
    kernel(torch.ones_like(y), y, 160, 2.0)
    assert y.tolist() == [2] * 128 + [0] * 32


def test_one_tensor_may_be_given_twice_and_then_two(device):
    x, y = torch.ones(70, device=device), torch.zeros(70, device=device)
    axpy(x, x, 70, 1.0)
    axpy(x, y, 70, 1.0)
    assert x.tolist() == y.tolist() == [2] * 70


@pytest.mark.parametrize("name", ["x", "y"])
def test_a_negated_view_is_read_and_written_by_its_values(device, name):
    tensors = {"x": torch.ones(70, device=device), "y": torch.full((70,), 3.0, device=device)}
    axpy(**tensors, n=70, alpha=2.0)
    tensors[name] = torch._neg_view(-tensors[name])
    with pytest.warns(RuntimeWarning, match=f"copies {name} on every call"):
        axpy(**tensors, n=70, alpha=2.0)
    assert tensors["y"].tolist() == [7] * 70


def test_a_tangent_is_refused_unless_an_autograd_function_sees_to_it(device):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            axpy(x, y := torch.zeros(70, device=device), 70, 2.0)
            return y

        @staticmethod
        def jvp(context, tangent):
            return 2 * tangent

    x, y = torch.ones(70, device=device), torch.zeros(70, device=device)
    with forward_ad.dual_level():
        axpy(x.clone().requires_grad_(), y, 70, 1.0)
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        with pytest.raises(autotune.UnsupportedError, match=r"^x has a tangent"):
            axpy(dual, y, 70, 1.0)
        assert [part.tolist() for part in forward_ad.unpack_dual(Double.apply(dual))] == [[2] * 70] * 2
    assert y.tolist() == [1] * 70


def test_a_winner_under_the_bare_name_is_seen_by_best_config_and_query(store, capsys):
    identity = {"op": "axpy_kernel", "kind": OP.kind(PROBLEM), "problem": OP.problem_to_json(PROBLEM)}
    gpu, toolchain = select_gpu("sm86"), Toolchain(triton_version(), OP.device_code_hash)
    timing = {"device": gpu.device, "latency_us": 1.0 if gpu.device.is_card else None}
    store.add([Winner(**identity, **timing, toolchain=toolchain, config=OP.configs[1])])
    assert autotune.best_config(op="toy_kernels:axpy", gpu="sm86", x="float32", n=128).config == OP.configs[1]
    for settings in ([], ["--set", "x=float32", "--set", "n=128"]):
        assert main(["query", "--op", "toy_kernels:axpy", "--gpu", "sm86", "--json", *settings]) == 0
        assert [row["config"] for row in json.loads(capsys.readouterr().out)] == [OP.configs[1]]


def test_a_call_inside_torch_compile_runs_between_the_graphs(device):
    @torch.compile(backend="aot_eager")
    def step(x):
        y = x * 2
        axpy(x, y, len(x), alpha=3.0)
        return y + 1

    assert [step(torch.ones(n, device=device)).tolist() for n in (70, 70, 3)] == [[6] * 70, [6] * 70, [6] * 3]


def test_a_config_whose_grid_is_too_large_gives_way_to_the_next(device):
    settings = SETTINGS | {"grid": lambda args: (1, 65_536 if args["BLOCK"] == 64 else 1)}
    x = torch.ones(100, device=device)
    with pytest.warns(RuntimeWarning, match=r"is \(1, 65536\), and CUDA allows"):
        autotune.tunable(**settings)(axpy_kernel)(x, x, 100, 1.0)
    assert x.tolist() == [2] * 100


def test_compile_keys_follow_what_triton_specializes_on():
    def key(n, dtype="float32"):
        return OP.compile_key(OP.problem_from_json({"x": dtype, "n": n}), OP.configs[0])

    assert key(128) == key(4096)
    assert len({key(128), key(144), key(145), key(1), key(128, "half")}) == 5


def test_a_heuristic_may_set_the_warps():
    kernel = triton.heuristics({"num_warps": lambda args: 8 if args["n"] > 1024 else 2})(axpy_kernel)
    op, config = autotune.tunable(**SETTINGS | {"configs": [{"BLOCK": 64}]})(kernel)._op, {"BLOCK": 64}
    problems = [("float32", 128), ("float32", 4096)]
    plans = [op.plan(problem, config, op.make_inputs(problem, "meta", 0), TARGET) for problem in problems]
    assert [launch.options for (launch,) in plans] == [{"num_warps": 2}, {"num_warps": 8}]
    assert len({op.compile_key(problem, config) for problem in problems}) == 2


def test_the_rough_key_tells_sizes_apart_as_triton_does():
    def key(n):
        return OP.rough_compile_key(("float32", n), OP.configs[0])

    assert key(128) == key(144)
    assert len({key(128), key(145), key(1)}) == 3


def test_problems_come_from_settings_with_one_spelling():
    problems = problems_of(OP, ["x=half,float16", "n=1,4k"])
    assert [OP.describe(problem) for problem in problems] == [f"axpy_kernel x=float16 n={n}" for n in (1, 4096)]
    assert OP.distance(*problems) == 12
    with pytest.raises(autotune.InvalidInputError, match="needs a value for x"):
        problems_of(OP, ["n=1"])
    with pytest.raises(autotune.InvalidInputError, match="whole number"):
        problems_of(OP, ["x=half", "n=many"])


def test_a_config_outside_the_list_is_not_legal():
    assert not OP.is_legal(PROBLEM, {"BLOCK": 2**30}, TARGET)
    only_even = autotune.tunable(**SETTINGS, legal=lambda args: args["n"] % args["BLOCK"] == 0)(axpy_kernel)._op
    assert only_even.space(("float32", 192), TARGET) == OP.configs[:1]


KERNEL_FILE = """
import triton, triton.language as tl
SCALE = tl.constexpr({scale})

@triton.jit
def helper(value):
    return value + {step}

@triton.constexpr_function
def offset():
    return {offset}

def make_kernel(SHIFT):
    @triton.jit
    def kernel(x):
        {comment}
        tl.store(x + offset(), helper(tl.load(x)) * SCALE + SHIFT)
    return kernel

kernel = make_kernel(tl.constexpr({shift}))
"""


def test_the_source_hash_follows_helpers_and_constants_but_not_comments(tmp_path, monkeypatch):
    from autotune.capture.kernel_source import Kernel

    monkeypatch.syspath_prepend(tmp_path)
    hashes = []
    for number, edit in enumerate([{}, {"comment": "# why"}, {"step": 2}, {"scale": 3}, {"offset": 1}, {"shift": 1}]):
        text = KERNEL_FILE.format(**{"scale": 2, "step": 1, "offset": 0, "shift": 0, "comment": ""} | edit)
        (tmp_path / f"edited_{number}.py").write_text(text)
        importlib.invalidate_caches()
        hashes.append(Kernel.of(importlib.import_module(f"edited_{number}").kernel).source_hash(SETTINGS["grid"]))
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 5


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"configs": []}, "at least one config"),
        ({"configs": [{"BLOCK": 1.5}]}, "whole number"),
        ({"configs": [{"BLOCK": 64, "TILE": 2}]}, "'TILE', which is no parameter"),
        ({"configs": [{"BLOCK": 64}, {"num_warps": 2}]}, "does not set BLOCK"),
        ({"key": ["m"]}, "no argument 'm'"),
        ({"in_place": []}, "nothing to check"),
        ({"problems": [{"n": 4}]}, "needs a value for x"),
        ({"name": "attention"}, "built-in"),
        ({"configs": {"BLOCK": 64}}, "configs must be a list"),
        ({"configs": [64]}, "a triton.Config or a dict, not 64"),
        ({"key": None}, "key must be a list"),
        ({"problems": {"x": "float32", "n": 4}}, "problems must be a list"),
        ({"problems": [4]}, "a dict of the key's values"),
        ({"grid": (8,)}, "grid of axpy_kernel must be a function"),
        ({"reference": None}, "reference of axpy_kernel must be a function"),
        ({"tolerance": -1.0}, "tolerance of axpy_kernel must be a number from 0"),
    ],
)
def test_a_bad_definition_says_what_is_wrong(change, cause):
    with pytest.raises(autotune.AutotuneError, match=cause):
        autotune.tunable(**SETTINGS | change)(axpy_kernel)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: axpy(x, x, 4), "must give alpha"),
        (lambda x: axpy(x, x, 4, 1.0, BLOCK=64), "must not give 'BLOCK'"),
        (lambda x: axpy(x, x, 4, 1.0, n=4), "each once"),
        (lambda x: axpy(x, [x], 4, 1.0), "not a list"),
        (lambda x: axpy(x, x.to("meta"), 4, 1.0), "one device"),
        (lambda x: autotune.tunable(SETTINGS["configs"], ["n"])(axpy_kernel)(x, x, 4, 1.0), "no grid of its own"),
        (lambda x: autotune.tunable(**SETTINGS)(print), "above @triton.jit"),
    ],
)
def test_a_bad_call_says_what_is_wrong(device, call, cause):
    with pytest.raises(autotune.AutotuneError, match=cause):
        call(torch.zeros(4, device=device))


@pytest.mark.parametrize("grid", [1, (), (1.0,), (-1,), (1, 1, 1, 2)], ids=str)
def test_a_bad_grid_is_refused_before_the_launch(device, grid):
    kernel, x = autotune.tunable(**SETTINGS | {"grid": lambda args: grid})(axpy_kernel), torch.ones(4, device=device)
    with pytest.raises(autotune.InvalidInputError, match="grid of axpy_kernel must be 1 to 3 whole numbers"):
        kernel(x, x, 4, 1.0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"inputs": lambda device, x, n: (x, n)}, "a dict by name, not a tuple"), ({"outputs": ["n"]}, "writes n, so")],
)
def test_bad_inputs_say_what_is_wrong(change, cause):
    op = autotune.tunable(**SETTINGS | change)(axpy_kernel)._op
    with pytest.raises(autotune.InvalidInputError, match=cause):
        op.make_inputs(PROBLEM, "meta", 0)


@triton.jit
def double(x, y, state, n, HAS_STATE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < n)
    tl.store(y + at, 2 * value, at < n)
    if HAS_STATE:
        tl.store(state + at, tl.load(state + at, at < n) + value, at < n)


@pytest.mark.parametrize("has_state", [True, False])
@pytest.mark.parametrize("absent", [[None], []])
def test_a_written_tensor_may_be_absent(device, has_state, absent):
    def inputs(device, n, HAS_STATE):
        x, y, state = torch.randn(3, n, device=device)
        return {"x": x, "y": y, "state": state if HAS_STATE else None}

    op = autotune.tunable(
        configs=[{"BLOCK": 64}],
        key=["n", "HAS_STATE"],
        grid=lambda args: (triton.cdiv(args["n"], args["BLOCK"]),),
        inputs=inputs,
        reference=lambda args: [2 * args["x"], *([args["state"] + args["x"]] if args["HAS_STATE"] else absent)],
        outputs=["y"],
        in_place=["state"],
    )(double)._op
    tensors = op.make_inputs(problem := (100, has_state), device, 0)
    check = op.checker(problem, tensors)
    assert not check().passed
    for _ in range(2):
        op.restore(tensors)
        run_plan(op.plan(problem, op.configs[0], tensors, TARGET))
        assert check().passed


@pytest.fixture
def served_from(tmp_path, store):
    """Stores a winner for a/k.py. Then says which config a copy of that file gets, in another folder."""
    text, gpu = Path(__file__).with_name("toy_kernels.py").read_text(), select_gpu("sm86")

    def copy(folder, old="", new=""):
        (file := tmp_path / folder / "k.py").parent.mkdir(parents=True)
        file.write_text(text.replace(old, new))
        return f"{file}:axpy"

    def served(*where):
        reference = copy(*where)
        best = autotune.best_config(op=reference, gpu="sm86", x="float32", n=128).config
        assert best == next(choices_in(store, load_op(reference), PROBLEM, gpu)).config
        return OP.configs.index(best)

    op, config = load_op(copy("a")), OP.configs[1]
    identity = {"op": op.name, "kind": op.kind(PROBLEM), "problem": op.problem_to_json(PROBLEM), "device": gpu.device}
    latency_us = 1.0 if gpu.device.is_card else None
    store.add([Winner(**identity, toolchain=toolchain_of(op, config), config=config, latency_us=latency_us)])
    return served


def test_files_of_one_name_in_two_folders_do_not_share_results(served_from):
    edit = ("offsets < end", "end > offsets")
    assert [served_from("b"), served_from("c", *edit), served_from("elsewhere/app", *edit)] == [0, 0, 0]


def test_results_follow_a_file_into_another_checkout_or_an_image(served_from):
    assert [served_from("image/app"), served_from("checkout/a", "offsets < end", "end > offsets")] == [1, 1]


def test_best_config_takes_an_ops_name_and_not_the_op():
    with pytest.raises(autotune.InvalidInputError, match="write module:name"):
        autotune.best_config(gpu="sm86", op=axpy, x="float32", n=4)


def test_the_example_is_right_on_ragged_sizes(device):
    op = load_op(f"{Path(__file__).parents[2] / 'examples' / 'matmul.py'}:matmul")
    assert (len(op.configs), len(problems_of(op, []))) == (48, 12)
    # In fp16, since the interpreter cannot multiply bf16.
    x, weight = (torch.randn(rows, 150, dtype=torch.float16, device=device) for rows in (19, 70))
    expected = x.float() @ weight.float().T
    torch.testing.assert_close(sys.modules["matmul"].linear(x, weight).float(), expected, atol=0.01, rtol=0.002)

    problem = op.problem_from_json({"M": 19, "N": 70, "K": 150})
    tensors = op.make_inputs(problem, device, 0)
    tensors.arguments |= {"x": x, "weight": weight, "out": x.new_zeros(19, 70)}
    check = op.checker(problem, tensors)
    assert not check().passed
    run_plan(op.plan(problem, op.configs[-7], tensors, TARGET))
    assert check().passed


def test_the_example_is_planned_without_importing_sympy():
    program = f"""
import sys
from autotune.ops import load_op
op = load_op({str(Path(__file__).parents[2] / "examples" / "matmul.py:matmul")!r})
x = op.make_inputs((16, 64, 32), "meta", 0).arguments["x"]
print(tuple(x.shape), x.dtype, x.device, "sympy" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == "(16, 32) torch.bfloat16 meta False"
