"""Real engines with vLLM's default compiling and CUDA graphs. They need vLLM installed."""

import pytest
import torch

from autotune.integrations.vllm.cache_dtypes import CACHE_DTYPES
from tests.integrations import serving
from tests.integrations.features import GPU_FEATURES, MLA_FEATURES, relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("vllm_environment")]

_CLOSE_TO_16_BITS = [
    name for name, each in GPU_FEATURES.items() if {*CACHE_DTYPES[each.kv_cache_dtype]} <= {"none", "q8_0"}
]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A feature's folder, model and run, made once."""
    runs = {}

    def serve(name):
        if name not in runs:
            folder = tmp_path_factory.mktemp(name)
            runs[name] = folder, GPU_FEATURES[name].save(folder), GPU_FEATURES[name].run(folder, {})
        return runs[name]

    return serve


@pytest.mark.parametrize("name", GPU_FEATURES)
def test_against_transformers(name, served):
    _, model, run = served(name)
    GPU_FEATURES[name].assert_matches_transformers(model, run)
    assert run.late_compiles == []


@pytest.mark.parametrize("name", _CLOSE_TO_16_BITS)
def test_against_flash_attention(name, served):
    feature, (folder, _, ours) = GPU_FEATURES[name], served(name)
    backend = None if name in MLA_FEATURES else "FLASH_ATTN"  # vLLM's choice for MLA depends on the card
    options = {"attention_backend": backend, "kv_cache_dtype": "auto"} | ({} if backend else {"block_size": 64})
    theirs = feature.run(folder, options | feature.peer_options)
    for index, rows in enumerate(zip(ours.values, theirs.values, strict=True)):
        comparable = len(rows[0])
        if ours.answers:  # after a near tie, they answer different texts
            pairs = enumerate(zip(ours.answers[index], theirs.answers[index], strict=True))
            comparable = next((place + 1 for place, (a, b) in pairs if a != b), comparable)
        assert relative_error(*(torch.tensor(each[:comparable]) for each in rows)) < feature.tolerance


@pytest.mark.parametrize("tp", [1, 2])
def test_serving(tp, tmp_path):
    if torch.cuda.device_count() < tp:
        pytest.skip(f"needs {tp} GPUs")
    serving.assert_serves(tmp_path, tp)
