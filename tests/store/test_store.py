import dataclasses
import itertools
import math
from datetime import UTC, datetime, timedelta

import pytest

from autotune_db import Changes, Holding, Merged, Store, StoreError, Toolchain, Winner
from tests.store.conftest import execute
from tests.store.factories import H100, H100_PCIE, RTX_3060, SM86, day, measurement, winner


def test_records_come_back_as_they_went_in(store, location):
    best = measurement(spread=0.01, error=1e-3, estimate=2.5, shared_memory=1024, registers=96, spill_bytes=0)
    failed = measurement(tile=32, status="crashed", message="'; DROP TABLE x; --\n\0 é \udc80", latency_us=None)
    chosen = Winner.of(best, default_latency_us=15.0, trials=2)
    store.add([best, failed])
    store.set_winner(chosen)

    reader = Store(location)
    assert sorted(reader.measurements(), key=lambda m: m.config["tile"]) == [best, failed]
    assert reader.winners() == [chosen]
    assert reader.winners()[0].gain == 1.5


def test_reading_creates_nothing(location, tmp_path):
    reader = Store(location)
    assert (reader.exists, reader.winners(), reader.holdings()) == (False, [], [])
    assert not Store(location).exists
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(StoreError, match="read-only"):
        reader.add([winner()])


def test_filters(store):
    others = {
        "op": winner(op="other"),
        "kind": winner(kind={}),
        "problem": winner(size=2),
        "device": winner(device=H100_PCIE),
    }
    store.add([winner(), winner(device=RTX_3060), *others.values()])
    key = {"op": "toy", "kind": {"dtype": "bf16"}, "problem": {"size": 1, "dtype": "bf16"}, "device": H100}

    assert store.winners(**key) == [winner()]
    assert store.winners(arch="sm86") == [winner(device=RTX_3060)]
    assert store.winners(kind={}) == [others["kind"]]
    for name, other in others.items():
        found = store.winners(**key | {name: None}, arch="sm90")
        assert len(found) == 2
        assert other in found


def test_a_winner_is_replaced_within_a_triton_version_and_kept_across_them(store):
    edited = winner(tile=32, toolchain=Toolchain("3.6.0", "edited"), date=day(1))
    upgraded = winner(tile=64, toolchain=Toolchain("3.7.0", "edited"), date=day(2))
    for each in (winner(date=day(9)), edited, upgraded):  # a clock that ran ahead must not pin a winner
        store.set_winner(each)
    assert store.winners() == [upgraded, edited]


def test_an_infinite_error_is_stored_as_unknown(store):
    store.add([measurement(status="wrong", error=math.inf)])
    assert store.measurements() == [measurement(status="wrong")]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (winner(device=SM86, latency_us=3.0), "latency_us"),
        (winner(latency_us=None), "timed"),
        (winner(latency_us=math.nan), "latency_us"),
        (winner(status="crashed"), "status"),
        (winner(config={"tile": [1]}), "flat"),
        (winner(problem={"text": "x" * 3000}), "bytes"),
    ],
)
def test_a_bad_record_stops_its_whole_batch(store, record, cause):
    with pytest.raises(StoreError, match=cause):
        store.add([winner(size=2), record])
    assert store.winners() == []


def test_a_merge_keeps_the_better_record_of_each_config_and_says_what_changed(store):
    store.add([winner(1), winner(2, date=day(1)), measurement(1, date=day(1)), measurement(2, date=day(1))])
    faster, later = winner(2, latency_us=9.0), measurement(2, latency_us=11.0, date=day(2))
    incoming = [winner(1, latency_us=11.0, date=day(2)), faster, winner(3), measurement(1), later]

    assert store.merge(incoming) == Merged(Changes(added=1, replaced=1, unchanged=1), Changes(replaced=1, unchanged=1))
    assert store.merge(incoming) == Merged(Changes(unchanged=3), Changes(unchanged=2))
    assert list(store.contents()) == [measurement(1, date=day(1)), later, winner(1), faster, winner(3)]


def test_merges_end_alike_in_any_order(store):
    best = {"tile": 32, "latency_us": 9.0, "message": "the card was hot"}
    rivals = [{"tile": 16, "date": day(2)}, {"tile": 32, "date": day(1)}, best | {"message": ""}, best]
    for size, order in enumerate(itertools.permutations(rivals)):
        for fields in order:
            store.merge([winner(size, **fields)])
        store.merge([winner(100 + size, **fields) for fields in order])
        for each in (size, 100 + size):
            assert store.winners(problem=winner(each).problem) == [winner(each, **best), winner(each, **rivals[0])]


def test_a_record_from_the_future_gives_way_to_any_other(store):
    ahead = datetime.now(UTC) + timedelta(days=3650)
    wrong, right = [winner(date=ahead), measurement(date=ahead)], [measurement(), winner()]
    for records in (wrong, right, wrong):
        store.merge(records)
    assert list(store.contents()) == right


