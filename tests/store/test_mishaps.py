"""Crowds, crashes, damaged files, full disks and read-only folders, with real processes and real files."""

import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import closing
from pathlib import Path

import pytest

import autotune
from autotune_db import Store, StoreError, database
from autotune_db.files import write_export
from tests.store import crowd
from tests.store.conftest import engine_for, execute
from tests.store.factories import DECODE, DECODE_FLAGS, attention_winner, measurement, winner

ROOT = Path(__file__).parents[2]


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, check=False)


def test_eight_writers_and_eight_readers(location):
    result = python("-m", "tests.store.crowd", location)
    assert (result.returncode, result.stderr) == (0, "")
    problems = crowd.WRITERS * crowd.BATCHES
    assert (len(Store(location).winners()), len(Store(location).measurements())) == (problems + 1, 2 * problems)


def test_a_reader_recovers_from_a_writer_killed_in_mid_transaction(isolated_database):
    Store(writable=True).add([winner(size) for size in range(2000)])
    script = """
import os, sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
connection.execute("PRAGMA cache_size = 1")  # so that changed pages reach the file before the commit
connection.execute("DELETE FROM autotune_winners WHERE problem LIKE '%1%'")
os.kill(os.getpid(), 9)
"""
    before = isolated_database.read_bytes()
    assert python("-c", script, isolated_database).returncode == -9
    assert isolated_database.read_bytes() != before
    assert len(Store().winners()) == 2000


