"""Sends alerts from the outbox: the events that are marked as alerts, and that a target has not had yet.

An alert is written in the transaction that learns of it, and a target's place moves only after it has answered.
So a crash can repeat an alert, and cannot lose one.
"""

import importlib.util
import logging
import re
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import ColumnElement, func, select, update

from orchestrator.clock import Clock
from orchestrator.service.tokens import digest
from orchestrator.store.database import Database
from orchestrator.store.tables import AlertTargetRow, ArmRow, EventRow
from orchestrator.urls import is_loopback

TIMEOUT = 10.0
_CLAIM = 6 * TIMEOUT
_FIRST_RETRY, _LONGEST_RETRY = 2.0, 900.0
_SKEW = 300.0  # between the clock of a job's node and ours
_PARTS = {"after": ": its `after` command", "evaluation": ": an evaluation"}
_TITLES = {
    "cancelled": "was cancelled by someone else",
    "completed": "has completed",
    "failed": "has failed",
    "fell_back": "fell back to an older checkpoint",
    "hung": "hung",
}


class Alerts:
    def __init__(self, database: Database, clock: Clock, urls: Sequence[str]) -> None:
        """A new target gets what happens from now on."""
        self._database = database
        self._clock = clock
        self._urls = {digest(url): url for url in urls}
        if len(self._targets()) < len(self._urls):
            with database.write() as session:
                newest = session.scalar(select(func.max(EventRow.id))) or 0
                for key in self._urls:
                    if session.get(AlertTargetRow, key) is None:
                        session.add(AlertTargetRow(digest=key, since=clock.now(), sent_until=newest))

    def waiting(self) -> int:
        with self._database.read() as session:
            return sum(
                session.scalars(select(func.count(EventRow.id)).where(*_unsent(each))).one() for each in self._targets()
            )

    def deliver(self, *, patient: bool) -> list[str]:
        """Return what went wrong. If `patient`, a target that has failed is left alone for a while."""
        problems = []
        for target in self._targets():
            if not (patient and target.retry_at > self._clock.now()):
                try:
                    while self._send_next(target):
                        pass
                except _UndeliveredError as error:
                    problems.append(
                        f"An alert could not be sent to {_shown(self._urls[target.digest])}: {error}. It is kept."
                    )
        return problems

    def _targets(self) -> Sequence[AlertTargetRow]:
        if not self._urls:
            return []
        with self._database.read() as session:
            return session.scalars(select(AlertTargetRow).where(AlertTargetRow.digest.in_(self._urls))).all()

    def _send_next(self, target: AlertTargetRow) -> bool:
        with self._database.read() as session:
            found = session.execute(
                select(EventRow, ArmRow).join(ArmRow).where(*_unsent(target)).order_by(EventRow.id).limit(1)
            ).first()
        now = self._clock.now()
        if found is None or not self._change(target, AlertTargetRow.claimed_until < now, claimed_until=now + _CLAIM):
            return False
        try:
            _send(self._urls[target.digest], _describe(*found))
        except _UndeliveredError:
            pause = min(_LONGEST_RETRY, _FIRST_RETRY * 2 ** min(target.failures, 20))
            self._change(target, claimed_until=0.0, failures=target.failures + 1, retry_at=self._clock.now() + pause)
            raise
        self._change(target, claimed_until=0.0, failures=0, sent_until=found[0].id)
        target.sent_until, target.failures = found[0].id, 0
        return True

    def _change(self, target: AlertTargetRow, *conditions: ColumnElement[bool], **values: float) -> bool:
        """Unless another service or `tick` has moved on meanwhile."""
        same = (AlertTargetRow.digest == target.digest, AlertTargetRow.sent_until == target.sent_until)
        with self._database.write() as session:
            changed = session.scalar(
                update(AlertTargetRow).where(*same, *conditions).values(values).returning(AlertTargetRow.digest)
            )
        return changed is not None


class _UndeliveredError(Exception):
    pass


def _unsent(target: AlertTargetRow) -> tuple[ColumnElement[bool], ...]:
    """What a reindex finds has new ids, but is no news."""
    return EventRow.alert.in_(_TITLES), EventRow.id > target.sent_until, EventRow.time > target.since - _SKEW


def _describe(event: EventRow, arm: ArmRow) -> dict[str, Any]:
    what = "is held" if event.kind == "hold" else _TITLES[event.alert or ""]
    title = f"{arm.full_name}{_PARTS.get(event.kind, '')} {what}"
    message = f"It is at update {arm.last_update}." if event.alert == "completed" else event.message
    return {
        "id": event.id,
        "kind": event.alert,
        "campaign": arm.campaign.name,
        "arm": arm.name,
        "time": datetime.fromtimestamp(event.time, UTC).isoformat(),
        "title": title,
        "message": message,
        # Chat services show this field, and read <...> in it as a link or a mention.
        "text": f"{title}. {message}".replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"),
    }


def _send(url: str, alert: dict[str, Any]) -> None:
    (_post if url.startswith(("http://", "https://")) else _notify)(url, alert)


def _post(url: str, alert: dict[str, Any]) -> None:
    import httpx2

    try:
        response = httpx2.post(url, json=alert, timeout=TIMEOUT, trust_env=not is_loopback(url))
    except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        raise _UndeliveredError(type(error).__name__) from None  # its text may hold the URL
    if not response.is_success:
        raise _UndeliveredError(f"it answered {response.status_code}")


def _notify(url: str, alert: dict[str, Any]) -> None:
    if importlib.util.find_spec("apprise") is None:
        raise _UndeliveredError("that kind of URL needs trainonce's `alerts` extra")
    import apprise

    logging.getLogger("apprise").setLevel(logging.CRITICAL)  # it would log the URL
    notifier = apprise.Apprise()
    if not notifier.add(url):
        raise _UndeliveredError("apprise does not understand the URL")
    kind = {"completed": apprise.NotifyType.SUCCESS, "failed": apprise.NotifyType.FAILURE}.get(
        alert["kind"], apprise.NotifyType.WARNING
    )
    if not notifier.notify(alert["message"], alert["title"], kind, body_format=apprise.NotifyFormat.TEXT):
        raise _UndeliveredError("it was not accepted")


def _shown(url: str) -> str:
    """Any other part may be a secret."""
    web = re.match(r"(https?://)(?:[^/@]*@)?([^/?#]*)", url)
    return "".join(web.groups()) if web else f"{url.partition('://')[0][:20]}://..."
