import json
from dataclasses import replace

import pytest

import autotune
from autotune.cli import main
from autotune.lookup import toolchain_of, triton_version
from autotune.ops import load_op
from autotune_db import Measurement, Store, Toolchain
from autotune_db.files import read_export, write_export
from tests.store.conftest import execute
from tests.store.factories import DECODE, RTX_3060, SM86, attention_winner, day, measurement, winner

TOY_OP = "tests.tuning.toy_op:SOUND"
RECORDS = [winner(), winner(device=SM86), winner(2, device=RTX_3060), measurement(), measurement(tile=32, message="é")]


def held(location=None):
    return sorted(Store(location).contents(), key=repr)


@pytest.mark.parametrize("name", ["results.jsonl", "results.db"])
def test_export_then_import_moves_everything_once(cli, location, tmp_path, name):
    Store(writable=True).add(RECORDS)
    assert "3 winners and 2 measurements" in cli("db", "export", tmp_path / name)

    assert "winners: 3 added, 0 replaced, 0 unchanged" in cli("db", "import", tmp_path / name, "--db", location)
    again = json.loads(cli("db", "import", tmp_path / name, "--db", location, "--json"))
    assert again["winners"] == {"added": 0, "replaced": 0, "unchanged": 3}
    assert held(location) == held()


def test_an_export_depends_on_content_alone_and_one_change_is_one_line(cli, store, location):
    Store(writable=True).add(RECORDS)
    for record in reversed(RECORDS):
        store.add([record])
    before = cli("db", "export", "-")
    assert cli("db", "export", "-", "--db", location) == before

    store.set_winner(winner(tile=64, date=day(1)))
    after = cli("db", "export", "-", "--db", location)
    assert sum(old != new for old, new in zip(before.splitlines(), after.splitlines(), strict=True)) == 1


def test_a_frozen_export_is_read_only_and_can_be_made_again(cli, tmp_path):
    Store(writable=True).add(RECORDS)
    cli("db", "export", tmp_path / "frozen.db")
    cli("db", "export", tmp_path / "frozen.db", "--winners-only")
    assert (tmp_path / "frozen.db").stat().st_mode & 0o777 == 0o444
    assert held(tmp_path / "frozen.db") == sorted(RECORDS[:3], key=repr)


def test_not_even_root_writes_to_a_frozen_export(cli, tmp_path):
    write_export(frozen := tmp_path / "frozen.db", [winner()])
    write_export(tmp_path / "more.jsonl", RECORDS)
    assert "read-only" in cli("db", "import", tmp_path / "more.jsonl", "--db", frozen, status=2)
    assert held(frozen) == [winner()]


def test_an_import_says_when_its_filter_leaves_nothing(capsys, tmp_path):
    write_export(tmp_path / "all.jsonl", RECORDS)
    assert main(["db", "import", str(tmp_path / "all.jsonl"), "--gpu", "sm80"]) == 0
    assert "they are for sm86, sm90" in capsys.readouterr().err


def test_import_takes_part_of_a_file(cli, tmp_path):
    write_export(tmp_path / "all.jsonl", RECORDS)
    cli("db", "import", tmp_path / "all.jsonl", "--winners-only", "--gpu", "sm90")
    assert held() == [winner()]


def test_an_export_never_replaces_a_working_database(cli, isolated_database, tmp_path):
    Store(writable=True).add(RECORDS)
    Store(tmp_path / "other.db", writable=True).add([winner(9)])
    assert "the database itself" in cli("db", "export", isolated_database, "--winners-only", status=2)
    assert "working database" in cli("db", "export", tmp_path / "other.db", status=2)
    assert (len(held()), held(tmp_path / "other.db")) == (len(RECORDS), [winner(9)])


def test_a_mistyped_database_or_gpu_does_not_empty_an_export(cli, tmp_path):
    Store(writable=True).add(RECORDS)
    write_export(export := tmp_path / "results.jsonl", RECORDS)
    assert "nothing is stored" in cli("db", "export", export, "--db", tmp_path / "typo", status=2)
    assert "would be emptied" in cli("db", "export", export, "--gpu", "sm68", status=2)
    assert len(list(read_export(export))) == len(RECORDS)