def test_a_sweeps_winner_replaces_all_its_rivals(store):
    store.merge([winner(tile=16), winner(tile=32, toolchain=Toolchain("3.6.0", "edited")), winner(2)])
    store.set_winner(retuned := winner(tile=64, latency_us=99.0, date=day(1)))
    assert store.winners() == [retuned, winner(2)]


def test_each_winner_comes_once_across_batches_and_no_lock_is_held_between(store, location):
    records = [winner(size, tile) for size in range(800) for tile in (16, 32, 64)]
    store.merge(records)
    listing = store.each_winner()
    first = next(listing)
    Store(location, writable=True, timeout_s=0.1).add([measurement()])
    assert [first, *listing] == records


def test_more_records_than_one_statement_takes(store):
    records = [measurement(size, tile) for size in range(400) for tile in (16, 32, 64)]
    assert store.merge(records).measurements == Changes(added=1200)
    assert store.merge(records).measurements == Changes(unchanged=1200)


def test_runners_up(store):
    second, third = measurement(tile=32, latency_us=11.0), measurement(tile=64, latency_us=12.0)
    ignored = [
        measurement(),
        measurement(tile=8, latency_us=1.0, status="wrong"),
        measurement(tile=4, latency_us=1.0, toolchain=Toolchain("3.5.0", "abc")),
        measurement(tile=2, latency_us=1.0, device=H100_PCIE),
        measurement(tile=128, latency_us=13.0),
    ]
    store.add([third, second, *ignored])
    assert store.runners_up(winner(), 2) == [second, third]


def test_untimed_runners_up_go_by_their_estimate(store):
    store.add([measurement(tile=tile, device=SM86, estimate=1 / tile) for tile in (16, 32, 64)])
    assert [m.config["tile"] for m in store.runners_up(winner(device=SM86), 5)] == [64, 32]


def test_remove_spares_what_was_replaced_meanwhile(store):
    store.add([winner(1), winner(2), measurement()])
    read = list(store.contents())
    store.set_winner(retuned := winner(2, date=day(1)))
    store.remove(read)
    assert list(store.contents()) == [retuned]


def test_without_winner(store):
    unwon = [measurement(2), measurement(device=SM86)]
    store.add([winner(toolchain=Toolchain("3.0.0", "old")), measurement(), *unwon])
    assert sorted(store.without_winner(op="toy"), key=repr) == sorted(unwon, key=repr)
    assert store.without_winner(arch="sm86") == unwon[1:]


def test_holdings(store):
    store.add([winner(1), winner(2), measurement(), measurement(device=SM86)])
    toolchain = Toolchain("3.6.0", "abc")
    assert store.holdings() == [Holding("toy", SM86, toolchain, 0, 1), Holding("toy", H100, toolchain, 2, 1)]


def test_a_row_that_this_release_cannot_use_is_skipped_and_kept(store, location):
    store.add([winner(1), winner(2, 32), winner(3, 64)])
    execute(location, """UPDATE autotune_winners SET config = '[' WHERE config = '{"tile":32}'""")
    later = '{"latency_us":10.0,"watts":300}'
    execute(location, f"""UPDATE autotune_winners SET evidence = '{later}' WHERE config = '{{"tile":64}}'""")
    store.add([winner(4)])

    assert sorted(w.problem["size"] for w in store.winners()) == [1, 3, 4]
    assert (store.contents().size, len(list(store.contents()))) == (4, 3)
    snapshot, kind = store.snapshot(), winner().kind
    searched = [list(snapshot.winners("toy", kind, winner(size).problem, H100.__eq__)) for size in range(1, 6)]
    assert len(list(snapshot.problems("toy", kind))) == 4
    indexed = [list(snapshot.winners("toy", kind, winner(size).problem, H100.__eq__)) for size in range(1, 6)]
    assert searched == indexed == [[winner(1)], [], [winner(3, 64)], [winner(4)], []]
    assert execute(location, "SELECT count(*) FROM autotune_winners") == [(4,)]


def test_records_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        winner().latency_us = 1.0


def test_the_default_location(monkeypatch, tmp_path, isolated_database):
    assert Store().path == isolated_database
    monkeypatch.delenv("AUTOTUNE_DB")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert Store().path == tmp_path / "autotune" / "autotune.db"


@pytest.mark.parametrize("name", ["a b?c#d%20é.db", "new/folders/x.db"])
def test_any_file_name(tmp_path, name):
    Store(tmp_path / name, writable=True).add([winner()])
    assert (tmp_path / name).is_file()
    assert Store(tmp_path / name).winners() == [winner()]


def test_a_sqlite_url_is_its_file(tmp_path):
    Store(f"sqlite:///{tmp_path}/x.db", writable=True).add([winner()])
    assert Store(tmp_path / "x.db").winners() == [winner()]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("sqlite://", "names no file"),
        ("mysql://me:secret@/x", "no database"),
        ("postgresql://me:secret@:x/", "malformed"),
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(url, cause):
    with pytest.raises(StoreError, match=cause) as raised:
        Store(url)
    assert "secret" not in str(raised.value)
