"""The events of all clusters in one sequence. This machine numbers them as they reach it, so a reader can resume."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial

from orchestrator.errors import BadInputError, UnavailableError
from orchestrator.schemas.filters import EventQuery
from orchestrator.schemas.paging import PAGE, every
from orchestrator.schemas.views import EventView, Page
from orchestrator.sdk.fleet.roster import Member, Roster
from orchestrator.sdk.ssh.entries import state_folder
from trainonce.errors import TrainonceError
from trainonce.hashing import hash_json

KEPT = 200_000  # events
_FOLLOW_INTERVAL = 1.0
_TABLES = """
CREATE TABLE IF NOT EXISTS events (id INTEGER PRIMARY KEY, digest TEXT UNIQUE, kind TEXT, event TEXT);
CREATE TABLE IF NOT EXISTS cursors (installation TEXT PRIMARY KEY, last INTEGER);
"""


class EventLog:
    """A copy, which several processes may add to. Losing it loses nothing but the numbers."""

    def __init__(self, roster: Roster) -> None:
        (folder := state_folder(roster.settings.make_home())).mkdir(mode=0o700, exist_ok=True)
        self._path = folder / ".events.db"
        with self._open() as database:
            database.executescript(_TABLES)

    def collect(self, member: Member, *, patient: bool = False, attendant: bool = False) -> bool:
        """Return whether it had any. An arm that moves takes its past events along, and they are not added again."""
        any_came, more = False, True
        while more:
            with self._open() as database:
                cursors = dict(database.execute("SELECT installation, last FROM cursors").fetchall())
            news = member.ask(partial(lambda known, at: at.news(known), cursors), patient=patient, attendant=attendant)
            if not news.events:
                break
            rows = [(_digest(each), each.kind, each.model_dump_json()) for each in news.events]
            with self._open() as database:
                database.executemany("INSERT OR IGNORE INTO events (digest, kind, event) VALUES (?, ?, ?)", rows)
                database.execute("REPLACE INTO cursors VALUES (?, ?)", (news.installation, news.events[-1].id))
                database.execute("DELETE FROM events WHERE id <= (SELECT max(id) FROM events) - ?", (KEPT,))
            any_came, more = True, news.more
        return any_came

    def page(self, cursor: str | None = None, limit: int = PAGE, which: EventQuery | None = None) -> Page[EventView]:
        if cursor and not (cursor.isascii() and cursor.isdigit() and len(cursor) < 16):
            raise BadInputError(f"{cursor[:100]!r} is not a cursor. Take it from the Link header of the page before.")
        which, after = which or EventQuery(), int(cursor or 0)
        kinds = [kind.encode(errors="replace").decode() for kind in which.kind]
        wanted = f"kind IN ({', '.join('?' * len(kinds))})" if kinds else "1"
        with self._open() as database:
            if which.tail and cursor is None:
                before = f"SELECT id FROM events WHERE {wanted} ORDER BY id DESC LIMIT 1 OFFSET ?"
                (after,) = database.execute(before, (*kinds, which.tail)).fetchone() or (0,)
            query = f"SELECT id, event FROM events WHERE {wanted} AND id > ? ORDER BY id LIMIT ?"
            rows = database.execute(query, (*kinds, after, limit + 1)).fetchall()
        items = [EventView.model_validate_json(text).model_copy(update={"id": n}) for n, text in rows[:limit]]
        return Page(items=items, cursor=str(items[-1].id) if rows[limit:] else None)

    def newest(self) -> int:
        return max((event.id for event in self.page(which=EventQuery(tail=1)).items), default=0)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=30)) as database, database:
                yield database
        except sqlite3.Error as error:
            raise UnavailableError(
                f"{self._path} cannot be used: {error}. It is only a copy of the clusters' events, so if it is "
                "damaged, delete it and start again."
            ) from None


def follow_events(roster: Roster, after: int | None) -> Iterator[EventView]:
    """For ever. The events of a cluster that is out of reach come when it is back."""
    log = EventLog(roster)
    while True:
        for member, said in roster.side_by_side(roster.chosen, log.collect).items():
            if isinstance(said, TrainonceError) and not member.outage:
                raise said
        after = log.newest() if after is None else after
        for event in every(partial(lambda first, cursor: log.page(cursor or first), str(after))):
            after = event.id
            yield event
        time.sleep(_FOLLOW_INTERVAL)


def _digest(event: EventView) -> str:
    return hash_json(event.model_dump(mode="json", exclude={"id"}))[:32]
