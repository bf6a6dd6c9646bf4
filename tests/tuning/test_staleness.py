"""Edits to a user's kernel, and kernels that share a name. Commands run in processes of their own, as a user's do."""

import dataclasses
import importlib
import itertools
import json
import subprocess
import sys

import pytest
import torch
from toy_backend import Simulated, run_sweep

import autotune
from autotune.cli import main
from autotune.devices import Gpu
from autotune.dispatch.preparing import gpu_of
from autotune.lookup import choices_in, triton_version
from autotune.ops import load_op
from autotune.tuning.backend import Outcome
from autotune_db import Device, Toolchain, Winner
from autotune_kernels.op import Resources
from autotune_kernels.runtime.targets import KNOWN_TARGETS

MODULE = """
import functools
import torch, triton, triton.language as tl
import autotune

SPARE = 0
ORDER = "rows"
SHAPE = tl.constexpr((1, 1))

def programs(n, block):
    return triton.cdiv(n, block) + SPARE * len(ORDER)

@autotune.tunable(
    configs=[{"BLOCK": 64}, {"BLOCK": 128}], key=["n"], in_place=["x"], problems=[{"n": 256}],
    inputs=lambda device, n: {"x": torch.zeros(n, device=device)},
    reference=lambda args: args["x"], grid=lambda args: (programs(args["n"], args["BLOCK"]),),
)
@triton.heuristics({"WIDE": lambda args: args["n"] > 100, "num_warps": lambda args: 2})
@triton.jit
def mark(x, n, BLOCK: tl.constexpr, WIDE: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + offsets, BLOCK * SHAPE[0], offsets < n)
"""
BARE_HASH = "1ed8587eb938b496"
"""What the first release stored with this kernel's winners, under the name `mark`."""
SM86 = Gpu.compile_only(KNOWN_TARGETS["sm86"])
_numbers = itertools.count()


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the module with some texts replaced, by default under a new name. Returns the op's reference."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def run(edits=(), module=None):
        text, module = MODULE, module or f"marking_{next(_numbers)}"
        for old, new in dict(edits).items():
            assert old in text
            text = text.replace(old, new)
        path = tmp_path / f"{module.replace('.', '/')}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        importlib.invalidate_caches()
        return f"{module}:mark"

    return run


def source_hash(reference):
    return load_op(reference).source_hash({"BLOCK": 64})


@pytest.mark.parametrize(
    "edit",
    [
        {'args["BLOCK"]),)': 'args["BLOCK"]), 2)'},
        {"triton.cdiv(n, block)": "triton.cdiv(2 * n, block)"},
        {"SPARE = 0": "SPARE = 1"},
        {'"rows"': '"columns"'},
        {"> 100": "> 1000"},
        {"args: 2}": "args: 4}"},
        {"(1, 1)": "(2, 1)"},
    ],
    ids=str,
)
def test_an_edit_to_the_grid_the_heuristics_or_what_they_use_changes_the_hash(write, edit):
    assert source_hash(write(edit)) != source_hash(write())


def test_comments_configs_and_inputs_leave_the_hash(write):
    edits = {
        "def programs(n, block):": "def programs(n, block):  # why",
        "128}]": '128}, {"BLOCK": 32}]',
        "zeros": "ones",
    }
    assert source_hash(write(edits)) == source_hash(write())


@pytest.mark.parametrize(
    "grid",
    [
        "functools.partial(lambda count, args: (count,), {})",
        "type('Grid', (), dict(count={}, __call__=lambda self, args: (self.count,)))()",
        "(lambda count: lambda args: (count,))({})",
        "eval('lambda args: ({},)')",
    ],
)
def test_a_grid_of_any_sort_is_followed(write, grid):
    plain = 'lambda args: (programs(args["n"], args["BLOCK"]),)'
    first, same, other = (source_hash(write({plain: grid.format(count)})) for count in (4, 4, 8))
    assert first == same != other


class Preferring(Simulated):
    def __init__(self, block):
        super().__init__(lambda problem, config: 1.0 if config["BLOCK"] == block else 2.0)

    async def compile(self, problem, config):
        return Outcome(resources=Resources(0, 16, 0))

    async def screen(self, problem, candidate, best_us):
        return (await self.race(problem, [candidate]))[0]


