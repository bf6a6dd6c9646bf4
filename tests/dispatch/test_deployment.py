"""The steps of docs/deployment.md: freeze, warm, and then serve with no compiler, no root and nothing writable."""

import json
import os
import tempfile
from pathlib import Path

import pytest

from autotune.cli import main
from autotune.devices import local_gpu
from autotune_db import Device, Store
from tests.store.factories import attention_winner

SHAPE = {"head_dim": 32, "heads": 2, "kv_heads": 1, "kv_quant": "q8_0"}
WORKLOAD = """
heads = "2/1"
head_dim = 32
kv_quant = "q8_0"
seqlen = 512

[[grid]]
phase = ["decode", "prefill"]
"""
START = """
import json, os, sys
import torch
import autotune

if os.environ.get("TRITON_LIBCUDA_PATH"):
    from tests.dispatch.fake_gpu import FakeGpu
    FakeGpu()
device = sys.argv[2]
"""
WARM = START + "autotune.warmup(sys.argv[1], device)"
SERVE = (
    START
    + """
import triton

# Root's own Python may be closed to other users, so what the steps below import is imported first.
import autotune.api.kvcache, autotune.api.warmup, autotune_kernels.attention.plan
autotune.best_config(gpu="sm86", phase="decode", seqlen=512, head_dim=32, heads=2, kv_heads=1, kv_quant="q8_0")
autotune.reload()
triton.runtime.cache.triton_key()
torch.randperm(2, device="meta")
torch.zeros(1, device=device)
if os.geteuid() == 0:
    os.setgid(65534)
    os.setuid(65534)

k, v = (autotune.QuantizedKV.zeros((1, 512, 1, 32), "q8_0", device) for _ in "kv")
for length, tokens in ((0, 300), (300, 1), (301, 1)):
    q, new = (torch.ones(1, tokens, heads, 32, dtype=torch.bfloat16, device=device) for heads in (2, 1))
    autotune.flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=length, causal=True)
try:
    autotune.flash_attn_with_kvcache(q, k, v, softcap=1.0)
except autotune.AutotuneError as error:
    print(json.dumps([autotune.stats(), str(error)]))
"""
)


@pytest.mark.skipif("TRITON_OVERRIDE_ARCH" in os.environ, reason="an override is for testing, and is never deployed")
def test_a_frozen_database_and_a_warmed_cache_serve_read_only(run_compiling, device, request):
    if device == "cuda":
        card, driver = local_gpu(0).device, {}
    else:
        card, driver = Device("sm86", "Fake RTX 3060", 28, 101_376), request.getfixturevalue("fake_driver")
    Store(writable=True).set_winner(attention_winner(card, problem=SHAPE | {"seqlen": 512}))

    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users
        folder = Path(name)
        (folder / "workload.toml").write_text(WORKLOAD)
        assert main(["db", "export", str(folder / "tuned.db"), "--winners-only"]) == 0
        image = {"AUTOTUNE_DB": str(folder / "tuned.db"), "TRITON_CACHE_DIR": str(folder / "triton"), **driver}
        run_compiling("-c", WARM, folder / "workload.toml", device, **image)

        files = sorted([folder, *folder.rglob("*")])
        for path in files:
            path.chmod(0o555 if path.is_dir() else 0o444)
        image |= {"CC": "false", "HOME": os.devnull, "AUTOTUNE_TABLES": str(folder / "no-tables")}
        output = run_compiling("-W", "error::RuntimeWarning", "-c", SERVE, folder / "workload.toml", device, **image)
        assert sorted([folder, *folder.rglob("*")]) == files

    stats, refusal = json.loads(output)
    assert (stats["measured"], stats["default"]) == (2, 1)
    assert "warm the cache with this call" in refusal
