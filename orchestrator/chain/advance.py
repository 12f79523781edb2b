"""Carries out the chain rule. The service, the command line and jobs all queue through this one routine.

Its caller may die between any two lines: whoever comes next finishes the work from the records.
"""

import logging
import os
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import assert_never

from orchestrator.armdir import spare_records
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.environment import EnvironmentGoneError, recorded_environment
from orchestrator.armdir.runtime import copy_of, module_command
from orchestrator.chain.budget import hold_if_spent
from orchestrator.clock import Clock
from orchestrator.model.arm import ArmSpec
from orchestrator.model.evaluation import Evaluation
from orchestrator.model.history import Allocation, History
from orchestrator.model.observation import JobStatus, Observation, Phase, jobs_of_interest, reference
from orchestrator.model.paths import ArmPaths
from orchestrator.model.reasons import Reason
from orchestrator.model.records import Ending, FailRequest, Intent, Outcome, Runtime, Site, Start, Submission
from orchestrator.rules import chain as rule
from orchestrator.schedulers.base import JobRequest, RefusedError, Scheduler, SchedulerError
from orchestrator.schedulers.choose import scheduler_for
from trainonce.errors import TrainonceError


class Turns:
    """`policy.max_running`: the arms of a campaign take turns, with no daemon to hand them out.

        CAMPAIGN/.turns/2/000005    the fifth holder of turn 2, created once

    A turn is free when its holder has nothing left to run. An arm needs one to queue any job, so one that loses
    its turn in a race with its own `resume` runs beyond the limit for one chunk at most.
    """

    def __init__(self, directory: ArmDirectory, limit: int) -> None:
        self._storage = directory.storage
        self._campaign, self._name = directory.paths.folder.parent, directory.paths.folder.name
        self._turns = [self._campaign / ".turns" / str(number) for number in range(1, limit + 1)]

    def held(self) -> bool:
        return any(self._holder(turn)[1] == self._name for turn in self._turns)

    def take(self) -> bool:
        """Whether this arm has a turn now."""
        if self.held():
            return True
        for turn in self._turns:
            count, name = self._holder(turn)
            found = self._newest_attempt(name) if name else None
            if found is None or is_done(found[1]):
                self._storage.make_folder(turn)
                # The same arm may be taking it in another process.
                if self._storage.create(turn / f"{count + 1:06d}", {"arm": self._name}) or self.held():
                    return True
        return False

    def waiting(self) -> Iterator[tuple[ArmDirectory, History]]:
        """The campaign's arms that want a job and have none, in the order of submission."""
        arms = filter(None, map(self._newest_attempt, self._storage.names(self._campaign)))
        for directory, history in sorted(arms, key=lambda arm: arm[1].arm.time):
            if history.goes_on and not (history.open_numbers or history.awaits_origin):
                yield directory, history

    def _holder(self, turn: Path) -> tuple[int, str | None]:
        count = len(self._storage.names(turn))
        record = self._storage.read(turn / f"{count:06d}")
        return count, record["arm"] if record else None

    def _newest_attempt(self, name: str) -> tuple[ArmDirectory, History] | None:
        try:
            directory = ArmDirectory(self._campaign / name, self._storage).attempts()[-1]
            return directory, directory.history()
        except TrainonceError:  # it was deleted or damaged, and must not hold up the others
            return None


def is_done(history: History) -> bool:
    return (history.awaits_origin or not history.goes_on) and not any(
        allocation.running and allocation.trains for allocation in history.allocations
    )


log = logging.getLogger(__name__)
_MAX_ROUNDS = 20


def job_request(
    spec: ArmSpec,
    site: Site,
    runtime: Runtime | None,
    attempt: int,
    number: int,
    token: str,
    after: tuple[str, ...] = (),
    spare: Path | None = None,
    evaluation: int | None = None,
) -> JobRequest:
    folders = ArmPaths(spec.directory).attempt(attempt)
    paths = (folders.evaluation(evaluation) if evaluation else folders).allocation(number)
    python = site.python if os.path.exists(site.python) else sys.executable
    copy = copy_of(runtime, Path(spec.root)) if runtime else None
    # Queued jobs outlive an upgrade, so this command line must keep working.
    which = f"{evaluation}/{number}" if evaluation else str(number)
    command = [*module_command(python, copy, "orchestrator.job"), str(spec.directory), str(attempt), which]
    command += [str(spare)] if spare else []
    name = f"{re.sub(r'[^A-Za-z0-9_.-]', '_', spec.name)[:40]}{'.eval' if evaluation else ''}.{token}"
    return JobRequest(name, token, spec.resources.shapes[0], after, command, paths.folder, paths.supervisor_log, site)


