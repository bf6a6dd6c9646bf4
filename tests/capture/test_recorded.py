"""Record here, tune there, and the commands that show what is stored."""

import json
import subprocess
import sys
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import plain_kernels
import pytest
import torch
import triton
import triton.language as tl
from plain_kernels import blocks, grid_for
from triton.tools.tensor_descriptor import TensorDescriptor

import autotune
from autotune.capture import installing, sketches
from autotune.capture.calls import Call
from autotune.capture.dispatcher import INTERPRETER
from autotune.capture.launch_file import read_launches
from autotune.cli import main
from autotune.devices import select_gpu
from autotune.lookup import toolchain_of
from autotune.ops import load_op
from autotune.tuning.measuring import Bench
from autotune.tuning.timing import HostClock
from autotune_db import Store, Winner

NAME = "capture.plain_kernels.gather"


@pytest.fixture
def gpu(device):
    return INTERPRETER if device == "cpu" else select_gpu(0)


@pytest.fixture
def record(installed, monkeypatch, tmp_path):
    monkeypatch.setattr(installing, "may_tune", False)

    def launches_of(step):
        with autotune.record(path := tmp_path / "launches.jsonl"):
            step()
        return path

    return launches_of


@pytest.fixture
def gather(installed):
    return triton.autotune(plain_kernels.gather.configs, key=["n"])(plain_kernels.gather.fn)


def launch(gather, device):
    table, rows = torch.rand(50, device=device), torch.arange(300, device=device) * 7 % 50
    gather[grid_for(300)](table, rows, out := torch.empty(300, device=device), 300)
    assert torch.equal(out, table[rows])


@pytest.fixture
def recording(record, gather, device):
    return record(lambda: [launch(gather, device) for _ in range(3)])


def through_json(*args, device):
    return sketches.rebuild(json.loads(json.dumps(sketches.sketch(Call(args, {}), with_contents=True))), device).args


def test_a_sketch_keeps_layouts_aliases_and_every_kind_of_argument(device):
    whole = torch.randn(8, 32, device=device)
    tiles = TensorDescriptor.from_tensor(whole, [2, 16])
    views = whole[1:, 3::2], whole[0].expand(5, 32), whole[:0], whole[2, 2], whole.to(torch.float8_e4m3fn)
    others = (None, True, 3, 0.5, float("-inf"), "relu", tl.float16, tl.constexpr(4), (1, (2.0,)), plain_kernels.double)
    rebuilt, *rest = through_json(tiles, *views, *others, device=device)
    assert (rebuilt.block_shape, tuple(rebuilt.shape), tuple(rest[len(views) :])) == ([2, 16], (8, 32), others)
    for made, view in zip(rest, views, strict=False):
        assert (made.shape, made.stride(), made.dtype) == (view.shape, view.stride(), view.dtype)
    assert rest[0].data_ptr() - rebuilt.base.data_ptr() == 4 * 35


def test_indices_are_kept_and_data_is_not(device):
    torch.manual_seed(0)
    indices = torch.tensor([[0, 7, -1], [99, 3, 2**31 - 1]], dtype=torch.int32, device=device).T
    data = [
        -torch.rand(1000, device=device),
        torch.randint(2**20, 2**31, (1000,), dtype=torch.int32, device=device),
        torch.randint(3, 200, (1000,), dtype=torch.uint8, device=device),
    ]
    assert len(json.dumps(sketches.sketch(Call(tuple(data), {}), with_contents=True))) < 600
    same, mask, *made = through_json(indices, indices > 0, *data, device=device)
    assert (same.tolist(), mask.tolist()) == (indices.tolist(), (indices > 0).tolist())
    for one, original in zip(made, data, strict=True):
        assert (one == original).float().mean() < 0.02
        assert original.min() - 0.01 <= one.min() <= one.max() <= original.max() + 0.01


def test_a_recorded_kernel_is_checked_and_timed_on_unlisted_configs_too(recording, gpu, device, monkeypatch):
    monkeypatch.setattr(Bench, "free_bytes", lambda self: 2**30)
    (line,) = map(json.loads, recording.read_text().splitlines())
    op, bench = load_op(f"{recording}:{NAME}"), Bench(f"{recording}:{NAME}", gpu.target, device, HostClock(), 4096)
    space = op.space(problem := op.problem_from_json(line["problem"]), gpu.target)
    assert (line["calls"], len(op.default_configs(problem, gpu.target)), len(space)) == (3, 3, 75)
    assert bench.prepare(problem) == ""
    assert bench.screen(problem, space[-1], best_us=0).ok