@pytest.mark.parametrize(
    ("command", "name", "cause"),
    [
        ("export", "results.jsonl.gz", "never .gz"),
        ("export", "results.csv", "never .csv"),
        ("export", "~no-such-user/results.jsonl", "no folder"),
        ("import", "~no-such-user/results.jsonl", "No such file"),
        ("export", "127.0.0.1:8642", "write http://127.0.0.1:8642"),
        ("import", "localhost:8642", "write http://localhost:8642"),
        ("export", "sqlite:///other.db", "goes after --db"),
    ],
)
def test_bad_file_names(cli, monkeypatch, tmp_path, command, name, cause):
    Store(writable=True).add(RECORDS)
    monkeypatch.chdir(tmp_path)
    assert cause in cli("db", command, name, status=2)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("command", ["import", "export"])
def test_a_database_url_in_place_of_a_file_keeps_its_password(cli, command):
    Store(writable=True).add(RECORDS)
    assert "secret" not in cli("db", command, "postgresql://me:secret@localhost/results", status=2)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: "", "not an autotune export"),
        (lambda text: "[1, 2]\n", "not an autotune export"),
        (lambda text: text.replace('"version":1', '"version":2'), "newer release"),
        (lambda text: text[:-40], "line 6"),
        (lambda text: "".join(text.splitlines(keepends=True)[:-2]), "cut short"),
        (lambda text: text + text.splitlines()[1], "follows the end mark"),
        (lambda text: text.replace("10.0", "NaN"), "NaN"),
        (lambda text: text.replace("10.0", "1e999"), "latency_us"),
        (lambda text: text.replace("10.0", '"fast"'), "latency_us"),
        (lambda text: text.replace('"trials"', '"trails"'), "trails"),
        (lambda text: text.replace('"op":"toy",', ""), "op is missing"),
        (lambda text: text.replace("2025-01-01", "yesterday"), "date"),
        (lambda text: text.replace(":132", ":0"), "sizes"),
        (lambda text: text.replace('"winner"', '"loser"'), "record must be"),
        (lambda text: text.replace('"size":1', '"size":' + "[" * 31 + "]" * 31), "limit of 32 levels"),
        (lambda text: text.replace('"size":1', '"size":' + "[" * 100_000 + "]" * 100_000), "limit of 32 levels"),
        (lambda text: text.replace("\\u00e9", "e" * 2**22), "limit of 4 MiB"),
        (lambda text: text.replace(":132", ":" + "9" * 5000), "limit of 4,300 digits"),
        (lambda text: text.replace("bf16", "f" * 2600), "limit of 2,600 bytes"),
        (lambda text: text.replace('{"end', '<<<<<<< HEAD\n{"end'), "line 7"),
    ],
)
def test_a_damaged_export_changes_nothing(cli, isolated_database, tmp_path, damage, cause):
    path = tmp_path / "results.jsonl"
    write_export(path, RECORDS)
    path.write_text(damage(path.read_text()))
    assert cause in cli("db", "import", path, status=2)
    assert not isolated_database.exists()


def test_a_sqlite_export_with_a_bad_row_changes_nothing(cli, isolated_database, tmp_path):
    Store(tmp_path / "other.db", writable=True).add(RECORDS)
    execute(str(tmp_path / "other.db"), "UPDATE autotune_measurements SET evidence = '?'")
    assert "2 of its rows" in cli("db", "import", tmp_path / "other.db", status=2)
    assert not isolated_database.exists()


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        (["DROP TABLE autotune_version"], "not an autotune database"),
        (["DELETE FROM autotune_version"], "damaged"),
        (["UPDATE autotune_version SET version_num = '9999'"], "newer release"),
        ([f"DROP TABLE autotune_{name}" for name in ("version", "winners", "measurements")], "no tables"),
    ],
)
def test_a_bad_sqlite_export_is_blamed_and_not_the_database(cli, isolated_database, tmp_path, statements, cause):
    Store(path := tmp_path / "other.db", writable=True).add(RECORDS)
    for statement in statements:
        execute(str(path), statement)
    error = cli("db", "import", path, status=2)
    assert cause in error
    assert "--db" not in error
    assert not isolated_database.exists()


def test_a_piped_sqlite_export_is_refused_by_name(cli, monkeypatch, tmp_path):
    write_export(tmp_path / "frozen.db", RECORDS)
    with (tmp_path / "frozen.db").open() as piped:
        monkeypatch.setattr("sys.stdin", piped)
        assert "is a SQLite database" in cli("db", "import", "-", status=2)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.strip().encode(),
        lambda text: (text + text).encode(),
    ],
)
def test_an_export_survives_editors_and_shells(cli, tmp_path, resave):
    path = tmp_path / "results.txt"
    write_export(path, RECORDS)
    path.write_bytes(resave(path.read_text()))
    cli("db", "import", path)
    assert held() == sorted(RECORDS, key=repr)