class Chain:
    def __init__(self, directory: ArmDirectory, scheduler: Scheduler, clock: Clock, me: str | None = None) -> None:
        self._directory = directory
        self._scheduler = scheduler
        self._clock = clock
        self._me = me
        self.answered = True  # whether the scheduler has answered everything since the last `observe` began
        self.ever_answered = False
        self._spared = 0  # how many records

    def observe(self) -> Observation:
        self.answered = True
        try:
            jobs = self._scheduler.observe(jobs_of_interest(self._directory.history()))
        except SchedulerError as error:
            self.answered = False
            log.warning("The scheduler gave no answer: %s", error)
            return {}
        self.ever_answered = True
        return jobs

    def advance(self, jobs: Observation) -> History:
        """Act until there is nothing to do. `jobs` must have been observed before this call."""
        jobs = dict(jobs)
        hold_if_spent(self._directory.whole, self._clock, self._me)
        history = self._directory.history()
        for _ in range(_MAX_ROUNDS):
            actions = rule.next_actions(history, jobs, self._clock.now(), self._me)
            if not actions or (isinstance(actions[0], rule.Submit) and not self._has_a_turn(history)):
                break
            for action in actions:
                self._apply(action, history, jobs)
            history = self._directory.history()  # above all after queuing: a cancel may have come meanwhile
        self._keep_spares(history)
        if is_done(history) and not isinstance(history, Evaluation):
            self._pass_the_turn_on(history)
        return history

    def hold_over(self, history: History) -> bool:
        """For a job that is leaving. Slurm requeues where it takes no new job: in a drained partition, or at a limit.

        If that is granted, the job gets a SIGTERM that means nothing.
        """
        mine = next(each for each in history.allocations if each.token == self._me)
        refusal, number = history.allocations[-1].ending, len(history.allocations) + 1
        if not (refusal and mine.job_id and rule.can_hold_over(history, mine)):
            return False
        now, requests = self._clock.now(), len(history.requests)
        anew = {"token": secrets.token_hex(8), "time": now, "requests": requests, "behind": (), "held_over": True}
        if not self._directory.intend(number, mine.intent.model_copy(update={**anew, "in_place": False})):
            return False
        self._directory.record_submission(number, mine.submission or Submission(job_id=mine.job_id))
        self._keep_spares(self._directory.history())  # the requeue may end this process
        try:
            self._scheduler.requeue(mine.job_id)
        except SchedulerError as error:  # it may have been done all the same, which this job's fate will show
            log.warning("It is not known whether this job was requeued: %s", error)
        except RefusedError as error:
            log.warning("This job could not be requeued: %s", error)
            self.answered &= not error.temporary
            self._directory.start(number, Start(time=now, withdrawn=refusal))
            self._directory.end(number, refusal)
            return False
        self.advance({})  # a cancel may have come meanwhile
        return True

    def go_on_in_place(self, mine: Allocation, *, behind: tuple[str, ...] = ()) -> int | None:
        """For a job whose allocation has ended, and which keeps its nodes. Return the number of its new one."""
        assert mine.start is not None
        token = secrets.token_hex(8)
        while True:
            history, now = self._directory.history(), self._clock.now()
            number, requests = len(history.allocations) + 1, len(history.requests)
            anew = {"token": token, "time": now, "requests": requests, "behind": behind, "held_over": False}
            if self._directory.intend(number, mine.intent.model_copy(update={**anew, "in_place": True})):
                break
            self._clock.sleep(history.site.lease_ttl / 20)  # another's record of that number may be slow to show
        self._directory.record_submission(number, mine.submission or Submission(job_id=mine.job_id or ""))
        start = mine.start.model_copy(update={"time": now, "ahead_since": mine.ahead_since if behind else None})
        return number if self._directory.start(number, start) else None

    def _keep_spares(self, history: History) -> None:
        if history.allocations and len(self._directory.records) > self._spared:
            self._spared = len(self._directory.records)
            if spare := spare_records.spare_of(history):
                spare_records.keep(self._directory, spare)

    def _has_a_turn(self, history: History) -> bool:
        limit = history.spec.policy.max_running
        return limit is None or not history.goes_on or Turns(self._directory, limit).take()

    def _pass_the_turn_on(self, history: History) -> None:
        turns = Turns(self._directory, history.spec.policy.max_running or 0)
        for directory, other in turns.waiting() if turns.held() else ():
            scheduler = scheduler_for(other.spec.scheduler, other.site)
            if scheduler.within_reach():
                Chain(directory, scheduler, self._clock).advance({})
            if not turns.held():
                return

    def _apply(self, action: rule.Action, history: History, jobs: dict[str, JobStatus]) -> None:
        match action:
            case rule.Submit():
                self._submit(history, action)
            case rule.RecordJob(allocation, submission):
                self._directory.record_submission(allocation.number, submission)
            case rule.Withdraw(allocation, ending):
                self._withdraw(allocation, self._explained(allocation, ending), jobs.pop(allocation.token, None))
            case rule.Close(allocation, ending):
                sealed = self._directory.sealed_by(allocation.number)
                self._directory.end(allocation.number, ending.model_copy(update={"sealed": sealed}))
            case rule.Halt(request):
                self._directory.append(history, request)
            case rule.RemoveJob(allocation):
                del jobs[allocation.token]
                self._cancel(allocation)
            case _:
                assert_never(action)

    def _explained(self, allocation: Allocation, ending: Ending) -> Ending:
        """Why no supervisor started, only the shell or Python that tried can have told."""
        if ending.code is not Reason.NO_SUPERVISOR or allocation.start:
            return ending
        from orchestrator.armdir.logs import last_words  # with all of a chunk's events, which a command rarely needs

        said = last_words(self._directory.allocation(allocation.number).supervisor_log)
        why = f"Its log says: {said}" if said else "It left no log, or that was purged. Can the nodes see the root?"
        return ending.model_copy(update={"reason": f"{ending.reason} {why}"})

    def _submit(self, history: History, action: rule.Submit) -> None:
        try:
            environment = recorded_environment(history)
        except EnvironmentGoneError as error:
            if isinstance(history, Evaluation):
                self._refuse(history, action, str(error))
            elif not history.running:  # a job that runs has it, and may use up its time
                failure = FailRequest(
                    time=self._clock.now(), by="trainonce", reason=str(error), code=Reason.ENVIRONMENT_GONE
                )
                self._directory.append(history, failure)
            return
        token, slot, spare = secrets.token_hex(8), action.slot, spare_records.spare_of(history)
        spec, site, evaluation = history.spec, history.site, history.number if isinstance(history, Evaluation) else None
        job = job_request(
            spec, site, history.runtime, history.attempt, action.number, token, slot.after, spare, evaluation
        )
        job = replace(job, avoid=slot.avoid, resources=action.resources, environment=environment)
        intent = Intent(
            token=token,
            name=job.name,
            time=self._clock.now(),
            resources=job.resources,
            avoid=slot.avoid,
            purpose=slot.purpose,
            shape=action.shape,
            requests=len(history.requests),
            behind=slot.after,
            runtime=history.runtime,
            environment=history.site.recorded,
        )
        if not self._directory.intend(action.number, intent):
            return
        allocation = Allocation(action.number, intent)
        self._directory.storage.write_text(
            self._directory.allocation(action.number).script, self._scheduler.script(job)
        )
        try:
            submission = self._scheduler.submit(job)
        except SchedulerError as error:
            log.warning("It is not known whether job %s was queued: %s", job.name, error)
            self._directory.record_no_answer(action.number, str(error))
            return
        except RefusedError as error:
            if not self._exists_anyway(allocation):
                ending = rule.ending_of_refusal(history, job.resources, str(error), error.temporary, self._clock.now())
                self._withdraw(allocation, ending, None)
            return
        self._directory.record_submission(action.number, submission)
        allocation = self._directory.history().allocations[action.number - 1]
        if allocation.start and allocation.start.withdrawn:  # too early for its withdrawer to remove the job
            self._cancel(allocation)

    def _refuse(self, history: History, action: rule.Submit, why: str) -> None:
        now, token, requests = self._clock.now(), secrets.token_hex(8), len(history.requests)
        intent = Intent(
            token=token, name=token, time=now, resources=action.resources, purpose="evaluate", requests=requests
        )
        ending = Ending(outcome=Outcome.REFUSED, code=Reason.ENVIRONMENT_GONE, reason=why, time=now, fatal=True)
        if not history.running and self._directory.intend(action.number, intent):
            self._withdraw(Allocation(action.number, intent), ending, JobStatus(Phase.ENDED))

    def _exists_anyway(self, allocation: Allocation) -> bool:
        with suppress(SchedulerError):
            status = self._scheduler.observe([reference(allocation)])[allocation.token]
            if status.alive:  # of some requests that it refuses, Slurm keeps a record as a FAILED job
                self._directory.record_submission(allocation.number, status.submission())
                return True
        return False

    def _withdraw(self, allocation: Allocation, ending: Ending, status: JobStatus | None) -> None:
        if allocation.start is None:
            if not self._directory.start(allocation.number, Start(time=self._clock.now(), withdrawn=ending)):
                return  # the job got there first, and will read the requests itself
            allocation = self._directory.history().allocations[allocation.number - 1]
        if status is None or status.phase is not Phase.ENDED:
            self._cancel(allocation)
        self._directory.end(allocation.number, ending)

    def _cancel(self, allocation: Allocation) -> None:
        withdrawn = allocation.start and allocation.start.withdrawn
        if allocation.intent.held_over and withdrawn and withdrawn.back_off:
            return  # it was never requeued, so the job of that id is still another allocation's
        if allocation.intent.in_place and withdrawn:
            return  # its job runs, and leaves by itself
        try:
            self._scheduler.cancel(reference(allocation))
        except SchedulerError as error:  # the next pass sees the job, and tries again
            self.answered = False
            log.warning("Job %s could not be cancelled: %s", allocation.intent.name, error)
