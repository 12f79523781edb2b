"""One pass over some arms: ask each scheduler once, mend each chain, and index what happened.

Most passes find every arm at rest, so what acts on one is imported only where it is needed.
"""

import itertools
import logging
import os
import socket
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.errors import ConflictError, NotFoundError, NotInSightError, UnavailableError
from orchestrator.model.history import History
from orchestrator.model.observation import Observation, jobs_of_interest, queue_key
from orchestrator.model.paths import ArmPaths
from orchestrator.model.reasons import Reason, code_of
from orchestrator.model.records import ArmRecord, RenameRequest, State
from orchestrator.rules.forecast import scheduler_start
from orchestrator.rules.state import code_of_state
from orchestrator.schedulers.base import SchedulerError
from orchestrator.schemas.filters import Selection
from orchestrator.schemas.views import Pass
from orchestrator.service.context import Context
from orchestrator.service.new_arms import make_directories
from orchestrator.service.roots import note_root
from orchestrator.store import polls, records
from orchestrator.store.forecasts import note_scheduler_starts
from orchestrator.store.index import index, lock_arm, set_state, wake
from orchestrator.store.selection import named
from orchestrator.store.tables import ArmRow, EventRow
from orchestrator.store.unchanged import Rest, files_are_still, jobs_are_still, jobs_of
from trainonce.errors import DamagedRecordError, NewerFormatError, TrainonceError
from trainonce.hashing import hash_json

log = logging.getLogger(__name__)
_FEW = 100
_GENERATIONS = 20  # of branches from branches, that news reaches in one go
_TROUBLE = (OSError, NotInSightError, DamagedRecordError, NewerFormatError)


class GoneError(DamagedRecordError):
    def __init__(self, directory: ArmDirectory) -> None:
        super().__init__(Reason.DIRECTORY_GONE.words(path=directory.paths.record))
        self.directory = directory


class _NotBoundError(UnavailableError):
    pass


class _DeletedError(NotFoundError):
    pass


_NEXT_STEPS = {
    NewerFormatError: "A later release has written to its directory. Upgrade trainonce.",
    GoneError: "Restore its directory from a backup, restart it from zero, or delete it.",
    ConflictError: "Do what the reason says.",
    DamagedRecordError: "Restore what the reason names from a backup.",
    Exception: "Its directory could not be read. Check that its file system is mounted, or use another host.",
}


@dataclass(frozen=True)
class _Opened:
    id: int
    attempts: list[tuple[ArmDirectory, History]]

    @property
    def history(self) -> History:
        return self.attempts[-1][1]


@dataclass
class _Queue:
    opened: list[_Opened] = field(default_factory=list)
    resting: dict[int, Rest] = field(default_factory=dict)


def reconcile(context: Context, arm_ids: Sequence[int], *, ask: bool = False) -> list[str]:
    """Return what went wrong. Without `ask`, Slurm is asked only once in a poll interval, by anyone."""
    problems: list[str] = []
    settled = make_directories(context, arm_ids) if arm_ids else set()
    arm_ids = [each for each in arm_ids if each not in settled]
    for _ in range(_GENERATIONS):
        if arm_ids:
            arm_ids = _with_news(context, _pass(context, arm_ids, ask, problems))
    return list(dict.fromkeys(problems))


def _pass(context: Context, arm_ids: Sequence[int], ask: bool, problems: list[str]) -> set[str]:
    """Return the directories of the arms' parents and branches, which it may have written to."""
    relatives: set[str] = set()
    queues: dict[tuple[str, ...], _Queue] = defaultdict(_Queue)
    resting = _resting(context, arm_ids)
    for arm_id in arm_ids:  # so a parent knows of its branches before its first job is queued
        context.make_way()
        if rest := resting.get(arm_id):
            queues[tuple(rest["queue"])].resting[arm_id] = rest
        elif arm := _read(context, arm_id, problems):
            queues[queue_key(arm.history.spec.scheduler, arm.history.site)].opened.append(arm)
    for key, queue in queues.items():
        jobs = _observe(context, key, queue, arm_ids, ask, problems)
        now = context.clock.now()
        stirred = [arm_id for arm_id, rest in queue.resting.items() if jobs and not jobs_are_still(rest, jobs, now)]
        starts = {arm_id: scheduler_start(jobs, jobs_of(rest)) for arm_id, rest in queue.resting.items() if jobs}
        note_scheduler_starts(context.database, {arm_id: start for arm_id, start in starts.items() if start})
        for each in itertools.chain(queue.opened, filter(None, (_read(context, each, problems) for each in stirred))):
            context.make_way()
            try:
                _mend_and_index(context, each, jobs)
            except _TROUBLE as error:
                problems.append(_report(context, each.id, error))
            relatives.update(branch.directory or "" for branch in each.history.branches_here)
            relatives.update([each.history.spec.branch.directory] if each.history.spec.branch else [])
    return relatives


