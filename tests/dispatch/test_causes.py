"""What a fallback's warning says of a kernel that does not compile."""

import json

import pytest

BROKEN = """
import json, warnings
import torch, triton, triton.language as tl
import autotune
from autotune.devices import Gpu
from autotune.dispatch.preparing import first_that_launches
from autotune.lookup import Choice
from autotune_kernels.attention.op import ATTENTION
from autotune_kernels.op import Launch
from autotune_kernels.runtime.launching import compile_plan
from autotune_kernels.runtime.targets import KNOWN_TARGETS

@triton.jit
def helper(x, FAULT: tl.constexpr):
    if FAULT == "argument":
        tl.arange(0, 3)
    elif FAULT == "assertion":
        tl.static_assert(FAULT == "none")
    elif FAULT == "assembly":
        tl.store(x, tl.inline_asm_elementwise("nonsense $0;", "=r", [], tl.int32, False, 1))

@triton.jit
def kernel(x, FAULT: tl.constexpr):
    helper(x, FAULT)

def warning(fault):
    gpu, problem = Gpu.compile_only(KNOWN_TARGETS["sm86"]), ATTENTION.problem_from_json({"head_dim": 64, "seqlen": 512})
    config, x = ATTENTION.default_configs(problem, gpu.target)[0], torch.empty(1, dtype=torch.int32, device="meta")

    def load(choice):
        if choice.source == "measured":
            compile_plan([Launch(kernel, (1,), {"x": x, "FAULT": fault})], gpu.target)

    autotune.reload()
    with warnings.catch_warnings(record=True) as caught:
        choices = [Choice(config, source, False, None, "") for source in ("measured", "default")]
        first_that_launches(ATTENTION, problem, gpu, load, choices)
    return str(caught[-1].message)

print(json.dumps({fault: warning(fault) for fault in ("argument", "assertion", "assembly")}))
"""


@pytest.fixture(scope="module")
def warnings(run_compiling, tmp_path_factory):
    (script := tmp_path_factory.mktemp("causes") / "broken.py").write_text(BROKEN)
    return json.loads(run_compiling(script).splitlines()[-1])


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("argument", "ValueError: arange's range must be a power of 2, at `tl.arange(0, 3)`"),
        ("assertion", 'CompileTimeAssertionFailure, at `tl.static_assert(FAULT == "none")`'),
        ("assembly", "PTXASError: Not a name of any known instruction: 'nonsense'"),
    ],
)
def test_a_fallbacks_warning_gives_the_compilers_own_cause(warnings, fault, cause):
    assert warnings[fault].endswith(f"cannot launch here: {cause}")
