"""A real Ray instance on loopback, which claims two GPUs."""

import functools
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from toy_backend import run_sweep
from toy_op import BEST, Problem
from toy_workers import CARD

from autotune.tuning.replay import Recording

# The settings below are known to keep this release off the network.
HAS_RAY = importlib.util.find_spec("ray") and importlib.metadata.version("ray").startswith("2.61.")
pytestmark = pytest.mark.skipif(not HAS_RAY, reason="needs Ray 2.61")

HERE = Path(__file__).parent
HEAD = """
import ray, sys
context = ray.init("local", num_cpus=2, num_gpus=2, resources={"TPU": 0}, include_dashboard=False,
                   object_store_memory=80 * 2**20, _temp_dir=sys.argv[1])
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""
DRIVER = """
import functools, sys
from autotune.cli import main
from autotune.tuning import cluster
cluster.cluster_rigs = functools.partial(cluster.cluster_rigs, rigs="toy_cluster:replayed_rigs")
sys.exit(main())
"""


@pytest.fixture(scope="module")
def cluster():
    """Its folder, and a function that runs `autotune sweep --ray` on it."""
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # short, since it holds sockets
        # Left to itself, Ray asks cloud metadata servers where it is, and routes to a public address to find its own.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": folder,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "CUDA_VISIBLE_DEVICES": "0,1",
            "PYTHONPATH": os.pathsep.join([str(HERE), *map(os.path.abspath, sys.path)]),
            "TOY_FOLDER": folder,
        }
        command = [sys.executable, "-c", HEAD, folder]
        with subprocess.Popen(
            command, env=os.environ | settings, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as head:
            address = head.stdout.readline().decode().strip()
            assert address.startswith("127.0.0.1:")
            yield Path(folder), functools.partial(sweep, address, settings)


def sweep(address, settings, *flags):
    command = [sys.executable, "-c", DRIVER, "sweep", "--ray", address, "--json", *flags]
    result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout), result.stderr


@pytest.fixture
def recorded(cluster, store):
    recording, problems = Recording("toy_op:SOUND", CARD, "any"), [Problem(6400, family) for family in range(5)]
    run_sweep(store, problems, exhaustive=True)
    for problem in problems:
        recording.add(problem, store.measurements(problem=problem._asdict()))
    recording.save(cluster[0] / "toy.jsonl")
    store.remove([*store.measurements(), *store.winners()])
    return cluster


def test_problems_are_spread_over_the_gpus_and_survive_a_lost_worker(recorded, store):
    folder, sweep = recorded
    rows, errors = sweep("--op", "toy_op:SOUND")
    assert [(row["state"], row["config"], row["device"]) for row in rows] == [("tuned", BEST, CARD.device.label)] * 5
    assert len(store.winners()) == 5
    assert {path.name for path in folder.glob("gpu?")} == {"gpu0", "gpu1"}
    assert "a worker was lost" in errors


def test_a_cluster_without_the_architecture_compiles_for_it(recorded, store):
    decode = ["--phase", "decode", "--head-dim", "64", "--seqlen", "1k", "--heads", "4/2", "--kv-quant", "q8_0"]
    (row,), errors = recorded[1]("--gpu", "sm80", "--trials", "1", *decode)
    assert (row["state"], row["latency_us"]) == ("tuned", None)
    assert "nothing was timed" in errors
    assert store.winners(arch="sm80")[0].registers > 0