def _with_news(context: Context, directories: set[str]) -> list[int]:
    """Of those arms, the ones with a request that the database has not seen."""
    ids, wanted = [], sorted(directories)
    for start in range(0, len(wanted), _FEW):
        query = select(ArmRow.id, ArmRow.directory, ArmRow.requests_read)
        with context.database.read() as session:
            rows = session.execute(query.where(ArmRow.directory.in_(wanted[start : start + _FEW]))).all()
        ids += [arm_id for arm_id, folder, read in rows if os.path.exists(ArmPaths(Path(folder)).request(read + 1))]
    for arm_id in ids:
        wake(context.database, arm_id)
    return sorted(ids)


def reconcile_active(context: Context, names: Sequence[str] = (), *, ask: bool) -> tuple[list[int], list[str]]:
    """Return the ids of the arms that were active, and what went wrong."""
    _survey_all_once(context)
    ids = [arm_id for arm_id, active in find_ids(context, names).items() if active]
    return ids, reconcile(context, ids, ask=ask)


def tick(context: Context, names: Sequence[str] = ()) -> Pass:
    ids, problems = reconcile_active(context, names, ask=True)
    return Pass(arms=[*context.summaries(ids).values()], problems=[*problems, *context.alerts.deliver(patient=False)])


def refresh(context: Context, campaign: str, arm: str) -> None:
    """Before a report of one arm."""
    context.refreshes.unless_crowded(lambda: reconcile(context, [context.arm_id(campaign, arm)]))


def find_ids(context: Context, names: Sequence[str], which: Selection | None = None) -> dict[int, bool]:
    """Whether each arm that the names mean is active, by id, in order. No names mean all that are active."""
    if any(name.removeprefix("local-").isdigit() for name in names):
        reconcile_active(context, ask=False)  # a job that a job has queued is not in the database until someone looks
    with context.database.read() as session:
        if names:
            return {arm.id: arm.active for arm in named(session, names, archived=bool(which and which.archived))}
        return dict.fromkeys(session.scalars(select(ArmRow.id).where(ArmRow.active).order_by(ArmRow.id)), True)


def open_arm(context: Context, arm_id: int, *, check_records: bool = True) -> ArmDirectory:
    """The arm's directory, made now if whoever recorded the arm did not get that far.

    Checking its records reads them all. Only a caller that will not act on them may do without.
    """
    with context.database.read() as session:
        query = select(ArmRow.name, ArmRow.directory, ArmRow.bound, ArmRow.record).where(ArmRow.id == arm_id)
        if (row := session.execute(query).one_or_none()) is None:
            raise _DeletedError("The arm has just been deleted.")
    name, folder, bound, record = row
    if name != Path(folder).name:
        folder = _move(context, arm_id, Path(folder), name)
    directory = ArmDirectory(Path(folder))
    if not bound and record["site"]["uid"] != os.getuid():  # its user could not read what we would write
        raise _NotBoundError(f"{folder} is yet to be made, by the next command of {record['by']}.")
    if not bound:
        directory.bind(ArmRecord.model_validate(record))
        with context.database.write() as session:
            lock_arm(session, arm_id).bound = True
    found = directory.arm() or _bring_back(context, arm_id, directory, ArmRecord.model_validate(record))
    if found.id != record["id"]:
        raise DamagedRecordError(
            f"{folder} belongs to another arm, from another installation or database. Move that one away."
        )
    note_root(context.settings.home, directory.paths.folder.parents[1])
    if check_records:
        records.make_whole(context.database, arm_id, directory, context.clock.now(), ours=not found.spec.outline)
    directory.tighten()
    requests_made = directory.history(allocations=False).requests if check_records else ()
    rename = next((each for each in reversed(requests_made) if isinstance(each, RenameRequest)), None)
    if rename and rename.spec.name != name:
        with suppress(IntegrityError), context.database.write() as session:  # taken meanwhile: it keeps its old one
            lock_arm(session, arm_id).name = rename.spec.name
        return ArmDirectory(Path(_move(context, arm_id, Path(folder), rename.spec.name)))
    return directory


