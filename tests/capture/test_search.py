"""Tuning inside a running program."""

import copy
import gc
import threading
import weakref

import pytest
import torch
import triton
from plain_kernels import (
    accumulate,
    add_pair,
    blocks,
    clamp,
    double,
    grid_for,
    histogram,
    negate_tiles,
    partial_sums,
    set_tiles,
    spoil,
)
from triton.tools.tensor_descriptor import TensorDescriptor

import autotune
from autotune.capture import heat, installing, search, sharing, summary, triton_internals
from autotune.capture.standings import Standings
from autotune.tuning.timing import Timing
from autotune_db import StoreError

pytestmark = pytest.mark.usefixtures("installed")


@pytest.fixture
def timed(monkeypatch):
    """Every config that is timed, by its BLOCK. The larger that is, the faster."""
    seen, time = [], heat.Heat.time

    def by_block(self, configs, until=0.0):
        time(self, configs)
        seen.extend(config.kwargs["BLOCK"] for config in configs)
        return [Timing(1e4 / config.kwargs["BLOCK"]) for config in configs]

    monkeypatch.setattr(heat.Heat, "time", by_block)
    monkeypatch.setattr(heat, "ROUNDS_AT_ONCE", 1)
    return seen


def doubling(kernel, device, n=300):
    x, out = torch.arange(1.0, n + 1, device=device), torch.zeros(n, device=device)

    def step():
        kernel[grid_for(n)](x, out, N=n)
        return out

    return step


def statuses(store, name):
    return {trial.config[name]: trial.status for trial in store.measurements()}


def test_the_first_launch_times_nothing_and_a_later_one_gets_the_winner(timed, until_tuned, stored, device):
    kernel = triton.autotune(blocks(64, 256, 128), key=["N"])(double)
    step = doubling(kernel, device)
    assert (step()[-1], kernel.best_config, timed) == (600, kernel.configs[0], [])
    until_tuned(step)
    (winner,) = stored().winners()
    assert (kernel.best_config, [*kernel.cache.values()]) == (kernel.configs[1], [kernel.configs[1]])
    assert (winner.problem, winner.config["BLOCK"], winner.gain) == ({"N": 300, "tensor-dtypes": "2xfloat32"}, 256, 4)


def test_a_new_process_finds_the_winner_and_a_constexpr_size_its_neighbours(timed, until_tuned, stored, device):
    until_tuned(doubling(triton.autotune(blocks(64, 256), key=["N"])(double), device))
    stored(), timed.clear(), autotune.reload()
    kernel, before = triton.autotune(blocks(64, 256), key=["N"])(double), autotune.stats()
    assert (until_tuned(doubling(kernel, device)), timed, kernel.best_config.kwargs) == (1, [], {"BLOCK": 256})
    doubling(kernel, device, n=700)()
    assert kernel.best_config.kwargs == {"BLOCK": 256}
    assert {name: count - before[name] for name, count in autotune.stats().items() if count > before[name]} == {
        "measured": 1,
        "nearest": 1,
    }


def test_frozen_only_looks_up(timed, monkeypatch, isolated_database, device):
    monkeypatch.setattr(installing, "may_tune", False)
    step = doubling(triton.autotune(blocks(64, 256), key=["N"])(double), device)
    assert [step()[-1] for _ in range(5)] == [600] * 5
    assert (timed, isolated_database.exists(), len(summary.events()["untuned"])) == ([], False, 1)


