"""Sweeps on made-up timings, beside a made-up vLLM that has a heuristic and one shipped file."""

import asyncio
import json
import math

import pytest

from autotune import UnsupportedError
from autotune.devices import Gpu
from autotune.lookup import staleness
from autotune.lookup.answers import target_of
from autotune.ops.vllm_moe import installed
from autotune.ops.vllm_moe.op import VLLM_MOE
from autotune.ops.vllm_moe.space import KEYS, SMALLEST
from autotune.tuning.backend import Outcome
from autotune.tuning.lane import Binaries, Lane
from autotune.tuning.sweep import Sweep
from autotune.tuning.timing import Timing
from autotune_db import Store
from autotune_kernels.op import Resources
from tests.ops.vllm_moe.factories import problem_of
from tests.store.factories import H100, H100_PCIE, RTX_3060

# Neither is in the space.
HEURISTIC, SHIPPED = SMALLEST | {"GROUP_SIZE_M": 7}, SMALLEST | {"GROUP_SIZE_M": 9}
SOURCE = f"""
import a_module_that_is_not_there
def fused_moe_kernel(): pass
def invoke_fused_moe_triton_kernel(): pass
def _prepare_expert_assignment(): pass
def get_default_config(M, E, N, K, topk, dtype, block_shape=None) -> Unknown:
    return {HEURISTIC | {"SPLIT_K": 1}}
"""


class Card:
    width = 2

    def __init__(self, latency_us):
        self._latency_us = latency_us

    async def compile(self, problem, config):
        return Outcome(resources=Resources(1024, 64, 0))

    async def fingerprint(self, problem, config):
        return ""

    async def screen(self, problem, candidate, best_us):
        return Outcome(timing=Timing(self._latency_us(candidate.config)))

    async def vet(self, problem, candidate):
        return Outcome()

    async def race(self, problem, candidates):
        return [await self.screen(problem, candidate, math.inf) for candidate in candidates]


@pytest.fixture
def source(tmp_path, monkeypatch):
    (file := tmp_path / "fused_moe.py").write_text(SOURCE)
    (tmp_path / "configs").mkdir()
    entries = {"triton_version": "3.6.0", "4": SHIPPED, "4096": SMALLEST}
    (tmp_path / "configs" / "E=16,N=256,device_name=NVIDIA_H100_80GB_HBM3.json").write_text(json.dumps(entries))
    monkeypatch.setattr(installed, "source_file", lambda: file)
    return file


@pytest.fixture
def winner_on(source, isolated_database):
    def sweep(device, latency_us, **changes):
        card, problem, store = Card(latency_us), problem_of(**changes), Store(isolated_database, writable=True)
        run = Sweep(VLLM_MOE, Gpu(device, target_of(device)), store, [Lane(Binaries(card), card)], {problem: 1.0})
        asyncio.run(run.run())
        return run.results[problem].winner

    return sweep


@pytest.mark.parametrize(("device", "own"), [(H100, SHIPPED), (H100_PCIE, HEURISTIC)])
def test_vllms_own_choice_stays_unless_it_is_clearly_beaten(winner_on, device, own):
    assert winner_on(device, lambda config: 100.0 if config == own else 99.0).config == own


def test_the_search_goes_far_from_vllms_choice(winner_on):
    best = dict(zip(KEYS, (64, 128, 128, 16, 8, 4), strict=True))
    winner = winner_on(H100, lambda config: 100 + sum(5 * abs(math.log2(config[k] / best[k])) for k in KEYS))
    assert winner.trials >= 24
    assert winner.latency_us < 106
    assert winner.default_latency_us > 135


def test_a_change_to_the_kernel_makes_winners_stale_and_a_comment_does_not(winner_on, source):
    winner = winner_on(H100, lambda config: 100.0)
    for edit, is_stale in (("pass  # why", False), ("return", True)):
        source.write_text(SOURCE.replace("pass", edit, 1))
        installed._functions.cache_clear()
        installed.source_hash.cache_clear()
        assert bool(staleness(VLLM_MOE, winner)) == is_stale


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("def fused_moe_kernel", "def other", "has no fused_moe_kernel"), ("return {", "return new | {", "cannot be run")],
)
def test_a_vllm_that_is_laid_out_otherwise_is_refused(winner_on, source, old, new, cause):
    source.write_text(SOURCE.replace(old, new))
    with pytest.raises(UnsupportedError, match=cause):
        winner_on(H100, lambda config: 100.0)


def test_fp8_is_refused_on_a_card_without_it(winner_on):
    with pytest.raises(UnsupportedError, match="no fp8 on sm86"):
        winner_on(RTX_3060, lambda config: 100.0, dtype="fp8")
