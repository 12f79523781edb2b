"""Opening SQLite or PostgreSQL, transactions on either, and migrations."""

import json
import stat
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json
from sqlalchemy import Connection, Engine, NullPool, create_engine, event, func, inspect, make_url, select, text
from sqlalchemy.exc import ArgumentError, DBAPIError, IntegrityError
from sqlalchemy.orm import Session

from orchestrator.bundled import bundled
from orchestrator.errors import BadInputError, UnavailableError
from orchestrator.mounts import is_local
from orchestrator.store.turns import HostTurns
from trainonce.errors import NewerFormatError

_BUSY_TIMEOUT = 60.0
_WRITERS_LOCK = 0x7472_6169_6E6F_6E64
# Spares every command the import of Alembic. A test holds it equal to the newest revision.
HEAD = "0005"
_ADVISORY_LOCK = 0x7472_6169_6E6F_6E63


class Database:
    def __init__(self, url: str) -> None:
        self.engine, self._turns = _create_engine(url)
        self._writer = self.engine.execution_options(writes=True)
        with self._reachable():
            with self.engine.connect() as connection:
                current = is_current(connection)
            if not current:
                with self._writer.begin() as connection:
                    upgrade(connection)

    @contextmanager
    def read(self) -> Iterator[Session]:
        with self._reachable(), Session(self.engine) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """One transaction. Keep it short, and never call a scheduler inside it: it locks out all other writers."""
        with self._reachable(), Session(self._writer, expire_on_commit=False) as session, session.begin():
            if self.engine.dialect.name == "postgresql":  # or an event could be committed behind a reader's cursor
                session.execute(select(func.pg_advisory_xact_lock(_WRITERS_LOCK)))
            yield session

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            with self._turns.held() if self._turns else nullcontext():
                yield
        except IntegrityError:
            raise
        except DBAPIError as error:
            cause = " ".join(str(error.orig).split())
            if _is_damage(error):
                raise UnavailableError(
                    f"The database {self.engine.url.database} is damaged: {cause}. Jobs do not need it, and carry on. "
                    "`trainonce reindex` sets it aside, and builds a new one from the arms' directories."
                ) from error
            raise UnavailableError(
                f"The database {self.engine.url} cannot be used: {cause}. Jobs do not need it, and carry on. "
                "Check TRAINONCE_DATABASE_URL or TRAINONCE_HOME."
            ) from error


def set_aside_if_damaged(url: str, suffix: str) -> Path | None:
    """Return where it is now."""
    engine, turns = _create_engine(url)
    if engine.name != "sqlite":
        return None
    with turns.held() if turns else nullcontext():
        try:
            with engine.connect() as connection:
                whole = connection.scalar(text("PRAGMA integrity_check(1)")) == "ok"
        except DBAPIError as error:
            whole = not _is_damage(error)
        engine.dispose()
        if whole:
            return None
        file = Path(engine.url.database or "")
        file.with_name(f"{file.name}-journal").unlink(missing_ok=True)
        return file.rename(file.with_name(f"{file.name}.{suffix}"))


def _is_damage(error: DBAPIError) -> bool:
    return str(getattr(error.orig, "sqlite_errorname", "")).startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB"))


def _from_json(stored: str) -> Any:
    try:
        return from_json(stored)
    except ValueError:  # `json` is slower, and also takes half a character, as in a file name that is not UTF-8
        return json.loads(stored)


def _create_engine(text: str) -> tuple[Engine, HostTurns | None]:
    try:
        url = make_url(text)
    except (ArgumentError, ValueError):
        url = None
    if url is not None and url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        try:
            url = url.set(drivername="postgresql+psycopg")
            return create_engine(url, pool_pre_ping=True, client_encoding="utf8"), None
        except ImportError:
            raise BadInputError("PostgreSQL needs a driver. Install trainonce with its `postgres` extra.") from None
    if url is None or url.drivername != "sqlite" or url.database in (None, "", ":memory:"):
        raise BadInputError(
            "TRAINONCE_DATABASE_URL must look like sqlite:////path/file.db or postgresql://user@host/name."
        )
    _keep_to_its_writers(file := Path(url.database or ""))
    turns = None if is_local(file) else HostTurns(file.resolve())
    # Never WAL, which is not safe on a network file system.
    pool = NullPool if turns else None
    engine = create_engine(url, connect_args={"timeout": _BUSY_TIMEOUT}, poolclass=pool, json_deserializer=_from_json)
    event.listen(engine, "connect", _prepare_sqlite)
    event.listen(engine, "begin", _begin_sqlite)
    if turns:
        event.listen(engine, "connect", _prepare_for_turns)
        event.listen(engine, "commit", lambda _: turns.confirm())
    return engine, turns


def _prepare_for_turns(connection: Any, _record: object) -> None:
    connection.execute("PRAGMA journal_mode = TRUNCATE")  # a journal that comes and goes could be cached as gone
    connection.execute("PRAGMA cache_spill = OFF")  # nothing is written before the turn has been confirmed


def _keep_to_its_writers(file: Path) -> None:
    """It holds the arms' secrets. Only a group that it has been opened to for writing may go on reading it."""
    with suppress(OSError):  # SQLite will say what is wrong
        if not file.exists():
            file.touch(0o600)
        mode = stat.S_IMODE(file.stat().st_mode)
        if mode != (tighter := mode & (0o770 if mode & stat.S_IWGRP else 0o700)):
            file.chmod(tighter)


def _prepare_sqlite(connection: Any, _record: object) -> None:
    connection.isolation_level = None  # the driver's own BEGIN comes late, and never before DDL
    connection.execute("PRAGMA foreign_keys = ON")


def _begin_sqlite(connection: Connection) -> None:
    # A reader that turns into a writer fails at once if another is writing. One that says so first waits.
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")


def is_current(connection: Connection) -> bool:
    return _revision(connection) == HEAD


def upgrade(connection: Connection) -> None:
    """In one transaction, under a lock, and never of a newer database.

    `connection` is in a write transaction, which on SQLite is the lock.
    """
    from alembic import command
    from alembic.config import Config
    from alembic.script import ScriptDirectory

    if connection.dialect.name == "postgresql":
        connection.execute(text("SELECT pg_advisory_xact_lock(:key)"), {"key": _ADVISORY_LOCK})
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(bundled("migrations")).replace("%", "%%"))
    revision = _revision(connection)
    if revision and revision not in {
        script.revision for script in ScriptDirectory.from_config(config).walk_revisions()
    }:
        raise NewerFormatError(
            f"The database {connection.engine.url} has schema {revision}, and this release knows up to {HEAD}. "
            "Upgrade trainonce."
        )
    command.upgrade(config, "head")


def _revision(connection: Connection) -> str | None:
    if not inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(text("SELECT version_num FROM alembic_version"))
    return revision