def test_a_kernel_that_accumulates_without_saying_so_adds_once_for_each_launch(timed, until_tuned, device):
    kernel = triton.autotune(blocks(64, 128, 256), key=["n"])(accumulate)
    both = torch.cat([torch.ones(301), torch.zeros(300)]).to(device)  # views of one storage, one of them unaligned
    state = torch.get_rng_state()
    steps = until_tuned(lambda: kernel[grid_for(300)](both[:300], both[301:], 300))
    assert {*timed} == {64, 128, 256}
    assert both.tolist() == [1] * 301 + [steps] * 300
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("faults", [(0, 0, 1, 0), (1, 0, 0, 0), (1, 2, 0, 0)], ids=str)
def test_a_config_that_disagrees_with_most_is_rejected_even_if_first(faults, timed, until_tuned, stored, device):
    sizes = (32, 64, 256, 128)
    configs = [triton.Config({"BLOCK": size, "FAULT": fault}) for size, fault in zip(sizes, faults, strict=True)]
    kernel, x = triton.autotune(configs, key=["n"])(accumulate), torch.ones(300, device=device)
    until_tuned(lambda: kernel[grid_for(300)](x, torch.zeros_like(x), 300))
    assert kernel.best_config.kwargs["FAULT"] == 0
    assert statuses(stored(), "BLOCK") == {
        n: "wrong" if fault else "ok" for n, fault in zip(sizes, faults, strict=True)
    }
    (note,) = summary.events()["trouble"]
    assert note.startswith("rejected")
    assert note.endswith("Calls ran on it until then") == bool(faults[0])


def test_a_config_that_leaves_the_last_steps_answer_in_place_is_rejected(
    timed, until_tuned, stored, monkeypatch, device
):
    monkeypatch.setattr(triton_internals, "makes_integers_of_floats", lambda binary: False)  # as its binary says
    configs = [triton.Config({"BLOCK": size, "DROPS_TAIL": size == 256}) for size in (64, 128, 256)]
    until_tuned(doubling(triton.autotune(configs, key=["N"])(double), device))
    assert statuses(stored(), "BLOCK") == {64: "ok", 128: "ok", 256: "wrong"}


def test_an_output_that_holds_its_answer_may_still_round_differently(timed, until_tuned, stored, device):
    configs = [triton.Config({"BLOCK": 32 << place, "SCALE": scale}) for place, scale in enumerate((1.0, 1.0001, 2.0))]
    until_tuned(doubling(triton.autotune(configs, key=["N"])(clamp), device))
    assert statuses(stored(), "BLOCK") == {32: "ok", 64: "ok", 128: "wrong"}


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("declared", [["x"], None])
def test_an_input_may_be_scratch_only_if_the_author_says_so(declared, first, timed, until_tuned, stored, device):
    configs = [triton.Config({"BLOCK": 32 << place, "SPOILS": place == first}) for place in range(3)]
    until_tuned(doubling(triton.autotune(configs, key=["N"], restore_value=declared)(spoil), device))
    assert statuses(stored(), "SPOILS") == {False: "ok", True: "ok" if declared else "wrong"}


def test_partial_sums_under_reset_to_zero_may_lie_differently(timed, until_tuned, stored, device):
    kernel = triton.autotune(blocks(64, 128, 256), key=["n"], reset_to_zero=["sums"])(partial_sums)
    x, sums = torch.ones(300, device=device), torch.full((5,), 7.0, device=device)
    kernel[grid_for(300)](x[:100], sums, 100)
    assert sums.tolist() == [64, 36, 0, 0, 0]  # as after Triton's own trials
    until_tuned(lambda: [kernel[grid_for(n)](x, sums.zero_(), n) for n in (100, 300)])
    assert {trial.status for trial in stored().measurements()} == {"ok"}
    assert sums.sum() == 300


def test_heuristics_on_both_sides_tuples_none_and_pruning(timed, until_tuned, device):
    def prune(configs, named, **keywords):
        return [config for config in configs if config.kwargs["BLOCK"] <= named["n"]]

    model = {"early_config_prune": prune, "perf_model": lambda BLOCK, **_: -BLOCK, "top_k": 2}
    inner = triton.heuristics({"EVEN": lambda args: args["n"] % args["BLOCK"] == 0})(add_pair)
    tuner = triton.autotune(blocks(32, 64, 128, 512), key=["n"], prune_configs_by=model)(inner)
    kernel = triton.heuristics({"HAS_BIAS": lambda args: args["bias"] is not None})(tuner)
    x, out = torch.ones(192, device=device), torch.zeros(2, 193, device=device)
    until_tuned(
        lambda: [kernel[grid_for(192)]((x, x), bias, row, 192) for bias, row in zip((None, x), out, strict=True)]
    )
    assert out.tolist() == [[2] * 192 + [0], [3] * 192 + [0]]
    assert ({*timed}, len(summary.events()["tuned"])) == ({64, 128}, 2)


