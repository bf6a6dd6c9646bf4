import dataclasses
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import Engine, event

import autotune
from autotune import lookup
from autotune.devices import Gpu
from autotune.lookup.answers import target_of
from autotune.ops import load_op
from autotune_db import Store, Toolchain, codec
from autotune_db.files import write_export
from autotune_sweeps import load_workload
from tests.store.factories import (
    DECODE,
    H100,
    H100_PCIE,
    H100_SLICE,
    RTX_3060,
    RTX_3060_LAPTOP,
    SM86,
    attention_winner,
    day,
)

OP = load_op("attention")


def choices(device=RTX_3060, **changes):
    return lookup.choices(OP, OP.problem_from_json(DECODE | changes), Gpu(device, target_of(device)))


def first(device=RTX_3060, **changes):
    return next(choices(device, **changes))


def keep(*winners):
    Store(writable=True).add(winners)
    lookup.reload()
    return winners


def aged(winner, **changes):
    return dataclasses.replace(winner, toolchain=dataclasses.replace(winner.toolchain, **changes))


@pytest.fixture
def ship(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_TABLES", str(tmp_path))
    return lambda *winners: write_export(tmp_path / "sm86.jsonl", winners)


def test_the_five_tiers_in_order():
    winners = keep(
        attention_winner(RTX_3060, nth=0),
        attention_winner(RTX_3060, nth=1, problem={"seqlen": 8192}),
        attention_winner(RTX_3060, nth=2, problem={"seqlen": 1024}),
        attention_winner(RTX_3060_LAPTOP, nth=3),
        attention_winner(RTX_3060_LAPTOP, nth=4, problem={"seqlen": 8192}),
        attention_winner(SM86, nth=5),
        attention_winner(SM86, nth=6, problem={"seqlen": 8192}),
    )
    found = list(choices())
    defaults = list(OP.default_configs(OP.problem_from_json(DECODE), target_of(RTX_3060)))

    assert [choice.config for choice in found] == [winner.config for winner in winners] + defaults
    assert [(choice.source, choice.latency_us) for choice in found[:8]] == [
        ("measured", 10.0),
        ("nearest", None),
        ("nearest", None),
        ("borrowed", 10.0),
        ("borrowed", None),
        ("compiled", None),
        ("compiled", None),
        ("default", None),
    ]
    assert "s8192 q8_0, 1.0 doublings away, took 10.0 µs on NVIDIA GeForce RTX 3060" in found[1].reason
    assert not any(choice.stale for choice in found)


def test_a_config_is_offered_once():
    keep(attention_winner(), attention_winner(problem={"seqlen": 8192}), attention_winner(SM86))
    assert [choice.source for choice in itertools.islice(choices(), 2)] == ["measured", "default"]


def test_cards_are_kept_apart_and_borrow_within_an_architecture_only():
    cards = (H100, H100_PCIE, H100_SLICE, RTX_3060, RTX_3060_LAPTOP)
    configs = [attention_winner(nth=nth).config for nth in range(len(cards))]  # from one space, so that they differ
    winners = keep(*(attention_winner(card, config=configs[n], latency_us=1.0 + n) for n, card in enumerate(cards)))
    for winner in winners:
        assert (first(winner.device).source, first(winner.device).latency_us) == ("measured", winner.latency_us)

    h100_nvl = dataclasses.replace(H100, name="NVIDIA H100 NVL", multiprocessors=120)
    assert [c.latency_us for c in choices(h100_nvl) if c.source == "borrowed"] == [2.0, 1.0, 3.0]  # most alike first
    assert first(dataclasses.replace(RTX_3060, arch="sm89", name="NVIDIA GeForce RTX 4060")).source == "default"


@pytest.mark.parametrize(
    ("change", "why"), [({"triton": "3.0.0"}, "Triton 3.0.0"), ({"source": "edited"}, "kernel has changed")]
)
def test_a_winner_of_another_toolchain_is_stale_and_still_served(change, why):
    (winner,) = keep(aged(attention_winner(), **change))
    assert (first().source, first().stale, first().config) == ("measured", True, winner.config)
    assert why in first().reason


def test_without_triton_only_the_source_can_be_stale(monkeypatch):
    keep(attention_winner(), aged(attention_winner(problem={"batch": 2}), source="edited"))
    monkeypatch.setattr("autotune.lookup.toolchain.triton_version", lambda: "")
    assert (first().stale, first(batch=2).stale) == (False, True)


def test_within_a_tier_fresh_beats_stale_and_then_own_beats_shipped(ship):
    own, shipped = attention_winner(nth=0), attention_winner(nth=1, date=day(5))
    own_stale, shipped_stale = (aged(attention_winner(nth=n, date=day(5 + n)), triton="3.0.0") for n in (2, 3))
    fresh_neighbour = attention_winner(nth=4, problem={"seqlen": 8192})
    ship(shipped, shipped_stale)
    keep(own, own_stale, fresh_neighbour)

    found = list(itertools.islice(choices(), 5))
    assert [c.config for c in found] == [w.config for w in (own, shipped, own_stale, shipped_stale, fresh_neighbour)]
    assert ["shipped" in choice.reason for choice in found] == [False, True, False, True, False]


def test_shipped_tables_serve_an_empty_database_without_a_warning(ship, isolated_database, recwarn):
    ship(aged(attention_winner(SM86), triton="3.0.0"))
    choice = autotune.best_config(gpu="sm86", **DECODE)
    assert (choice.source, choice.stale, choice.latency_us) == ("compiled", True, None)
    assert not recwarn
    assert not isolated_database.exists()


def test_a_damaged_table_costs_a_warning(ship, tmp_path):
    (tmp_path / "sm86.jsonl").write_text("?")
    keep(attention_winner())
    with pytest.warns(RuntimeWarning, match=r"sm86\.jsonl"):
        assert first().source == "measured"


def test_what_is_unsafe_or_foreign_is_never_offered():
    good = attention_winner()
    sized = [attention_winner(problem={"seqlen": 4096 + n}) for n in range(1, 7)]
    changes = [
        {"config": {**good.config, "warps": 4096}},
        {"config": {**good.config, "added_later": 1}},
        {"config": {"variant": "__import__('os')"}},
        {"shared_memory": RTX_3060.shared_memory + 1},
        {"problem": {**good.problem, "added_later": True}},
        {"problem": {**good.problem, "dtype": "fp16"}},  # filed under a kind that is not its own
    ]
    keep(*(dataclasses.replace(winner, **change) for winner, change in zip(sized, changes, strict=True)))
    assert {choice.source for choice in choices()} == {"default"}
    assert {choice.source for choice in choices(seqlen=4097)} == {"default"}


@pytest.mark.parametrize(
    ("changes", "source"),
    [
        ({"batch": 32}, "nearest"),
        ({"batch": 64}, "default"),
        ({"kv_quant": "q4_0"}, "default"),
        ({"dtype": "fp16"}, "default"),
        ({"window": (1023, 0)}, "default"),
    ],
)
def test_nearest_stays_within_its_kind_and_its_distance(changes, source):
    keep(attention_winner())
    assert first(**changes).source == source


def test_compiled_reaches_only_sizes_that_share_its_binary():
    keep(attention_winner(SM86))
    assert first(seqlen=5000).source == first(seqlen=1000).source == "compiled"
    assert (first(seqlen=5000, batch=2).source, first(heads=32).source) == ("default", "default")


def test_the_gemma_preset_serves_a_whole_conversation():
    target = target_of(RTX_3060)
    tuned = [(problem, OP.default_configs(problem, target)[0]) for problem in load_workload(["gemma3-12b"]).problems]
    keep(
        *(
            dataclasses.replace(attention_winner(), kind=OP.kind(p), problem=OP.problem_to_json(p), config=config)
            for p, config in tuned
        )
    )
    lengths = [1, 2, 31, 32, 100, 513, 2048, 11_111, 65_536, 131_072]
    for window, seqlen, q_len in itertools.product((None, (1023, 0)), lengths, [1, *lengths[5:]]):
        if q_len <= seqlen:
            choice = first(phase=None, window=window, seqlen=seqlen, q_len=q_len)
            assert choice.source in ("measured", "nearest"), (window, seqlen, q_len)


@pytest.mark.parametrize("device", [RTX_3060, H100], ids=lambda device: device.arch)
def test_no_rule_overrules_a_neighbour_however_slow_it_looks(device):
    shape = {"batch": 32, "seqlen": 2048, "head_dim": 128, "kv_quant": "none"}
    tile = {"variant": "portable", "block_m": 4, "block_n": 16, "warps": 1, "stages": 1, "splits_per_sm": 1}
    config = tile | {"unmasked_loop": False, "staged": False, "stream_k": False}
    keep(attention_winner(device, problem=shape, config=config))
    for batch, seqlen in itertools.product((8, 16, 17, 31, 33, 45, 128), (500, 1499, 1500, 7001)):
        choice = first(device, **shape | {"batch": batch, "seqlen": seqlen})
        assert (choice.source, choice.config) == ("nearest", config)


def test_the_database_is_read_once_until_a_reload(store, location, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_DB", location)
    store.add([attention_winner(), attention_winner(problem={"kv_quant": "q4_0"})])
    assert first().source == "measured"
    store.add([attention_winner(problem={"batch": 2})])

    def no_sql(*_):
        pytest.fail("SQL after the first lookup")

    event.listen(Engine, "before_cursor_execute", no_sql)
    try:
        assert (first(kv_quant="q4_0").source, first(batch=2).source) == ("measured", "nearest")
    finally:
        event.remove(Engine, "before_cursor_execute", no_sql)
    lookup.reload()
    assert first(batch=2).source == "measured"


def test_a_measured_problem_decodes_no_other_winner(monkeypatch):
    keep(*(attention_winner(problem={"seqlen": 4096 + n}) for n in range(50)))
    decoded, decode = [], codec.from_row
    monkeypatch.setattr(codec, "from_row", lambda *row: decoded.append(row) or decode(*row))
    assert first().source == "measured"
    assert len(decoded) == 1


def test_a_caller_cannot_spoil_the_next_answer():
    (winner,) = keep(attention_winner())
    first(batch=2).config.clear()
    assert first(batch=2).config == winner.config


def test_threads_look_up_during_reloads():
    (winner,) = keep(attention_winner(toolchain=Toolchain("3.0.0", "old")))

    def work(number):
        if number % 4 == 0:
            lookup.reload()
        return first(batch=1 + number % 3).config

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(64))) == [winner.config] * 64


def test_best_config_names_a_bad_field():
    with pytest.raises(autotune.InvalidInputError, match="sequence_length"):
        autotune.best_config(gpu="sm86", head_dim=64, sequence_length=5)


def test_a_kind_with_nothing_stored_is_searched_for_once(monkeypatch):
    keep(attention_winner(RTX_3060))
    assert first(head_dim=32).source == "default"
    with monkeypatch.context() as patch:
        patch.setattr("autotune_db.Snapshot.winners", None)
        assert first(head_dim=32, seqlen=77).source == "default"
    assert first().source == "measured"


def test_a_neighbour_is_decoded_once_and_for_its_own_card_alone(monkeypatch):
    keep(attention_winner(RTX_3060))
    assert first(seqlen=3000).source == "nearest"
    assert first(RTX_3060_LAPTOP, seqlen=3000).source == "borrowed"
    monkeypatch.setattr(codec, "from_row", None)
    assert first(seqlen=3001).source == "nearest"
