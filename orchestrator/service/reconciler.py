"""One pass over some arms: ask each scheduler once, mend each chain, and index what happened."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import select

from orchestrator.job.chain import Chain
from orchestrator.job.directory import ArmDirectory
from orchestrator.rules.history import ArmRecord, History, State
from orchestrator.rules.observation import Observation, jobs_of_interest
from orchestrator.schedulers.base import Scheduler, SchedulerError
from orchestrator.schedulers.choose import queue_key, scheduler_for
from orchestrator.service.eviction import evict_if_frozen
from orchestrator.store.database import Database
from orchestrator.store.index import index, lock_arm, set_state
from orchestrator.store.models import Arm, Event
from trainonce.clock import Clock
from trainonce.errors import DamagedRecordError, NewerFormatError

log = logging.getLogger(__name__)
_TROUBLE = (OSError, DamagedRecordError, NewerFormatError)


@dataclass(frozen=True)
class _Opened:
    id: int
    attempts: list[tuple[ArmDirectory, History]]

    @property
    def history(self) -> History:
        return self.attempts[-1][1]


class Reconciler:
    def __init__(self, database: Database, clock: Clock, poll_interval: float) -> None:
        self._database = database
        self._clock = clock
        self._poll_interval = poll_interval
        self._asked: dict[int, float] = {}

    def run(self, arm_ids: Sequence[int], *, ask: bool = False) -> list[str]:
        """Return what went wrong. Without `ask`, Slurm is asked about an arm only once in a poll interval."""
        problems: list[str] = []
        queues: dict[tuple[str, ...], list[_Opened]] = defaultdict(list)
        for arm_id in arm_ids:
            try:
                arm = _Opened(arm_id, [(attempt, attempt.history()) for attempt in self.open(arm_id).attempts()])
            except _TROUBLE as error:
                problems.append(self._report(arm_id, error))
            else:
                queues[queue_key(arm.history.spec.scheduler, arm.history.arm.site)].append(arm)
        for arms in queues.values():
            # Another user's jobs, or another host's, would look as if they had vanished. Those are only indexed.
            scheduler = _scheduler(arms[0])
            jobs = self._observe(arms, ask, problems) if scheduler.within_reach() else {}
            for arm in arms:
                try:
                    for directory, history in arm.attempts if scheduler.within_reach() else ():
                        evict_if_frozen(self._database, directory, history, jobs, self._clock)
                        Chain(directory, _scheduler(arm), self._clock).advance(jobs)
                    index(self._database, arm.id, arm.attempts[-1][0], jobs, self._clock.now())
                except _TROUBLE as error:
                    problems.append(self._report(arm.id, error))
        return problems

    def open(self, arm_id: int) -> ArmDirectory:
        """The arm's directory, made now if whoever recorded the arm did not get that far."""
        with self._database.read() as session:
            folder, bound, record = session.execute(
                select(Arm.directory, Arm.bound, Arm.record).where(Arm.id == arm_id)
            ).one()
        directory = ArmDirectory(Path(folder))
        if not bound:
            directory.bind(ArmRecord.model_validate(record))
            with self._database.write() as session:
                lock_arm(session, arm_id).bound = True
        found = directory.arm()
        if found is not None and found.id != record["id"]:
            raise DamagedRecordError(f"{folder} belongs to another arm, from another installation or database.")
        return directory

    def _observe(self, arms: list[_Opened], ask: bool, problems: list[str]) -> Observation:
        now = self._clock.monotonic()
        due = any(now - self._asked.get(arm.id, float("-inf")) >= self._poll_interval for arm in arms)
        wanted = [job for arm in arms for _, history in arm.attempts for job in jobs_of_interest(history)]
        if not wanted or not (ask or due or arms[0].history.spec.scheduler == "local"):
            return {}
        self._asked.update(dict.fromkeys((arm.id for arm in arms), now))
        try:
            return _scheduler(arms[0]).observe(wanted)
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
                    Event(arm_id=arm.id, time=self._clock.now(), kind="fail", message=str(error), alert="failed")
                )
            set_state(session, arm, State.FAILED if gone else State(arm.state), str(error), self._clock.now())
            arm.next_step = "Its directory cannot be read. Check that its file system is mounted."
            arm.version += 1
            return f"{arm.full_name}: {error}"


def _scheduler(arm: _Opened) -> Scheduler:
    return scheduler_for(arm.history.spec.scheduler, arm.history.arm.site)