def test_pruning_sees_the_grid(device):
    def prune(configs, named, grid, **keywords):
        return [config for config in configs if grid(config.kwargs) == (1,)]

    kernel = triton.autotune(blocks(64, 512), key=["N"], prune_configs_by={"early_config_prune": prune})(double)
    assert (doubling(kernel, device)()[-1], kernel.best_config.kwargs) == (600, {"BLOCK": 512})


def test_what_a_keys_first_launch_prunes_stays_out_as_in_triton(monkeypatch, device):
    def prune(configs, named, **keywords):
        return [config for config in configs if config.kwargs["BLOCK"] >= named["n"]]

    monkeypatch.setattr(installing, "may_tune", False)
    kernel = triton.autotune(blocks(16, 128), key=[], prune_configs_by={"early_config_prune": prune})(accumulate)
    x = torch.ones(100, device=device)
    for n, fault in ((100, 0), (10, 1), (100, 1)):
        kernel[(1,)](x, total := torch.zeros_like(x), n, FAULT=fault)
        assert total.sum() == n * (1 + fault)


def test_a_copy_of_a_tuner_has_its_own_configs(device):
    doubling(kernel := triton.autotune(blocks(64, 128), key=["N"])(double), device)()
    (other := copy.copy(kernel)).configs = blocks(32)
    doubling(other, device)()
    assert (kernel.best_config.kwargs, other.best_config.kwargs) == ({"BLOCK": 64}, {"BLOCK": 32})


def test_a_configs_hook_may_need_real_tensors(timed, until_tuned, device):
    def hook(arguments):
        assert arguments["x"].device.type == torch.device(device).type

    until_tuned(doubling(kernel := triton.autotune(blocks(64, 128, pre_hook=hook), key=["N"])(double), device))
    assert kernel.best_config.kwargs == {"BLOCK": 128}


def test_floats_that_decide_an_address_stay_in_range_in_trials(timed, until_tuned, device):
    x, counts, strays = 100 + torch.arange(100.0, device=device) / 10, torch.zeros(110, device=device), set()
    hook = {"post_hook": lambda arguments, exception: strays.add(float(arguments["counts"][:100].sum()))}
    kernel = triton.autotune(blocks(64, 128), key=["n"], **hook)(histogram)
    until_tuned(lambda: kernel[grid_for(100)](x, counts, 100))
    assert (strays, {*timed}) == ({0}, {64, 128})


def test_descriptors_and_a_configs_hook(timed, until_tuned, device):
    kernel = triton.autotune(blocks(8, 16, 32, pre_hook=set_tiles), key=[])(negate_tiles)
    x = torch.randn(64, 16, device=device)
    expected, tiles = x.clone(), TensorDescriptor.from_tensor(x, [1, 16])
    steps = until_tuned(lambda: kernel[grid_for(64)](tiles, tiles))
    assert torch.equal(x, expected * (-1) ** steps)
    assert ({*timed}, tiles.block_shape, summary.events()["trouble"]) == ({8, 16, 32}, [32, 16], {})


def test_the_tuners_hooks_see_the_trials_and_only_copies(timed, until_tuned, device):
    x, total, calls = torch.ones(100, device=device), torch.zeros(100, device=device), []

    def before(arguments, reset_only=False):
        calls.append(("reset" if reset_only else "before", arguments["total"] is total))

    def after(arguments, exception):
        calls.append(("after", arguments["total"] is total))
        arguments["total"].fill_(-1)

    kernel = triton.autotune(blocks(64, 128), key=["n"], pre_hook=before, post_hook=after)(accumulate)
    steps = until_tuned(lambda: kernel[grid_for(100)](x, total, 100))
    assert calls[0] == ("reset", True)
    assert calls.count(("before", False)) == calls.count(("after", False)) == (len(calls) - 1) / 2 > 0
    assert (total.tolist(), kernel.best_config.kwargs) == ([steps] * 100, {"BLOCK": 128})