def _move(context: Context, arm_id: int, folder: Path, name: str) -> str:
    """The rest of a rename, whose command may have died: the name is the database's, and the directory follows."""
    with context.database.write() as session:
        arm = lock_arm(session, arm_id)
        if arm.name != name:
            raise ConflictError(f"{arm.full_name} was to be renamed, and {name} has been taken since. Rename that arm.")
        if arm.directory == str(folder) and not folder.with_name(name).exists():
            folder.rename(folder.with_name(name))
        arm.directory, arm.rest, arm.active = str(folder.with_name(name)), None, True
        return arm.directory


def make_again_if_gone(context: Context, arm_id: int) -> None:
    """For a restart. The attempt that was deleted is cancelled, or the next pass would take it up again."""
    from orchestrator.service import requests

    try:
        open_arm(context, arm_id)
    except GoneError as error:
        error.directory.storage.make_folder(error.directory.paths.control)
        cancel = partial(requests.cancel, by=context.actor, time=context.clock.now(), now=True)
        open_arm(context, arm_id).request(cancel)


def _bring_back(context: Context, arm_id: int, directory: ArmDirectory, record: ArmRecord) -> ArmRecord:
    """A purge leaves the folders, a deletion leaves what is above them, and a host that lacks the mount has neither."""
    folder, root = directory.paths.folder, directory.paths.folder.parents[1]
    if not directory.is_deleted() and record.site.uid == os.getuid() and not record.spec.outline:
        if restored := directory.restore({directory.paths.record.name: record.model_dump(mode="json")}):
            records.note_restored(context.database, arm_id, restored, context.clock.now())
        return record
    names, at_home = directory.storage.names, record.site.host == socket.gethostname()
    mounted = (root / ".trainonce").is_dir() or (at_home and len(root.parts) > 2 and bool(names(root.parent)))
    if mounted and (at_home or context.clock.now() - record.time > record.site.visible_within):
        raise GoneError(directory)
    raise NotInSightError(f"{folder} could not be seen from {socket.gethostname()}. Is its file system mounted there?")


def read_code(folder: Path, reason: str) -> Reason | None:
    """The code of an arm's reason. The database holds only its words."""
    try:
        return code_of_state(ArmDirectory(folder).attempts()[-1].history())
    except _TROUBLE:  # which its reason then tells of
        return Reason.DIRECTORY_GONE if code_of(reason) is Reason.DIRECTORY_GONE else None


def _resting(context: Context, arm_ids: Sequence[int]) -> dict[int, Rest]:
    with context.database.read() as session:
        query = select(ArmRow.id, ArmRow.rest).where(ArmRow.active, ArmRow.rest.is_not(None))
        rows = session.execute(query.where(ArmRow.id.in_(arm_ids)) if len(arm_ids) < _FEW else query).all()
    wanted = set(arm_ids)
    return {arm_id: rest for arm_id, rest in rows if arm_id in wanted and rest and files_are_still(rest)}


def _read(context: Context, arm_id: int, problems: list[str]) -> _Opened | None:
    try:
        directory = open_arm(context, arm_id)
        _follow_its_parent(context, directory.attempts()[-1])
        return _Opened(arm_id, [(attempt, attempt.history()) for attempt in directory.attempts()])
    except (_NotBoundError, _DeletedError):
        return None
    except (*_TROUBLE, ConflictError) as error:
        problems.append(_report(context, arm_id, error))
        return None


def _follow_its_parent(context: Context, directory: ArmDirectory) -> None:
    """For a branch that has not begun: see that its parent knows of it, and that it knows what became of that."""
    history = directory.history()
    link = history.spec.branch
    if link is None or not history.needs_its_parent or history.site.uid != os.getuid():
        return
    from orchestrator.chain.dependents import follow_parent
    from orchestrator.service.relatives import id_at, tell_parent

    for folder in {spec.branch.directory for spec in history.specs if spec.branch} - {link.directory}:
        if os.path.isdir(folder) and (former := ArmDirectory(Path(folder))).exists():  # it may be another cluster's
            tell_parent(context, former, history, leaves=True)
    parent: ArmDirectory | None = ArmDirectory(Path(link.directory))
    if parent and not parent.exists():
        try:
            parent = open_arm(context, arm_id) if (arm_id := id_at(context, link.directory)) else None
        except GoneError:
            parent = None
    if parent:
        tell_parent(context, parent, history)
    follow_parent(directory, parent, context.clock)


