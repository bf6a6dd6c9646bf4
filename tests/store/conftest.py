import os
import uuid

import pytest
from sqlalchemy import NullPool, create_engine, make_url

from autotune.cli import main
from autotune_db import Store


def engine_for(location):
    """For going behind the store's back."""
    url = location.replace("postgresql://", "postgresql+psycopg://") if "://" in location else f"sqlite:///{location}"
    return create_engine(url, poolclass=NullPool, isolation_level="AUTOCOMMIT")


def execute(location, statement):
    with engine_for(location).connect() as connection:
        result = connection.exec_driver_sql(statement)
        return result.all() if result.returns_rows else None


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    """Where a database can be made."""
    if request.param == "sqlite":
        return str(tmp_path / "store.db")
    server = os.environ.get("AUTOTUNE_TEST_POSTGRES") or pytest.skip("needs PostgreSQL: run under .ci/postgres")
    name = f"test_{uuid.uuid4().hex}"
    execute(server, f"CREATE DATABASE {name}")
    request.addfinalizer(lambda: execute(server, f"DROP DATABASE {name} WITH (FORCE)"))  # noqa: PT021
    return make_url(server).set(database=name).render_as_string(hide_password=False)


@pytest.fixture
def store(location):
    return Store(location, writable=True)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. Returns its output, or its errors if it is to fail."""

    def run(*arguments, status=0):
        capsys.readouterr()
        actual = main(list(map(str, arguments)))
        output, errors = capsys.readouterr()
        assert actual == status, output + errors
        return errors if status else output

    return run