def test_a_librarys_subclass_may_choose_through_the_cache(timed, until_tuned, device):
    class Own(triton.runtime.autotuner.Autotuner):
        def run(self, *args, **kwargs):
            if kwargs["N"] == 300:
                self.cache[300, "torch.float32", "torch.float32"] = pinned
            return super().run(*args, **kwargs)

    pinned, kernel = triton.Config({"BLOCK": 32}), Own(double, double.arg_names, blocks(64, 128), ["N"], None, None)
    assert (until_tuned(doubling(kernel, device)), kernel.best_config, timed) == (1, pinned, [])
    until_tuned(doubling(kernel, device, n=200))
    assert kernel.best_config.kwargs == {"BLOCK": 128}


def test_the_copies_are_freed_without_the_garbage_collector(timed, until_tuned, device):
    copies = []
    hook = {"pre_hook": lambda arguments, reset_only=False: reset_only or copies.append(weakref.ref(arguments["x"]))}
    gc.disable()
    try:
        until_tuned(doubling(triton.autotune(blocks(64, 128), key=["N"], **hook)(double), device))
    finally:
        gc.enable()
    assert {each() is None for each in copies} == {True}


def test_a_launch_with_no_work_decides_nothing(timed, device):
    kernel, x = triton.autotune(blocks(64, 128), key=[])(accumulate), torch.ones(1, device=device)
    for _ in range(20):
        kernel[grid_for(0)](x, x, 0)
        threading.Event().wait(0.01)
    assert (timed, len(summary.unfinished(summary.events()))) == ([], 1)


def test_a_kernel_in_a_librarys_own_wrapper_is_left_to_triton(device):
    class Wrapper(triton.runtime.Heuristics):
        pass

    kernel = triton.autotune(blocks(64), key=["N"])(Wrapper(double, double.arg_names, {}))
    assert doubling(kernel, device)()[-1] == 600
    assert [*summary.events()["trouble"]] == ["Triton tunes double itself: it is wrapped in a Wrapper"]


def test_short_of_memory_tuning_is_put_off(timed, until_tuned, monkeypatch, device):
    def fail(*_):
        raise torch.OutOfMemoryError

    step = doubling(kernel := triton.autotune(blocks(64, 128), key=["N"])(double), device)
    monkeypatch.setattr(search, "PUT_OFF_S", 0.0)
    with monkeypatch.context() as short:
        short.setattr(heat, "Sandbox", fail)
        while not summary.events()["trouble"]:
            assert step()[-1] == 600
    assert ([*summary.events()["trouble"]], timed) == (["tuning double was put off for lack of GPU memory"], [])
    until_tuned(step)
    assert kernel.best_config.kwargs == {"BLOCK": 128}


def test_a_fault_in_tuning_ends_the_search_and_not_the_program(until_tuned, monkeypatch, device):
    monkeypatch.setattr(heat.Heat, "time", lambda *_, **__: 1 / 0)
    until_tuned(step := doubling(triton.autotune(blocks(64, 128), key=["N"])(double), device))
    assert step()[-1] == 600
    assert "ZeroDivisionError" in next(iter(summary.events()["trouble"]))


def test_a_database_that_cannot_be_used_costs_only_the_results(timed, until_tuned, isolated_database, device):
    from autotune.capture.sharing import shared

    isolated_database.write_text("something else" * 100)
    kernel = triton.autotune(blocks(64, 128), key=["N"])(double)
    with pytest.warns(RuntimeWarning, match="runs on without"):
        until_tuned(doubling(kernel, device))
    shared().read(bool).result()
    assert (kernel.best_config.kwargs, isolated_database.read_text()) == ({"BLOCK": 128}, "something else" * 100)
    assert "could not be stored" in next(iter(summary.events()["trouble"]))


def test_reads_that_queue_for_a_locked_database_wait_only_once():
    asked, queued = [], threading.Event()

    def locked(store):
        asked.append(queued.wait())
        raise StoreError("locked")

    reads = [sharing.shared().read(locked) for _ in range(5)]
    queued.set()
    assert ([read.result() for read in reads], len(asked)) == ([None] * 5, 1)
    assert sharing.shared().read(lambda store: "later").result() == "later"


