"""Inserts rows by the million: through the driver, many to a statement, which is several times as fast as the ORM."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from pydantic_core import SchemaSerializer, core_schema
from sqlalchemy.orm import Session

from orchestrator.store.tables import BucketRow, UpdateRow

_AT_ONCE = 200  # SQLite before 3.32 takes 999 parameters
_as_json = SchemaSerializer(core_schema.any_schema()).to_json


def insert_rows(
    session: Session, table: type[UpdateRow | BucketRow], rows: Iterable[tuple[int, int, Any, Any]]
) -> None:
    """Each has the table's four columns in order, of which the last is stored as JSON."""
    connection = session.connection()
    marks = "(?, ?, ?, ?)" if connection.dialect.name == "sqlite" else "(%s, %s, %s, %s::json)"
    head = f"INSERT INTO {table.__tablename__} ({', '.join(table.__table__.columns.keys())}) VALUES "
    values = [*chain.from_iterable(rows)]
    values[3::4] = map(bytes.decode, map(_as_json, values[3::4]))
    together = len(values) - len(values) % (4 * _AT_ONCE)
    # Two statements only, so that the driver prepares each once.
    for count, some in ((_AT_ONCE, values[:together]), (1, values[together:])):
        if groups := [tuple(some[at : at + 4 * count]) for at in range(0, len(some), 4 * count)]:
            connection.exec_driver_sql(head + ", ".join([marks] * count), groups)
