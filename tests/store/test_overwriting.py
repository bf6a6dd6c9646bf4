"""`db export` and `report -o` replace their own earlier output, and nothing else unless forced."""

import os
import shutil
import stat

import pytest

from autotune_db import Store
from autotune_db.files import read_export, write_export
from tests.store.factories import H100_PCIE, measurement, winner

RECORDS = [measurement(), winner(1), winner(2)]
EXPORT, REPORT = ("db", "export"), ("report", "-o")
OUTPUTS = [(EXPORT, "out.jsonl"), (EXPORT, "out.db"), (REPORT, "out.html")]


@pytest.fixture(autouse=True)
def _results():
    Store(writable=True).add(RECORDS)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def refusal(cli):
    """Checks that a command leaves the file as it is, until it is forced. Returns its error."""

    def check(command, path, *flags):
        before = path.read_bytes(), mode_of(path), set(path.parent.iterdir())
        error = cli(*command, path, *flags, status=2)
        assert (path.read_bytes(), mode_of(path), set(path.parent.iterdir())) == before
        inode = path.stat().st_ino
        cli(*command, path, *flags, "--force")
        assert path.stat().st_ino != inode
        assert mode_of(path) == before[1] & (0o555 if path.suffix == ".db" and command == EXPORT else 0o777)
        return error

    return check


@pytest.mark.parametrize(("command", "name"), OUTPUTS)
@pytest.mark.parametrize(
    "content",
    [b"my notes\n", b'{"problem": {"seqlen": 8}, "calls": 3}\n', b"<!doctype html><title>mine", b"\xff\xfe\0"],
)
def test_someone_elses_file(refusal, tmp_path, command, name, content):
    (tmp_path / name).write_bytes(content)
    assert "--force" in refusal(command, tmp_path / name)


@pytest.mark.parametrize(("command", "name"), OUTPUTS)
def test_its_own_output_once_write_protected(cli, refusal, tmp_path, command, name):
    cli(*command, path := tmp_path / name)
    path.chmod(0o400)
    assert "write-protected" in refusal(command, path)


@pytest.mark.parametrize("command", [EXPORT, REPORT])
def test_a_write_protected_copy_of_a_database(refusal, isolated_database, tmp_path, command):
    shutil.copy(isolated_database, path := tmp_path / "backup.db")
    path.chmod(0o444)
    assert "write-protected" in refusal(command, path)


@pytest.mark.parametrize("command", [EXPORT, REPORT])
def test_the_frozen_database_being_read(cli, refusal, tmp_path, command):
    cli(*EXPORT, path := tmp_path / "frozen.db")
    assert str(path) in refusal(command, path, "--db", path)


def test_the_other_commands_output(cli, refusal, tmp_path):
    cli(*EXPORT, path := tmp_path / "out")
    assert "other than a report" in refusal(REPORT, path)
    assert "other than an export" in refusal(EXPORT, path)


@pytest.mark.parametrize("command", [EXPORT, REPORT])
def test_a_working_database_stays_even_when_forced(cli, isolated_database, command):
    assert "working database" in cli(*command, isolated_database, "--force", status=2)
    assert list(Store().contents()) == RECORDS


@pytest.mark.parametrize(("command", "name"), [OUTPUTS[0], OUTPUTS[2]])
def test_its_own_output_is_replaced_through_a_link_and_keeps_its_mode_and_owner(cli, tmp_path, command, name):
    (path := tmp_path / name).touch()  # as mktemp leaves it
    cli(*command, path)
    path.chmod(0o600)
    if os.geteuid() == 0:
        os.chown(path, 65534, 65534)
    (link := tmp_path / f"link-{name}").symlink_to(path)
    before, owner = path.read_bytes(), path.stat().st_uid

    Store(writable=True).add([winner(3)])
    cli(*command, link)
    assert path.read_bytes() != before
    assert (mode_of(path), path.stat().st_uid, link.is_symlink()) == (0o600, owner, True)


@pytest.mark.parametrize("name", ["out.jsonl", "out.db"])
@pytest.mark.parametrize("other", [winner(9), winner(device=H100_PCIE), winner(op="other")])
def test_an_export_with_winners_that_the_new_one_lacks(cli, refusal, tmp_path, name, other):
    write_export(path := tmp_path / name, [winner(1), other])
    assert "autotune db import" in refusal(EXPORT, path)

    write_export(path, [winner(1), other])
    cli("db", "import", path)
    cli(*EXPORT, path)
    assert sorted(read_export(path), key=repr) == sorted([*RECORDS, other], key=repr)


def test_an_export_with_winners_that_were_retuned_is_replaced(cli, tmp_path):
    write_export(path := tmp_path / "out.jsonl", [winner(1, tile=64)])
    cli(*EXPORT, path)
    assert list(read_export(path)) == RECORDS


def test_an_export_that_cannot_be_read(cli, refusal, tmp_path):
    cli(*EXPORT, path := tmp_path / "out.jsonl")
    path.write_text(path.read_text().replace('"version":1', '"version":2'))
    assert "newer release" in refusal(EXPORT, path)