def test_a_lock_that_is_never_released_is_reported(isolated_database):
    Store(writable=True)
    with closing(sqlite3.connect(isolated_database, isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        with pytest.raises(StoreError, match="locked by another process"):
            Store(timeout_s=0.05)


def test_a_lookup_waits_for_a_lock_no_longer_than_for_a_dead_server(store, location, monkeypatch):
    store.add([attention_winner()])
    monkeypatch.setenv("AUTOTUNE_DB", location)
    with engine_for(location).connect() as holder:
        holder.exec_driver_sql("BEGIN; LOCK TABLE autotune_winners" if "://" in location else "BEGIN EXCLUSIVE")
        started = time.monotonic()
        with pytest.warns(RuntimeWarning, match="lock") as caught:
            sources = {autotune.best_config(gpu=gpu, **DECODE).source for gpu in ("sm86", "sm90")}
        waited_s = time.monotonic() - started
    assert (sources, len(caught)) == ({"default"}, 1)
    assert database.CONNECT_TIMEOUT_S <= waited_s < 2 * database.CONNECT_TIMEOUT_S


def cut(keep):
    return lambda path: path.write_bytes(path.read_bytes()[:keep])


def replace_with_another_programs(path):
    path.unlink()
    execute(str(path), "CREATE TABLE alembic_version (version_num TEXT)")


def overwrite_from(offset):
    return lambda path: path.write_bytes(path.read_bytes()[:offset].ljust(path.stat().st_size, b"\xff"))


DAMAGE = {
    "cut at a page": (cut(8192), "damaged"),
    "cut inside the last page": (cut(-100), "damaged"),
    "cut to one byte": (cut(1), "damaged"),
    "overwritten": (overwrite_from(12_288), "damaged"),
    "text": (lambda path: path.write_text("my notes\n" * 500), "not an autotune database"),
    "another program's": (replace_with_another_programs, "not an autotune database"),
    "newer": (lambda path: execute(str(path), "UPDATE autotune_version SET version_num = '9999'"), "newer release"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_file_is_refused_and_left_alone_while_lookup_runs_on(isolated_database, tmp_path, cli, name):
    damage, cause = DAMAGE[name]
    Store(writable=True).add([attention_winner(), *(winner(size) for size in range(200))])
    damage(isolated_database)
    content = isolated_database.read_bytes()
    write_export(tmp_path / "good.jsonl", [winner()])

    for command in (
        ("query",),
        ("query", "--gpu", "sm86", *DECODE_FLAGS),
        ("verify", "--gpu", "sm86"),
        ("db", "info"),
        ("db", "import", tmp_path / "good.jsonl"),
        ("db", "export", tmp_path / "out.jsonl"),
        ("db", "prune"),
    ):
        error = cli(*command, status=2)
        assert cause in error
        assert str(isolated_database) in error
    with warnings.catch_warnings(record=True, action="always") as caught:
        sources = {autotune.best_config(gpu=gpu, **DECODE).source for gpu in ("sm86", "sm86", "sm90")}

    assert sources == {"default"}
    assert [cause in str(warning.message) for warning in caught] == [True]
    assert isolated_database.read_bytes() == content
    assert list(isolated_database.parent.iterdir()) == [isolated_database]


def test_damage_anywhere_stops_a_writer(isolated_database):
    Store(writable=True).add([measurement(size) for size in range(200)])
    overwrite_from(-4096)(isolated_database)
    assert Store().winners() == []
    with pytest.raises(StoreError, match="damaged"):
        Store(writable=True)


def test_a_newer_schema_is_refused_on_either_database(store, location):
    execute(location, "UPDATE autotune_version SET version_num = '9999'")
    with pytest.raises(StoreError, match="newer release"):
        Store(location, writable=True)


def test_a_folder_is_no_database(tmp_path):
    with pytest.raises(StoreError, match="cannot be opened"):
        Store(tmp_path)


@pytest.mark.parametrize("command", ["import", "export"])
def test_a_full_disk_changes_nothing(isolated_database, tmp_path, command):
    many = [measurement(size) for size in range(1000)]
    export = tmp_path / "results.jsonl"
    write_export(export, many if command == "import" else [measurement()])
    Store(writable=True).add([winner()] if command == "import" else many)
    before = isolated_database.read_bytes(), export.read_bytes()
    script = """
import resource, sys
from autotune.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, (65536, 65536))
sys.exit(main(sys.argv[1:]))
"""
    result = python("-B", "-c", script, "db", command, export)

    assert result.returncode == 2
    assert ("free space" if command == "import" else "cannot be written") in result.stderr
    assert (isolated_database.read_bytes(), export.read_bytes()) == before
    assert list(tmp_path.iterdir()) == [export]


def test_a_frozen_database_serves_from_a_read_only_folder_with_no_home():
    script = f"""
import os, sys
import autotune, autotune.lookup
from autotune_db import Store, StoreError

autotune.best_config(gpu="sm86", **{DECODE})  # imports all that it needs: root's Python may be closed to others
autotune.lookup.reload()
if os.geteuid() == 0:
    os.setgid(65534)
    os.setuid(65534)
print(autotune.best_config(gpu="sm86", **{DECODE}).source)
try:
    Store(writable=True)
except StoreError as error:
    print(error)
"""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "frozen.db")
        write_export(path, [attention_winner()])
        Path(folder).chmod(0o555)
        nowhere = f"{folder}/none"
        result = python("-W", "error", "-c", script, AUTOTUNE_DB=str(path), HOME=nowhere, AUTOTUNE_TABLES=nowhere)
        assert os.listdir(folder) == ["frozen.db"]

    assert result.stdout.startswith("borrowed\n"), result.stderr
    assert "is read-only" in result.stdout


def test_a_server_that_never_answers_costs_one_timeout_and_one_warning(monkeypatch):
    pytest.importorskip("psycopg")
    monkeypatch.setattr(database, "CONNECT_TIMEOUT_S", 2)  # the least that the driver allows
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv(
            "AUTOTUNE_DB", f"postgresql://me:secret@127.0.0.1:{silent.getsockname()[1]}/results?sslpassword=secret"
        )
        with pytest.warns(RuntimeWarning, match="timeout") as caught:
            sources = {autotune.best_config(gpu=gpu, **DECODE).source for gpu in ("sm86", "sm86", "sm90")}
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):  # there was no second attempt
            silent.accept()

    assert sources == {"default"}
    assert ["secret" in str(warning.message) for warning in caught] == [False]
