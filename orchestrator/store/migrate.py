"""Migrations apply themselves: in one transaction, under a lock, and never to a newer database."""

from sqlalchemy import Connection, inspect, text

from orchestrator.bundled import bundled
from trainonce.errors import NewerFormatError

# Spares every command the import of Alembic. A test holds it equal to the newest revision.
HEAD = "0001"
_ADVISORY_LOCK = 0x7472_6169_6E6F_6E63


def is_current(connection: Connection) -> bool:
    return _revision(connection) == HEAD


def upgrade(connection: Connection) -> None:
    """`connection` is in a write transaction, which on SQLite is the lock."""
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