def _mend_and_index(context: Context, arm: _Opened, jobs: Observation) -> None:
    """Another user's jobs, or another host's, would look as if they had vanished. Those are only indexed."""
    from orchestrator.chain.advance import Chain
    from orchestrator.chain.dependents import Dependents
    from orchestrator.chain.takeover import evict_if_frozen
    from orchestrator.rules.chain import next_actions

    scheduler, settled = context.scheduler_of(arm.history), None
    for directory, history in arm.attempts if scheduler.within_reach() else ():
        evict_if_frozen(directory, history, jobs, context.clock, partial(polls.sighting, context.database))
        settled = Chain(directory, scheduler, context.clock).advance(jobs)
        Dependents(directory, context.schedulers, context.clock).see_to(jobs)
    seen_to = settled
    # An answer that calls for an action, such as a kill, must be acted on until it changes.
    if settled and any(next_actions(each.history(), jobs, context.clock.now()) for each, _ in arm.attempts):
        settled = None
    index(context.database, arm.id, arm.attempts[-1][0], jobs, context.clock.now(), settled)
    # Or it would look as if it had ended, with its last evaluation still to come.
    if seen_to and seen_to.spec.evaluate and not seen_to.completion and arm.attempts[-1][0].history().completion:
        _mend_and_index(context, arm, {})


def _observe(
    context: Context, key: tuple[str, ...], queue: _Queue, covered: Sequence[int], ask: bool, problems: list[str]
) -> Observation:
    wanted = [job for arm in queue.opened for _, history in arm.attempts for job in jobs_of_interest(history)]
    if queue.opened:
        from orchestrator.chain.dependents import evaluation_jobs

        wanted += [job for arm in queue.opened for attempt in arm.attempts for job in evaluation_jobs(*attempt)]
    if not (wanted or queue.resting) or (
        queue.opened and not context.scheduler_of(queue.opened[0].history).within_reach()
    ):
        return {}
    if key[0] != "local":
        ids, now = [*(arm.id for arm in queue.opened), *queue.resting], context.clock.now()
        if not (
            ask
            or polls.take_turn(
                context.database, " ".join(key), ids, covered, now, context.settings.seconds_between_polls
            )
        ):
            return {}
        polls.note_asked(context.database, ids, now)
    any_arm = queue.opened[0] if queue.opened else _read(context, next(iter(queue.resting)), problems)
    if any_arm is None or not context.scheduler_of(any_arm.history).within_reach():
        return {}
    try:
        return context.scheduler_of(any_arm.history).observe(
            [*wanted, *(job for rest in queue.resting.values() for job in jobs_of(rest))]
        )
    except SchedulerError as error:
        problems.append(f"The scheduler gave no answer: {error}")
        log.warning("%s", problems[-1])
        return {}


def _report(context: Context, arm_id: int, error: Exception) -> str:
    """Only the database hears of this, so the arm is itself again once its directory is."""
    with context.database.write() as session:
        if session.get(ArmRow, arm_id) is None:
            return "An arm was deleted while it was being read."
        arm = lock_arm(session, arm_id)
        gone = isinstance(error, DamagedRecordError) and (State(arm.state).moving or arm.state == State.HELD)
        if gone:
            session.add(
                EventRow(arm_id=arm.id, time=context.clock.now(), kind="fail", message=str(error), alert="failed")
            )
        set_state(session, arm, State.FAILED if gone else State(arm.state), str(error), context.clock.now())
        arm.next_step = next(step for kind, step in _NEXT_STEPS.items() if isinstance(error, kind))
        arm.rest = None
        arm.version += 1
        return f"{arm.full_name}: {error}"


def _survey_all_once(context: Context) -> None:
    """An arm that has ended may never be opened again, yet its files hold its secrets, and its root must be known."""
    with suppress(TrainonceError):
        context.settings.make_home()
    done = context.settings.home / f"surveyed-{hash_json(str(context.database.engine.url))[:12]}"
    if done.exists():
        return
    with context.database.read() as session:
        folders = session.scalars(select(ArmRow.directory)).all()
    for folder in folders:
        with suppress(TrainonceError, OSError):  # whoever opens it next reports that, and tries again
            note_root(context.settings.home, Path(folder).parents[1])
            ArmDirectory(Path(folder)).tighten()
    with suppress(TrainonceError, OSError):
        done.touch()