def test_what_is_unfinished_resumes(timed, until_tuned, stored, monkeypatch, device):
    monkeypatch.setattr(search, "STEP_S", 0.0)  # one config for each call
    step = doubling(triton.autotune(blocks(32, 64, 128, 256), key=["N"])(double), device)
    while len({*timed}) < 3:
        step()
    earlier = {*timed} - {32}
    assert (stored().winners(), len(stored().measurements())) == ([], 3)
    timed.clear()
    until_tuned(doubling(triton.autotune(blocks(32, 64, 128, 256), key=["N"])(double), device))
    assert stored().winners()[0].config["BLOCK"] == 256
    assert not earlier & {*timed} - {256}


def test_tunable_takes_tritons_arguments_and_tunes_only_when_installed(timed, until_tuned, monkeypatch, device):
    def make():
        return autotune.tunable(blocks(64, 128), ["N"], restore_value=["out"], grid=lambda a: grid_for(a["N"])(a))(
            double
        )

    with monkeypatch.context() as outside:
        outside.setattr(installing, "may_tune", False)
        step = doubling(make(), device, n=200)
        assert ([step()[-1] for _ in range(5)], timed) == ([400] * 5, [])
    kernel, x = make(), torch.ones(300, device=device)
    until_tuned(lambda: kernel(x, torch.empty_like(x), 300))
    assert kernel.best_config.kwargs == {"BLOCK": 128}


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_torch_compile_works_around_a_launch(backend, timed, until_tuned, device):
    inner = triton.autotune(blocks(64, 128), key=["n"])(triton.heuristics({"EVEN": lambda args: False})(add_pair))
    kernel = triton.heuristics({"HAS_BIAS": lambda args: False})(inner)

    @torch.compile(backend=backend)
    def step(x):
        kernel[grid_for(100)]((x * 2, x), None, out := torch.empty_like(x), 100)
        return out + 1

    results = set()
    until_tuned(lambda: results.update(step(torch.ones(100, device=device)).tolist()))
    assert results == {4}


@pytest.mark.gpu
def test_inductor_still_takes_a_kernel_into_its_graph():
    kernel = triton.autotune(blocks(64, 128), key=["n"], restore_value=["total"])(accumulate)  # for Inductor's tuner

    @torch.compile(fullgraph=True)
    def step(x):
        kernel[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, total := x * 2, 100, FAULT=0)
        return total

    assert step(torch.ones(100, device="cuda")).tolist() == [3] * 100


@pytest.mark.gpu
def test_nothing_is_timed_during_a_capture(timed, until_tuned):
    kernel = triton.autotune(blocks(64, 128), key=["n"])(accumulate)
    x, total = torch.ones(100, device="cuda"), torch.zeros(100, device="cuda")
    kernel[grid_for(100)](x, total, 100)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(50):
            kernel[grid_for(100)](x, total, 100)
            threading.Event().wait(0.1)
    graph.replay()
    assert (total.tolist(), timed) == ([51] * 100, [])
    until_tuned(lambda: kernel[grid_for(100)](x, total, 100))
    assert {*timed} == {64, 128}


@pytest.mark.gpu
def test_a_card_that_is_really_full_puts_tuning_off(timed):
    kernel = triton.autotune(blocks(1024, 2048), key=["n"])(accumulate)
    x = torch.empty(torch.cuda.mem_get_info()[0] // 4, dtype=torch.uint8, device="cuda")[:4096].view(torch.float32)
    x.zero_()
    while not summary.events()["trouble"]:
        kernel[grid_for(1024)](x, x, 1024)
    assert ("put off" in next(iter(summary.events()["trouble"])), timed) == (True, [])
    del x
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("camps", "right"), [("aab", "a"), ("abb", "b"), ("ab", "a"), ("abc", "a"), ("abccb", "b"), ("abccdd", "c")]
)
def test_the_largest_camp_is_right_and_among_equals_the_earliest(camps, right):
    names = [f"{camp}{place}" for place, camp in enumerate(camps)]
    standings = Standings(names[0], names[1:])
    while standings.waiting:
        standings.scale(1.0)
        for name in standings.waiting:
            (standings.camp if name[0] == standings.anchor[0] else standings.dissenters)[name] = 1.0
        standings.drop(standings.waiting)
        standings.close_camp()
    standings.close_camp()
    assert sorted(standings.camp) == [name for name in names if name[0] == right]
    assert sorted(standings.rejected()) == sorted(name for name in names if name[0] != right)
