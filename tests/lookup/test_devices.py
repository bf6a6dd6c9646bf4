import ctypes
import importlib.util
import json
import subprocess
from pathlib import Path

import pytest

import autotune
from autotune import devices
from autotune.devices import local_gpu, local_gpus, select_gpu, select_gpus
from autotune_db import Store
from autotune_kernels.errors import InvalidInputError, UnsupportedError
from autotune_kernels.runtime.targets import Target
from tests.store.factories import DECODE, DECODE_FLAGS, H100, H100_SLICE, RTX_3060, SM86, attention_winner


@pytest.fixture(scope="module")
def fake_driver(tmp_path_factory):
    triton = importlib.util.find_spec("triton") or pytest.skip("needs the cuda.h that comes with Triton")
    headers = Path(triton.origin).parent / "backends" / "nvidia" / "include"
    library = tmp_path_factory.mktemp("driver") / "fake.so"
    source = Path(__file__).with_name("fake_cuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-Bsymbolic", f"-I{headers}", source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.fixture
def cards(fake_driver, monkeypatch):
    """Makes the first so many of fake_cuda.c's cards visible."""

    def install(count):
        monkeypatch.setenv("FAKE_CARDS", str(count))
        monkeypatch.delenv("TRITON_OVERRIDE_ARCH", raising=False)
        monkeypatch.setattr(devices, "_load_driver", lambda: fake_driver)
        devices._driver_cards.cache_clear()

    yield install
    devices._driver_cards.cache_clear()


def test_cards_are_read_from_the_driver(cards):
    cards(4)
    _, h100, rtx, mig = local_gpus()
    assert (h100.device, rtx.device, mig.device) == (H100, RTX_3060, H100_SLICE)
    assert (h100.index, h100.target) == (1, Target(90, 232_448, 132))
    assert (h100.uuid, mig.uuid[:8]) == ("GPU-01010101-0101-0101-0101-010101010101", "MIG-0303")


@pytest.mark.parametrize(
    ("spec", "indices"),
    [(None, [1]), ("all", [1, 2, 3]), (2, [2]), ("cuda:3", [3]), ("sm90", [1]), (" SM_86", [2]), ("sm89", [None])],
)
def test_what_gpu_means(cards, spec, indices):
    cards(4)
    assert [gpu.index for gpu in select_gpus(spec)] == indices


@pytest.mark.parametrize(
    ("count", "spec", "error", "cause"),
    [
        (0, None, InvalidInputError, "--gpu sm86"),
        (0, "0", InvalidInputError, "found: none"),
        (2, "2", InvalidInputError, "H100"),
        (2, "-1", InvalidInputError, "unknown GPU"),
        (2, "rtx9999", InvalidInputError, "sm86"),
        (2, "RTX 2080 Ti", UnsupportedError, "is sm75"),
        (2, "T4", UnsupportedError, "Tesla T4 is sm75"),
        (2, "all", InvalidInputError, "one GPU"),
        (1, None, UnsupportedError, "Tesla T4 is sm75"),
        (2, "0", UnsupportedError, "sm80 or later"),
    ],
)
def test_a_gpu_that_cannot_be_had(cards, count, spec, error, cause):
    cards(count)
    with pytest.raises(error, match=cause):
        select_gpu(spec)


@pytest.mark.parametrize(
    ("count", "name", "index", "arch", "gib"),
    [
        (4, "RTX 3060", 2, "sm86", 12),
        (4, "h100", 1, "sm90", 11),
        (4, "H100 MIG", 3, "sm90", 13),
        (4, "RTX 3060 Ti", 2, "sm86", 8),
        (4, "sm90", 1, "sm90", 11),
        (0, "rtx3060", None, "sm86", 12),
        (0, "3060", None, "sm86", 12),
        (0, "NVIDIA GeForce RTX 3060 Laptop GPU", None, "sm86", None),
        (0, "RTX 4060Ti 16 GB", None, "sm89", 16),
        (0, "NVIDIA A100-SXM4-40GB", None, "sm80", 40),
        (0, "a100", None, "sm80", None),
        (0, "A10G", None, "sm86", 24),
        (0, "RTX A6000", None, "sm86", 48),
        (0, "RTX 6000 Ada Generation", None, "sm89", 48),
        (0, "RTX PRO 6000 Blackwell", None, "sm120", 96),
        (0, "sm86", None, "sm86", None),
    ],
)
def test_a_card_is_found_by_its_name(cards, count, name, index, arch, gib):
    cards(count)
    gpu, memory = select_gpu(name), devices.card_memory(name)
    assert (gpu.index, gpu.target.arch, memory and memory[1] / 2**30) == (index, arch, gib)


def test_a_query_for_a_card_that_is_not_here_gets_that_cards_results(cards, cli):
    cards(0)
    Store(writable=True).add([attention_winner(RTX_3060), attention_winner(H100)])

    def served(name, *flags):
        return [(row["source"], row["device"]) for row in json.loads(cli("query", "--gpu", name, *flags, "--json"))]

    assert served("rtx 3060", *DECODE_FLAGS) == served("RTX 3060") == [("measured", RTX_3060.label)]
    assert served("RTX 3090", *DECODE_FLAGS) == [("borrowed", RTX_3060.label)]


def test_best_config_without_a_card_names_its_own_argument(cards):
    cards(0)
    with pytest.raises(InvalidInputError, match='gpu="sm86"'):
        autotune.best_config(**DECODE)


def test_an_architecture_without_a_card_is_compile_only(cards):
    cards(0)
    gpu = select_gpu("sm86")
    assert (gpu.device, gpu.is_local, gpu.device.is_card) == (SM86, False, False)


def test_the_library_and_the_command_line_see_the_same_card(cards, cli):
    cards(3)
    Store(writable=True).add([attention_winner(RTX_3060), attention_winner(H100, nth=1)])
    rows = json.loads(cli("query", "--gpu", "all", *DECODE_FLAGS, "--json"))
    choices = [autotune.best_config(**DECODE), autotune.best_config(gpu="sm86", **DECODE)]

    assert [(row["source"], row["config"]) for row in rows] == [("measured", choice.config) for choice in choices]
    assert [row["device"] for row in json.loads(cli("query", "--gpu", "2", "--json"))] == [RTX_3060.label]


def test_timings_under_an_override_belong_to_neither_architecture(cards, monkeypatch):
    cards(2)
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm86")
    gpu = local_gpu(1)
    assert gpu.target == Target(86, 101_376, 132)
    assert select_gpu("sm86") == gpu
    Store(writable=True).add([attention_winner(gpu.device), attention_winner(SM86, nth=1, problem={"batch": 1024})])
    assert autotune.best_config(**DECODE).source == "measured"
    assert autotune.best_config(**DECODE, batch=1024).source == "compiled"

    monkeypatch.delenv("TRITON_OVERRIDE_ARCH")
    assert {autotune.best_config(gpu=arch, **DECODE).source for arch in ("sm86", "sm90")} == {"default"}


@pytest.mark.gpu
def test_the_driver_and_torch_agree(monkeypatch):
    import torch

    monkeypatch.delenv("TRITON_OVERRIDE_ARCH", raising=False)
    assert len(local_gpus()) == torch.cuda.device_count()
    for gpu in local_gpus():
        card = torch.cuda.get_device_properties(gpu.index)
        capability = 10 * card.major + card.minor
        bandwidth = 250 * card.memory_clock_rate * card.memory_bus_width
        assert gpu.target == Target(
            capability, card.shared_memory_per_block_optin, card.multi_processor_count, bandwidth
        )
        assert devices.card_memory(str(gpu.index)) == (card.name, card.total_memory)
        assert (gpu.device.name, gpu.uuid[4:]) == (card.name, str(card.uuid))
