"""Brings one attempt's allocations, updates and checkpoints up to date, and says which events that makes."""

import itertools
from dataclasses import dataclass, field

from sqlalchemy.orm import Session

from orchestrator.model import history as records
from orchestrator.model.history import History
from orchestrator.model.observation import Observation
from orchestrator.model.records import Outcome
from orchestrator.model.secrets import Masker
from orchestrator.store.ingest import forget_deleted, ingest, replace_checkpoints
from orchestrator.store.models import Allocation, Arm, Attempt, Event, Update
from trainonce.storage import Record


@dataclass
class News:
    """Of one attempt."""

    history: History
    entries: dict[int, list[tuple[Record, int]]] = field(default_factory=dict)
    whole: bool = True  # no journal has more to read


class AttemptIndexer:
    def __init__(
        self, session: Session, arm: Arm, attempt: Attempt, news: News, jobs: Observation, mask: Masker
    ) -> None:
        self._session = session
        self._arm = arm
        self._attempt = attempt
        self._news = news
        self._history = news.history
        self._jobs = jobs
        self._mask = mask
        self._events: list[Event] = []

    def apply(self) -> list[Event]:
        self._apply_adoptions(0)
        for allocation in self._history.allocations:
            self._apply_allocation(allocation)
            self._apply_adoptions(allocation.number)
        self._apply_deletions()
        self._count()
        return self._events

    def _apply_adoptions(self, after: int) -> None:
        """The journals so far speak of checkpoints on another cluster."""
        adoptions = [request for request in self._history.own_requests if request.kind == "adopt"]
        if self._news.whole or after < max(self._news.entries):
            for request in itertools.takewhile(lambda each: each.after <= after, adoptions[self._attempt.adoptions :]):
                replace_checkpoints(self._session, self._attempt, request.checkpoints)
                self._attempt.adoptions += 1

    def _apply_deletions(self) -> None:
        """Those by a command, unless a later job has saved the same update again."""
        for request in self._history.own_requests:
            later = (save[0] for row in self._attempt.allocations[request.after :] for save in row.saves)
            if request.deleted and request.deleted not in later:
                forget_deleted(self._session, self._attempt, request.deleted)

    def _apply_allocation(self, allocation: records.Allocation) -> None:
        def note(time: float, kind: str, message: str, alert: str | None = None) -> None:
            place = {"attempt": self._attempt.number, "allocation": allocation.number}
            self._events.append(Event(time=time, kind=kind, message=message, alert=alert, **place))

        if allocation.number > len(self._attempt.allocations):
            intent = allocation.intent
            self._attempt.allocations.append(
                Allocation(
                    number=allocation.number,
                    token=intent.token,
                    purpose=intent.purpose,
                    gpus=intent.resources.gpus * intent.resources.nodes,
                    queued_at=intent.time,
                )
            )
            self._session.flush()
        row = self._attempt.allocations[allocation.number - 1]
        if allocation.job_id and row.job_id is None:
            row.job_id = allocation.job_id
            note(
                row.queued_at, "queued", f"{'Joined in' if allocation.intent.joined else 'Queued as'} job {row.job_id}."
            )
        if allocation.start and allocation.started and row.started_at is None:
            row.started_at, row.nodes = allocation.start.time, allocation.start.nodes
            note(row.started_at, "started", f"Job {row.job_id} started on {row.nodes}.")
        if entries := self._news.entries.get(allocation.number):
            ingest(self._session, self._attempt, row, [entry for entry, _ in entries])
            row.journal_offset = entries[-1][1]
            for entry, _ in entries:
                if "message" in entry:
                    note(
                        entry["time"],
                        entry["kind"],
                        entry["message"],
                        "fell_back" if entry["kind"] == "fell_back" else None,
                    )
        if (ending := allocation.ending) and row.outcome is None and self._news.whole:
            row.outcome, row.reason, row.ended_at = ending.outcome.value, self._mask(ending.reason), ending.time
            row.failed_rank, row.failed_node, row.log = (
                ending.failed_rank,
                ending.failed_node,
                [*map(self._mask, ending.log)],
            )
            note(
                ending.time,
                "ended",
                f"Ended: {ending.outcome.replace('_', ' ')}. {ending.reason}",
                "hung" if ending.outcome is Outcome.HANG else None,
            )
        if (status := self._jobs.get(allocation.token)) and status.state:
            row.scheduler_state, row.scheduler_reason = status.state, status.reason

    def _count(self) -> None:
        """Work out, from the newest allocation back, which updates still count."""
        redone_after: int | None = None
        newest: tuple[Allocation, int] | None = None
        for row, allocation in reversed(list(zip(self._attempt.allocations, self._history.allocations, strict=False))):
            if row.resumed_from is None:
                continue
            if redone_after is None:
                ending = allocation.ending
                open_ended = ending and ending.outcome is Outcome.FINISHED and ending.until is None
                row.counts_until = (ending.sealed or 0) if ending and not open_ended else None
            else:
                row.counts_until = redone_after
            redone_after = row.resumed_from if redone_after is None else min(redone_after, row.resumed_from)
            reached = min(n for n in (row.last_update or 0, row.counts_until) if n is not None)
            if newest is None and reached > row.resumed_from:
                newest = row, reached
        if self._history.replaced_by:
            return
        latest = self._session.get(Update, (newest[0].id, newest[1])) if newest else None
        self._arm.last_update = newest[1] if newest else redone_after or 0
        self._arm.metrics = latest.metrics if latest else {}
        self._arm.updated_at = latest.time if latest else None
        self._arm.loss = loss if isinstance(loss := self._arm.metrics.get("loss"), float) else None
        self._arm.seconds_per_update = next(filter(None, map(_pace, reversed(self._attempt.allocations))), None)
        self._arm.until = min((n for n in (self._history.spec.target, self._attempt.total) if n), default=None)


def _pace(row: Allocation) -> float | None:
    updates = (row.last_update or 0) - (row.first_update or 0)
    return ((row.last_update_at or 0.0) - (row.first_update_at or 0.0)) / updates if updates else None