@pytest.mark.parametrize("modules", [("first_ops", "second_ops"), ("north.ops", "south.ops")], ids=["files", "folders"])
def test_two_kernels_of_one_name_keep_their_own_winners(write, store, modules):
    card = Gpu.card("Toy card", SM86.target)
    ops = {64: load_op(write(module=modules[0])), 128: load_op(write({"BLOCK * S": "-BLOCK * S"}, modules[1]))}
    for block, op in ops.items():
        run_sweep(store, [(256,)], Preferring(block), op=op, gpu=card)
    for block, op in ops.items():
        choice = next(choices_in(store, op, (256,), card))
        assert (choice.config, choice.source, choice.stale) == ({"BLOCK": block}, "measured", False)


def test_kernels_that_one_function_makes_have_names_of_their_own(write):
    head, _, definition = MODULE.partition("@autotune")
    body = "".join(f"    {line}\n" for line in f"@autotune{definition}return mark".splitlines())
    module = write({MODULE: f"{head}def make(SHAPE):\n{body}"}).partition(":")[0]
    make, constexpr = importlib.import_module(module).make, sys.modules[module].tl.constexpr
    first, same, other = (make(constexpr(shape))._op.name for shape in ((1, 1), (1, 1), (2, 1)))
    assert first == same != other


def test_a_kernel_has_one_name_in_a_script_and_under_op(write, tmp_path):
    write({"SHAPE[0], offsets < n)\n": "SHAPE[0], offsets < n)\nprint(mark._op.name)\n"}, "library.scripted")
    (tmp_path / "library" / "__init__.py").touch()
    script = tmp_path / "library" / "scripted.py"
    printed = subprocess.check_output([sys.executable, script], text=True).strip()
    assert printed == load_op(f"{script}:mark").name == load_op("library.scripted:mark").name == "library.scripted.mark"


def bare_winner(device):
    identity = {"op": "mark", "kind": {}, "problem": {"n": 256}, "device": device, "config": {"BLOCK": 128}}
    toolchain = Toolchain(triton_version(), BARE_HASH)
    return Winner(**identity, toolchain=toolchain, latency_us=1.0 if device.is_card else None)


def test_a_winner_under_the_bare_name_serves_its_own_kernel_alone(write, store, device):
    store.add([bare_winner(gpu_of(torch.empty(0, device=device).device).device)])
    autotune.reload()
    for edits, block in (({}, 128), ({"offsets < n": "n > offsets"}, 64)):
        x = torch.zeros(256, device=device)
        importlib.import_module(write(edits).partition(":")[0]).mark(x, 256)
        assert x.tolist() == [block] * 256


def test_verify_gives_such_a_winner_the_full_name_with_no_gpu(write, store, monkeypatch):
    monkeypatch.setattr("autotune.cli.verify.local_gpus", list)
    store.add([bare_winner(SM86.device)])
    own, other = write(), write({"offsets < n": "n > offsets"})
    assert [main(["verify", "--op", op]) for op in (other, own)] == [0, 0]
    served = [next(choices_in(store, load_op(op), (256,), SM86)) for op in (own, other)]
    assert [(choice.source, choice.config["BLOCK"]) for choice in served] == [("compiled", 128), ("default", 64)]


def test_verify_restamps_a_cards_winner_after_a_rename_and_not_after_a_real_change(
    write, store, run_compiling, tmp_path
):
    def run(*arguments):
        op = ("--op", f"{tmp_path / 'edited.py'}:mark", "--json")
        return json.loads(run_compiling("-m", "autotune", *arguments, *op, CUDA_VISIBLE_DEVICES=""))

    def verified(edits):
        write(edits, "edited")
        return [row["state"] for row in run("verify")]

    write(module="edited")
    run("sweep", "--gpu", "sm86")
    (compiled,) = store.winners()
    store.remove([compiled])
    card = Device("sm86", "RTX 3060", compiled.device.multiprocessors, compiled.device.shared_memory)
    store.add([timed := dataclasses.replace(compiled, device=card, latency_us=3.0)])

    for change in ({"SPARE = 0": "SPARE = 1"}, {"args: 2}": "args: 4}"}, {"BLOCK * S": "-BLOCK * S"}):
        assert verified(change) == ["unchecked"], change
        assert store.winners() == [timed]
    renames = {"offsets": "places", "programs": "blocks", "WIDE": "IS_WIDE", "def mark(": "\n\ndef mark("}
    assert verified(renames) == ["unchanged"]
    (fresh,) = store.winners()
    assert (fresh.config, fresh.latency_us) == (timed.config, 3.0)
    assert fresh.toolchain != timed.toolchain
    assert verified(renames) == []