def test_an_imported_config_outside_the_space_is_kept_and_never_served(capsys, tmp_path):
    foreign = attention_winner(config=attention_winner().config | {"warps": 4096})
    write_export(tmp_path / "results.jsonl", [foreign])
    assert main(["db", "import", str(tmp_path / "results.jsonl")]) == 0
    assert "1 of the winners are outside" in capsys.readouterr().err
    assert (held(), autotune.best_config(gpu="sm86", **DECODE).source) == ([foreign], "default")


def test_info(cli, isolated_database):
    assert "nothing is stored" in cli("db", "info")
    assert not isolated_database.exists()
    Store(writable=True).add(RECORDS)
    assert RTX_3060.name in cli("db", "info")
    info = json.loads(cli("db", "info", "--json"))
    assert (info["winners"], info["measurements"], len(info["holdings"])) == (3, 2, 3)


def test_prune_drops_only_what_is_over(cli, store, location):
    kept = [
        attention_winner(),
        attention_winner(toolchain=Toolchain("99.0.0", "from a later release")),
        winner(toolchain=Toolchain(triton_version(), "of an op that cannot be asked")),
    ]
    old_winners = [
        attention_winner(toolchain=Toolchain("3.0.0", kept[0].toolchain.source)),
        attention_winner(problem={"seqlen": 512}, toolchain=Toolchain(triton_version(), "edited since")),
    ]
    store.add([*kept, *old_winners, attention_winner(record_type=Measurement, toolchain=old_winners[0].toolchain)])

    assert "Would drop 2 winners and 1 measurement\n" in cli(
        "db", "prune", "--dry-run", "--drop-winners", "--db", location
    )
    assert len(held(location)) == 6
    cli("db", "prune", "--keep-winners", "--db", location)
    assert held(location) == sorted(kept + old_winners, key=repr)
    assert "Dropped 2 winners and 0 measurements" in cli("db", "prune", "--drop-winners", "--db", location)
    assert held(location) == sorted(kept, key=repr)


@pytest.mark.parametrize("flags", [(), ("--drop-winners",)])
def test_prune_touches_only_its_op(cli, flags):
    old = Toolchain("3.0.0", "abc")
    others = [
        attention_winner(toolchain=old),
        winner(op="other", toolchain=old),
        measurement(op="other", toolchain=old),
    ]
    Store(writable=True).add([*others, measurement(op=load_op(TOY_OP).name, toolchain=old)])
    cli("db", "prune", "--op", TOY_OP, *flags)
    assert held() == sorted(others, key=repr)


def test_prune_keeps_the_stale_winners_that_lookups_serve(cli):
    stale = attention_winner(toolchain=Toolchain("3.0.0", "abc"))
    Store(writable=True).add([stale, attention_winner(nth=1, record_type=Measurement, toolchain=stale.toolchain)])
    assert "Dropped 0 winners and 1 measurement" in cli("db", "prune")
    assert autotune.best_config(gpu="sm86", **DECODE).config == stale.config


def stamped(seqlen):
    plain = attention_winner(problem={"seqlen": seqlen})
    return replace(plain, toolchain=toolchain_of(load_op("attention"), plain.config, f"code{seqlen}"))


def test_prune_keeps_fresh_winners_that_have_a_fingerprint(cli):
    edited = [replace(stamped(size), toolchain=Toolchain(triton_version(), f"old:code{size}:900")) for size in (1, 2)]
    Store(writable=True).add([fresh := stamped(512), *edited])
    assert "kernel source old: 2\n" in cli("db", "prune", "--drop-winners")
    assert held() == [fresh]


def test_info_has_one_row_for_a_sweep(cli):
    Store(writable=True).add([stamped(512), stamped(1024), tried := attention_winner(record_type=Measurement)])
    (holding,) = json.loads(cli("db", "info", "--json"))["holdings"]
    assert (holding["toolchain"]["source"], holding["winners"], holding["measurements"]) == (
        tried.toolchain.source,
        2,
        1,
    )
    assert cli("db", "info").count(RTX_3060.name) == 1