def test_a_wrong_first_config_is_outvoted_in_a_sweep(record, gpu, device, monkeypatch):
    monkeypatch.setattr(Bench, "free_bytes", lambda self: 2**30)
    configs = [triton.Config({"BLOCK": size, "DROPS_TAIL": size == 256}) for size in (256, 64, 128)]
    kernel, x = triton.autotune(configs, key=["N"])(plain_kernels.double), torch.randn(300, device=device)
    monkeypatch.setattr("autotune.capture.autotuner.defined", {kernel})
    reference = f"{record(lambda: kernel[grid_for(300)](x, torch.zeros_like(x), 300))}:capture.plain_kernels.double"
    op, bench, found = load_op(reference), Bench(reference, gpu.target, device, HostClock(), 0), []
    for config in op.default_configs(problem := op.problem_from_json(op.problems[0]), gpu.target):
        bench.prepare(problem)
        found.append(bench.screen(problem, config, best_us=0).status)
    assert found == ["wrong", "ok", "ok"]


def store_winner(op, gpu, config):
    problem = op.problem_from_json(op.problems[0])
    where = {"op": op.name, "kind": op.kind(problem), "problem": op.problems[0], "device": gpu.device}
    evidence = {"latency_us": 2.0, "default_latency_us": 3.0, "launch": op.outline(problem)}
    Store(writable=True).add([Winner(**where, toolchain=toolchain_of(op, config), config=config, **evidence)])
    autotune.reload()


def test_an_unlisted_winner_serves_only_the_code_that_was_checked(record, gpu, device, monkeypatch):
    kernel, x = triton.autotune(blocks(64, 128), key=["n"])(plain_kernels.accumulate), torch.ones(600, device=device)
    monkeypatch.setattr("autotune.capture.autotuner.defined", {kernel})

    def warps(n=300, fault=0):
        kernel[grid_for(n)](x, x, n, FAULT=fault)
        return kernel.best_config.num_warps

    op = load_op(f"{record(warps)}:capture.plain_kernels.accumulate")
    store_winner(op, gpu, {"BLOCK": 128, "num_warps": 8, "num_stages": 3})
    assert [warps(), warps(fault=1), warps(n=600), warps()] == [8, 4, 4, 8]


@pytest.fixture
def with_winner(recording, gpu):
    store_winner(load_op(f"{recording}:{NAME}"), gpu, config := {"BLOCK": 128, "num_warps": 4, "num_stages": 3})
    return config


def test_query_imports_no_kernel(with_winner, recording):
    program = f"""
import sys
from autotune.cli import main
whole = ["--set", "n=400", "--set", "tensor-dtypes=float32/int64/float32", "--gpu", "sm86"]
assert main(["query", "--op", "plain_kernels", "--csv"]) == main(["query", "--op", "gather", "--set", "n=300"]) == 0
assert main(["query", "--op", "gather", *whole]) == main(["query", {str(recording)!r}, "--gpu", "sm86"]) == 0
assert not {{"torch", "triton", "plain_kernels"}} & sys.modules.keys()
"""
    header, row, *rest = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert (header.split(",")[:2], row.split(",")[-1]) == (["n", "tensor-dtypes"], NAME)
    assert "BLOCK=128" in "".join(rest)


def test_prune_drops_what_an_older_source_left(with_winner, capsys):
    (latest,) = Store().winners()
    older = {"problem": latest.problem | {"n": 7}, "toolchain": replace(latest.toolchain, source="edited")}
    Store(writable=True).add([replace(latest, date=latest.date - timedelta(days=1), **older)])
    assert main(["db", "prune", "--op", "plain_kernels", "--drop-winners"]) == 0
    assert (Store().winners(), NAME in capsys.readouterr().out) == ([latest], True)


