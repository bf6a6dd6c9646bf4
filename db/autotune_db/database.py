"""Reaching a SQLite file or a PostgreSQL server: transactions, the schema's revision, and errors in plain words."""

import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, inspect, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from autotune_db import migrations, schema
from autotune_db.errors import StoreError

LOCK_TIMEOUT_S = 120
CONNECT_TIMEOUT_S = 3
_STATEMENT_TIMEOUT_S = 120
_ADVISORY_LOCK = int.from_bytes(b"autotune")
OR_NAME_ANOTHER = ", or name another with --db or AUTOTUNE_DB"
_DAMAGED = f"is damaged or is not an autotune database: replace it or move it away{OR_NAME_ANOTHER}"
_SQLITE_CAUSES = {
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
    sqlite3.SQLITE_FULL: "cannot be written, as the disk is full: free some space and run the command again",
    sqlite3.SQLITE_IOERR: "met an I/O error: check that the disk has free space and that no quota is reached",
    sqlite3.SQLITE_READONLY: "is read-only, or its folder is: name a writable one with --db or AUTOTUNE_DB",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened: check that it is a file, and its permissions and its folder's",
    sqlite3.SQLITE_BUSY: "stayed locked by another process: run the command again when that one has ended",
}


def default_location() -> str:
    try:
        return os.environ.get("AUTOTUNE_DB") or str(
            platformdirs.user_data_path("autotune", appauthor=False) / "autotune.db"
        )
    except RuntimeError as error:
        raise StoreError("this user has no home folder to hold a database: name one with AUTOTUNE_DB") from error


