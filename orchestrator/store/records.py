"""The database's copy of each arm's records, from which those that a purge has taken are put back."""

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from orchestrator.armdir import spare_records
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import evaluations_of
from orchestrator.errors import NotInSightError
from orchestrator.model.history import History
from orchestrator.model.records import AdoptRequest
from orchestrator.store.database import Database
from orchestrator.store.tables import AllocationRow, ArmRow, AttemptRow, EventRow, RecordRow
from trainonce.errors import DamagedRecordError

_ARM = "arm.json"  # which is in the arm's own row


def keep(session: Session, arm: ArmRow, directory: ArmDirectory, history: History) -> None:
    """Those that have been read from `directory`. For before `requests_read` is raised."""
    if _has_come_back(history, arm.requests_read):
        session.execute(delete(RecordRow).where(RecordRow.arm_id == arm.id))
    if not history.spec.outline:
        new = directory.records.keys() - {_ARM, *_names(session, arm.id)}
        session.add_all(RecordRow(arm_id=arm.id, name=name, content=directory.records[name]) for name in new)


def make_whole(database: Database, arm_id: int, directory: ArmDirectory, now: float, *, ours: bool) -> None:
    """Nobody may act on a history that is shorter than the one on record: it could lack a cancel."""
    with database.read() as session:
        names = _names(session, arm_id)
        requests = session.scalars(select(ArmRow.requests_read).where(ArmRow.id == arm_id)).one()
        counts = select(AttemptRow.number, func.count()).join(AllocationRow).where(AttemptRow.arm_id == arm_id)
        allocations = dict(session.execute(counts.group_by(AttemptRow.number)).all())
    histories = _read_all(directory)
    if _has_come_back(histories[-1], requests):
        return
    restored = []
    if ours and (lacking := names - directory.records.keys()):
        with database.read() as session:
            rows = session.scalars(select(RecordRow).where(RecordRow.arm_id == arm_id))
            restored = directory.restore({row.name: row.content for row in rows if row.name in lacking})
        histories = _read_all(directory)
    # Jobs may have written more since a command last looked.
    if (spare := spare_records.spare_of(histories[-1])) and (more := spare_records.restore(directory, spare)):
        restored, histories = restored + more, _read_all(directory)
    if restored:
        note_restored(database, arm_id, restored, now)
    # A submission's lack of an answer is not read once the job is known.
    if unseen := sorted(name for name in names - directory.records.keys() if not name.endswith("unanswered.json")):
        raise NotInSightError(f"{directory.paths.folder / unseen[0]} does not show on this host. Try again shortly.")
    # An arm that is coming back gets its later records first.
    shown_by_now = now - histories[-1].site.visible_within
    gaps = [] if histories[-1].handed_off else [attempt.gap(shown_by_now) for attempt in directory.attempts()]
    gaps = [gap for gap in gaps if gap and not directory.is_slow_to_show(gap)]
    gaps += [directory.paths.request(len(histories[-1].requests) + 1)] * (len(histories[-1].requests) < requests)
    for history in histories:
        if len(history.allocations) < allocations.get(history.attempt, 0) and not history.adoption:
            gaps.append(directory.of_attempt(history.attempt).allocation(len(history.allocations) + 1).intent)
    if gap := next(filter(None, gaps), None):
        raise DamagedRecordError(
            f"{gap} is missing, and no copy is left. Without it the arm's history would be wrong. Restore it "
            "from a backup, or go on in a new arm with `submit --from`."
        )


def note_restored(database: Database, arm_id: int, names: list[str], now: float) -> None:
    message = spare_records.describe_restored(names)
    with database.write() as session:
        session.add(EventRow(arm_id=arm_id, time=now, kind="restored", message=message))


def _read_all(directory: ArmDirectory) -> list[History]:
    histories = [attempt.history() for attempt in directory.attempts()]
    for history in histories:
        evaluations_of(directory.of_attempt(history.attempt), history)
    return histories


def _names(session: Session, arm_id: int) -> set[str]:
    return set(session.scalars(select(RecordRow.name).where(RecordRow.arm_id == arm_id)))


def _has_come_back(history: History, requests_read: int) -> bool:
    """Then its records are the bundle's, and may differ from those that it left here."""
    return any(isinstance(request, AdoptRequest) for request in history.requests[requests_read:])
