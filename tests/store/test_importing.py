"""No import leaves a problem served worse."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

import autotune
from autotune import lookup
from autotune.devices import Gpu
from autotune.lookup.answers import target_of
from autotune.ops import load_op
from autotune.tuning.ledger import Ledger
from autotune_db import Store, Winner
from autotune_db.files import write_export
from tests.cli.test_db import TOY_OP
from tests.store.factories import DECODE, RTX_3060, SM86, attention_winner, day, winner
from tests.tuning import toy_op

CARD = Gpu(RTX_3060, target_of(RTX_3060))
AHEAD = datetime.now(UTC) + timedelta(days=3650)

WORSE = {
    "slower": lambda rival, good: replace(rival, latency_us=20.0),
    "slower with the same config": lambda rival, good: replace(good, latency_us=20.0, date=rival.date),
    "of another kernel": lambda rival, good: replace(rival, toolchain=replace(rival.toolchain, source="other")),
    "of another Triton": lambda rival, good: replace(rival, toolchain=replace(rival.toolchain, triton="3.0.0")),
    "outside the space": lambda rival, good: replace(rival, config=rival.config | {"unknown": 1}),
    "too large for the card": lambda rival, good: replace(rival, shared_memory=2**20),
    "slower and ten years ahead": lambda rival, good: replace(rival, latency_us=20.0, date=AHEAD),
}


@pytest.fixture
def bring(cli, tmp_path):
    def import_each(*winners, db=None):
        for each in winners:
            write_export(tmp_path / "results.jsonl", [each])
            cli("db", "import", tmp_path / "results.jsonl", *(("--db", db) if db else ()))
        lookup.reload()

    return import_each


@pytest.mark.parametrize("name", WORSE)
def test_a_later_and_worse_winner_is_never_used_whatever_the_order(cli, bring, tmp_path, name):
    good = attention_winner()
    worse = WORSE[name](attention_winner(nth=1, latency_us=5.0, date=day(9)), good)
    bring(good, worse)
    bring(worse, good, worse, db=tmp_path / "other.db")

    served = autotune.best_config(gpu="sm86", **DECODE)
    assert (served.config, served.latency_us, served.stale) == (good.config, 10.0, False)
    assert autotune.best_config(gpu="sm86", **DECODE | {"seqlen": 8192}).config == good.config
    assert [(row["config"], row["latency_us"]) for row in json.loads(cli("query", "--json"))] == [(good.config, 10.0)]
    assert cli("db", "export", "-") == cli("db", "export", "-", "--db", tmp_path / "other.db")


def test_a_sweep_starts_from_the_winner_that_is_served(bring):
    bring(good := attention_winner(), attention_winner(nth=1, latency_us=20.0, date=day(9)))
    op = load_op("attention")
    assert Ledger(Store(), op, CARD, op.problem_from_json(DECODE)).winner == good


@pytest.mark.parametrize("name", WORSE)
def test_nor_of_an_op_that_the_import_knows_nothing_of(bring, name):
    op = load_op(TOY_OP)
    problem = toy_op.Problem(6400)
    identity = {"op": op.name, "kind": op.kind(problem), "problem": op.problem_to_json(problem), "device": RTX_3060}
    good, rival = (
        winner(**identity, config=config, toolchain=lookup.toolchain_of(op, config))
        for config in op.space(problem, CARD.target)[:2]
    )
    bring(good, WORSE[name](replace(rival, latency_us=5.0, date=day(9)), good))
    served = next(lookup.choices(op, problem, CARD))
    assert (served.source, served.config, served.latency_us) == ("measured", good.config, 10.0)


def test_untimed_winners_go_by_their_estimate(bring):
    bring(good := attention_winner(SM86, estimate=1.0), attention_winner(SM86, nth=1, estimate=2.0, date=day(9)))
    assert autotune.best_config(gpu="sm86", **DECODE).config == good.config


def test_a_winner_from_ten_years_ahead_blocks_no_retune(bring):
    retuned = Winner.of(attention_winner(nth=1, latency_us=9.0))
    bring(attention_winner(date=AHEAD), retuned)
    assert autotune.best_config(gpu="sm86", **DECODE).config == retuned.config


def test_a_fresh_winner_takes_over_from_a_faster_stale_one(bring):
    fresh = attention_winner(nth=1, latency_us=20.0)
    bring(attention_winner(toolchain=replace(fresh.toolchain, source="other"), date=day(9)), fresh)
    assert autotune.best_config(gpu="sm86", **DECODE).config == fresh.config


@pytest.mark.parametrize("triton", [lookup.triton_version(), "3.0.0"], ids=["fresh", "stale"])
@pytest.mark.parametrize(
    ("latency_us", "default_latency_us", "wins"),
    [(20.0, None, False), (14.0, 15.0, False), (9.0, 15.0, True), (12.0, 20.0, True)],
    ids=["slower", "slower and less gain", "faster", "on a throttled card"],
)
def test_an_import_displaces_a_shipped_winner_only_if_it_is_better(
    bring, tmp_path, monkeypatch, triton, latency_us, default_latency_us, wins
):
    shipped, imported = (
        replace(each, toolchain=replace(each.toolchain, triton=triton))
        for each in (
            attention_winner(default_latency_us=15.0),
            attention_winner(nth=1, latency_us=latency_us, default_latency_us=default_latency_us, date=day(9)),
        )
    )
    monkeypatch.setenv("AUTOTUNE_TABLES", str(tmp_path))
    write_export(tmp_path / "sm86.jsonl", [shipped])
    bring(imported)
    op = load_op("attention")
    for seqlen in (4096, 8192):
        served = next(lookup.choices(op, op.problem_from_json(DECODE | {"seqlen": seqlen}), CARD))
        assert served.config == (imported if wins else shipped).config
