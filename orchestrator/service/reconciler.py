"""One pass over some arms: ask each scheduler once, mend each chain, and index what happened."""

import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sqlalchemy import select

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.chain.advance import Chain
from orchestrator.chain.eviction import evict_if_frozen
from orchestrator.clock import Clock
from orchestrator.errors import UnavailableError
from orchestrator.model.history import History
from orchestrator.model.observation import Observation, jobs_of_interest, queue_key
from orchestrator.model.reasons import Reason
from orchestrator.model.records import ArmRecord, State
from orchestrator.rules.chain import next_actions
from orchestrator.rules.state import code_of_state
from orchestrator.schedulers.base import Scheduler, SchedulerError
from orchestrator.schedulers.choose import scheduler_for
from orchestrator.store import polls
from orchestrator.store.database import Database
from orchestrator.store.index import index, lock_arm, set_state
from orchestrator.store.tables import ArmRow, EventRow
from orchestrator.store.unchanged import Rest, files_are_still, jobs_are_still, jobs_of
from trainonce.errors import DamagedRecordError, NewerFormatError

log = logging.getLogger(__name__)
_FEW = 100
_TROUBLE = (OSError, DamagedRecordError, NewerFormatError)


class _NotBoundError(UnavailableError):
    pass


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


class Reconciler:
    def __init__(self, database: Database, clock: Clock, poll_interval: float) -> None:
        self._database = database
        self._clock = clock
        self._poll_interval = poll_interval

    def run(self, arm_ids: Sequence[int], *, ask: bool = False) -> list[str]:
        """Return what went wrong. Without `ask`, Slurm is asked only once in a poll interval, by anyone."""
        problems: list[str] = []
        queues: dict[tuple[str, ...], _Queue] = defaultdict(_Queue)
        resting = self._resting(arm_ids)
        for arm_id in arm_ids:
            if rest := resting.get(arm_id):
                queues[tuple(rest["queue"])].resting[arm_id] = rest
            elif arm := self._read(arm_id, problems):
                queues[queue_key(arm.history.spec.scheduler, arm.history.site)].opened.append(arm)
        for key, queue in queues.items():
            jobs = self._observe(key, queue, arm_ids, ask, problems)
            now = self._clock.now()
            stirred = [arm_id for arm_id, rest in queue.resting.items() if jobs and not jobs_are_still(rest, jobs, now)]
            for each in itertools.chain(queue.opened, filter(None, (self._read(each, problems) for each in stirred))):
                try:
                    self._mend_and_index(each, jobs)
                except _TROUBLE as error:
                    problems.append(self._report(each.id, error))
        return problems

    def _resting(self, arm_ids: Sequence[int]) -> dict[int, Rest]:
        with self._database.read() as session:
            query = select(ArmRow.id, ArmRow.rest).where(ArmRow.active, ArmRow.rest.is_not(None))
            rows = session.execute(query.where(ArmRow.id.in_(arm_ids)) if len(arm_ids) < _FEW else query).all()
        wanted = set(arm_ids)
        return {arm_id: rest for arm_id, rest in rows if arm_id in wanted and rest and files_are_still(rest)}

    def _read(self, arm_id: int, problems: list[str]) -> _Opened | None:
        try:
            return _Opened(arm_id, [(attempt, attempt.history()) for attempt in self.open(arm_id).attempts()])
        except _NotBoundError:
            return None
        except _TROUBLE as error:
            problems.append(self._report(arm_id, error))
            return None

    def _mend_and_index(self, arm: _Opened, jobs: Observation) -> None:
        """Another user's jobs, or another host's, would look as if they had vanished. Those are only indexed."""
        scheduler, settled = _scheduler(arm), None
        for directory, history in arm.attempts if scheduler.within_reach() else ():
            evict_if_frozen(directory, history, jobs, self._clock, partial(polls.sighting, self._database))
            settled = Chain(directory, scheduler, self._clock).advance(jobs)
        # An answer that calls for an action, such as a kill, must be acted on until it changes.
        if settled and any(next_actions(each.history(), jobs, self._clock.now()) for each, _ in arm.attempts):
            settled = None
        index(self._database, arm.id, arm.attempts[-1][0], jobs, self._clock.now(), settled)

    def open(self, arm_id: int) -> ArmDirectory:
        """The arm's directory, made now if whoever recorded the arm did not get that far."""
        with self._database.read() as session:
            folder, bound, record = session.execute(
                select(ArmRow.directory, ArmRow.bound, ArmRow.record).where(ArmRow.id == arm_id)
            ).one()
        directory = ArmDirectory(Path(folder))
        if not bound and record["site"]["uid"] != os.getuid():  # its user could not read what we would write
            raise _NotBoundError(f"{folder} is yet to be made, by the next command of {record['by']}.")
        if not bound:
            directory.bind(ArmRecord.model_validate(record))
            with self._database.write() as session:
                lock_arm(session, arm_id).bound = True
        found = directory.arm()
        if found is not None and found.id != record["id"]:
            raise DamagedRecordError(
                f"{folder} belongs to another arm, from another installation or database. Move that one away."
            )
        directory.tighten()
        return directory

    def _observe(
        self, key: tuple[str, ...], queue: _Queue, covered: Sequence[int], ask: bool, problems: list[str]
    ) -> Observation:
        wanted = [job for arm in queue.opened for _, history in arm.attempts for job in jobs_of_interest(history)]
        if not (wanted or queue.resting) or (queue.opened and not _scheduler(queue.opened[0]).within_reach()):
            return {}
        if key[0] != "local":
            ids, now = [*(arm.id for arm in queue.opened), *queue.resting], self._clock.now()
            if not (ask or polls.take_turn(self._database, " ".join(key), ids, covered, now, self._poll_interval)):
                return {}
            polls.note_asked(self._database, ids, now)
        any_arm = queue.opened[0] if queue.opened else self._read(next(iter(queue.resting)), problems)
        if any_arm is None or not _scheduler(any_arm).within_reach():
            return {}
        try:
            return _scheduler(any_arm).observe(
                [*wanted, *(job for rest in queue.resting.values() for job in jobs_of(rest))]
            )
        except SchedulerError as error:
            problems.append(f"The scheduler gave no answer: {error}")
            log.warning("%s", problems[-1])
            return {}

    def _report(self, arm_id: int, error: Exception) -> str:
        """Only the database hears of this, so the arm is itself again once its directory is."""
        with self._database.write() as session:
            arm = lock_arm(session, arm_id)
            gone = isinstance(error, DamagedRecordError) and (State(arm.state).moving or arm.state == State.HELD)
            if gone:
                session.add(
                    EventRow(arm_id=arm.id, time=self._clock.now(), kind="fail", message=str(error), alert="failed")
                )
            set_state(session, arm, State.FAILED if gone else State(arm.state), str(error), self._clock.now())
            arm.next_step = (
                "A later release has written to its directory. Upgrade trainonce."
                if isinstance(error, NewerFormatError)
                else "Its directory cannot be read. Check that its file system is mounted."
            )
            arm.rest = None
            arm.version += 1
            return f"{arm.full_name}: {error}"


def read_code(folder: Path) -> Reason | None:
    """The code of an arm's reason. The database holds only its words."""
    try:
        return code_of_state(ArmDirectory(folder).attempts()[-1].history())
    except _TROUBLE:  # which its reason then tells of
        return None


def _scheduler(arm: _Opened) -> Scheduler:
    return scheduler_for(arm.history.spec.scheduler, arm.history.site)