class Database:
    """Holds no connection between transactions, so it is safe across threads and forks, and needs no closing.

    SQLite stays in rollback-journal mode: WAL cannot be read in a read-only folder, nor shared over a network.
    """

    def __init__(self, location: str | os.PathLike[str], *, writable: bool, timeout_s: float) -> None:
        url = _parse(os.fspath(location))
        self.writable = writable
        is_file = url.get_backend_name() == "sqlite"
        self.path = Path(os.path.expanduser(url.database or "")).absolute() if is_file else None
        secrets = [name for name in url.query if "password" in name or "secret" in name]
        self.name = str(self.path) if self.path else url.difference_update_query(secrets).render_as_string()
        self._timeout_s = timeout_s
        self._engine = self._sqlite_engine(self.path) if self.path else self._postgresql_engine(url)

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Connection]:
        """Writers take turns, so what one has read still holds when it commits."""
        if write and not self.writable:
            raise StoreError(f"database {self.name} was opened read-only")
        with self._plain_errors(), self._engine.begin() as connection:
            if self.path:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
            else:
                # A reader sees one moment throughout. A writer must see what the one before it committed.
                connection.exec_driver_sql(
                    f"SET TRANSACTION ISOLATION LEVEL {'READ COMMITTED' if write else 'REPEATABLE READ'}"
                )
                connection.exec_driver_sql(f"SET LOCAL lock_timeout = {round(self._timeout_s * 1000)}")
                connection.exec_driver_sql(f"SET LOCAL statement_timeout = {_STATEMENT_TIMEOUT_S * 1000}")
                if write:
                    connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})")
            yield connection

    def has_schema(self) -> bool:
        """False where nothing has been written yet. Raises for a database that this release must not use."""
        with self._plain_errors():
            if self.path and not self.path.exists():
                return False
        with self.transaction() as connection:
            return self._revision(connection) is not None

    def prepare_to_write(self) -> None:
        """Creates or upgrades the schema, and fails now, before any work is done, if writing would fail later."""
        if self.path:
            with self._plain_errors():
                self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.transaction(write=True) as connection:
            revision = self._revision(connection)
            self.require_intact(connection)
            if self.path and not _may_write(self.path):
                raise StoreError(f"database {self.name} {_SQLITE_CAUSES[sqlite3.SQLITE_READONLY]}")
            if revision != schema.REVISION:
                migrations.upgrade(connection)

    def require_intact(self, connection: Connection) -> None:
        """Reads a whole file. Other reads notice only the damage that lies in their way."""
        if self.path and connection.exec_driver_sql("PRAGMA quick_check(1)").scalar() != "ok":
            raise StoreError(f"database {self.name} {_DAMAGED}")

    def compact(self) -> None:
        """Hands a file's free pages back to the file system. A server does that by itself."""
        if self.path:
            with self._plain_errors(), self._engine.connect() as connection:
                connection.exec_driver_sql("VACUUM")

    def _revision(self, connection: Connection) -> str | None:
        tables = inspect(connection).get_table_names()
        if self.path:
            # SQLite notices missing pages, but takes a cut inside the last one for zeros.
            is_cut = self.path.stat().st_size % connection.exec_driver_sql("PRAGMA page_size").scalar_one()
            if is_cut or (tables and schema.VERSION_TABLE not in tables):
                raise StoreError(f"database {self.name} {_DAMAGED}")
        if schema.VERSION_TABLE not in tables:
            return None
        revision = connection.exec_driver_sql(f"SELECT version_num FROM {schema.VERSION_TABLE}").scalar()
        if revision is None:
            raise StoreError(f"database {self.name} {_DAMAGED}")
        if revision not in migrations.known_revisions():
            raise StoreError(
                f"database {self.name} is from a newer release (schema {revision}, this one knows {schema.REVISION}): "
                f"upgrade autotune{OR_NAME_ANOTHER}"
            )
        return str(revision)

    def _sqlite_engine(self, path: Path) -> Engine:
        # Even a reader asks for `rw`, to roll back what a killed writer left. SQLite settles for `ro` where it must.
        uri = f"{path.as_uri()}?mode={'rwc' if self.writable else 'rw'}"

        def connect() -> sqlite3.Connection:
            return sqlite3.connect(uri, uri=True, timeout=self._timeout_s, isolation_level=None)

        return create_engine("sqlite://", creator=connect, poolclass=NullPool)

    def _postgresql_engine(self, url: URL) -> Engine:
        if url.drivername == "postgresql":
            url = url.set(drivername="postgresql+psycopg")
        url = url.update_query_dict({"connect_timeout": url.query.get("connect_timeout", str(CONNECT_TIMEOUT_S))})
        try:
            return create_engine(url, poolclass=NullPool)
        except (ImportError, ArgumentError) as error:
            raise StoreError(
                f"database {self.name} needs a driver ({error}): pip install 'triton-attention-autotune[postgres]'"
            ) from error

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, OSError) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            known = _SQLITE_CAUSES.get(getattr(cause, "sqlite_errorcode", 0) & 0xFF)
            first_line = str(cause).partition("\n")[0]
            raise StoreError(f"database {self.name} {known or f'cannot be used: {first_line}'}") from error


def _may_write(path: Path) -> bool:
    """The mode binds root too: an export replaces a frozen file, and with it whatever was added there."""
    is_frozen = not path.stat().st_mode & 0o222
    return not is_frozen and os.access(path, os.W_OK) and os.access(path.resolve().parent, os.W_OK)


def _parse(location: str) -> URL:
    scheme = re.match(r"([\w+]+)://", location)
    if not scheme:
        return URL.create("sqlite", database=location)
    try:
        url = make_url(re.sub(r"^postgres://", "postgresql://", location))
    except (ArgumentError, ValueError):
        raise StoreError(f"the {scheme[1]}:// database URL is malformed") from None  # it may hold a password
    if url.get_backend_name() not in ("sqlite", "postgresql"):
        raise StoreError(f"a {scheme[1]}:// URL is no database here: name a file, or a sqlite:// or postgresql:// URL")
    if url.get_backend_name() == "sqlite" and url.database in (None, "", ":memory:"):
        raise StoreError(f"{location} names no file, so results would be lost: use sqlite:///PATH")
    return url