def test_report_export_and_the_service_cover_it(with_winner, tmp_path, capsys):
    from fastapi.testclient import TestClient

    from autotune.service.app import create_app

    assert main(["report", "--op", "*", "-o", str(page := tmp_path / "page.html")]) == 0
    assert "gather n=300" in page.read_text()
    assert main(["db", "export", str(export := tmp_path / "all.jsonl")]) == 0
    other = tmp_path / "other.db"
    assert main(["db", "import", str(export), "--db", str(other)]) == 0
    assert Store(other).winners() == Store().winners()
    client = TestClient(create_app(str(other), token=None, hosts=["*"], max_body_bytes=1))
    (answer,) = client.get("/v1/winners", params={"op": "capture"}).json()
    assert (answer["op"], answer["config"]) == (NAME, with_winner)
    assert "gather n=300" in client.get("/", params={"op": NAME}).text
    assert client.get("/v1/winners", params={"op": "os:system"}).status_code == 400
    assert main(["query", "--op", "gahter"]) == 2
    assert NAME in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"grids"', '"other"', "line 1: the recorded launch is damaged: it has no grids"),
        ('"float32", "shape"', '"load", "shape"', "is no dtype"),
        ('"shape": [50]', '"shape": [5000]', "damaged"),
        (f'"{NAME}"', '"plain_kernels.gone"', "importing plain_kernels does not define plain_kernels.gone"),
    ],
)
def test_a_damaged_recording_is_named(recording, old, new, cause):
    (damaged := recording.with_name("damaged.jsonl")).write_text(text := recording.read_text().replace(old, new))
    with pytest.raises(autotune.InvalidInputError, match=cause):  # noqa: PT012
        op = load_op(f"{damaged}:{json.loads(text)['op']}")
        op.bytes_moved(op.problem_from_json(op.problems[0]))


def test_a_script_that_importing_would_run_is_not_imported(recording, tmp_path, capsys):
    (script := tmp_path / "train.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    line = json.loads(recording.read_text())
    line |= {"op": "train.kernel", "launch": line["launch"] | {"module": "__main__", "file": str(script)}}
    recording.write_text(json.dumps(line))
    assert main(["sweep", str(recording), "--dry-run"]) == 2
    assert "would run it" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_recording_of_attention_and_kernels_lists_both(recording, encoding, capsys):
    attention = (Path(__file__).parents[1] / "data" / "calls-0.1.0.jsonl").read_text()
    recording.write_text(attention + recording.read_text(), encoding, newline="\r\n")
    assert main(["sweep", str(recording), "--dry-run", "--json"]) == 0
    kernel, *others = json.loads(capsys.readouterr().out)
    assert (kernel["op"], kernel["n"], {"head_dim" in each for each in others}) == (NAME, 300, {True})


def test_a_recording_that_another_tool_has_rewritten_reads_the_same(recording):
    before = read_launches(recording)
    recording.write_text(json.dumps([json.loads(recording.read_text())], indent=2, sort_keys=True))
    assert read_launches(recording) == before
    assert [*before.kernels] == [NAME]


def test_sweep_and_verify_compile_a_recording_for_sm86(recording, run_compiling, monkeypatch):
    monkeypatch.chdir(recording.parent)
    flags = (recording.name, "--gpu", "sm86", "--json")
    (row,) = json.loads(run_compiling("-m", "autotune", "sweep", *flags, "--trials", 4))
    assert (row["op"], row["state"], row["trials"]) == (NAME, "tuned", 4)
    (winner,) = (store := Store(writable=True)).winners()
    store.remove([winner])
    store.add([replace(winner, toolchain=replace(winner.toolchain, triton="3.0.0"))])
    (row,) = json.loads(run_compiling("-m", "autotune", "verify", *flags))
    assert (row["op"], row["state"]) == (NAME, "unchanged")


@pytest.mark.gpu
def test_sweep_bench_and_warmup_on_a_card(recording, gather, capsys):
    assert main(["sweep", str(recording), "--trials", "6", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    autotune.reload()
    assert main(["bench", str(recording), "--json", "--rounds", "3"]) == 0
    (timed,) = json.loads(capsys.readouterr().out)["rows"]
    assert (timed["config"], timed["source"]) == (row["config"], "measured")
    autotune.warmup(recording)
    launch(gather, "cuda")
    assert gather.best_config.all_kwargs() == row["config"] | {"num_ctas": 1}
