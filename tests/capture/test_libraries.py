"""fla-core and liger-kernel, as PyPI has them."""

import json
import subprocess
import sys
from pathlib import Path

from autotune_db import Store

# A subclass of Autotuner, `reset_to_zero` with index tensors, and descriptors with a `pre_hook`.
COMPILED = ("l2norm_bwd_kernel", "_moe_bwd_dW2_kernel", "_swiglu_kernel_forward_inference")


def test_their_kernels_are_tuned_recorded_and_compiled_for_sm86(tmp_path, monkeypatch, run_compiling, device):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    recording, cases = tmp_path / "launches.jsonl", Path(__file__).with_name("library_cases.py")
    command = [sys.executable, "-m", "autotune", "run", "--record", recording, "--", sys.executable, cases, device]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    (summary,) = (line for line in result.stderr.splitlines() if line.startswith("autotune: "))
    winners = Store().winners()
    assert summary.startswith(f"autotune: tuned {len(winners)} problems")
    assert {winner.op.rpartition(".")[2] for winner in winners} > {*COMPILED}

    lines = recording.read_text().splitlines()
    recording.write_text("\n".join(line for line in lines if json.loads(line)["op"].endswith(COMPILED)))
    monkeypatch.setenv("AUTOTUNE_DB", str(tmp_path / "compiled.db"))
    rows = json.loads(run_compiling("-m", "autotune", "sweep", recording, "--gpu", "sm86", "--trials", 2, "--json"))
    assert {(row["op"].rpartition(".")[2], row["state"]) for row in rows} == {(name, "tuned") for name in COMPILED}
