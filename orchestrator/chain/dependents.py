"""Sees to what waits for an arm's checkpoints: its evaluations and its branches. Jobs and commands both do.

As with the chain, its caller may die between any two lines.
"""

import logging
from functools import partial
from pathlib import Path

from orchestrator.armdir import holds
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import EvaluationDirectory, evaluation_directories, evaluations_of
from orchestrator.chain.advance import Chain
from orchestrator.clock import Clock
from orchestrator.model.history import History
from orchestrator.model.observation import JobRef, Observation, jobs_of_interest
from orchestrator.model.records import Due, Request
from orchestrator.rules import branches
from orchestrator.rules.evaluations import due, wants_a_job
from orchestrator.rules.slots import next_purpose
from orchestrator.schedulers.base import SchedulerError, Schedulers
from trainonce.errors import TrainonceError

log = logging.getLogger(__name__)
# How many evaluations of an arm may have jobs. Sites limit a user's jobs, and the training must get its next one.
BESIDE_THE_TRAINING, AT_MOST = 4, 16


def evaluation_jobs(directory: ArmDirectory, history: History) -> list[JobRef]:
    unsettled = (each for each in evaluations_of(directory, history) if each.open_numbers)
    return [job for each in unsettled for job in jobs_of_interest(each)]


class Dependents:
    def __init__(self, directory: ArmDirectory, schedulers: Schedulers, clock: Clock, me: str | None = None) -> None:
        self._directory = directory
        self._schedulers = schedulers
        self._clock = clock
        self._me = me

    def see_to(self, jobs: Observation | None = None) -> bool:
        """False if the scheduler has left something unconfirmed. `jobs` were observed before this call."""
        return all([self.see_to_branches(), self.see_to_evaluations(jobs)])

    def see_to_evaluations(self, jobs: Observation | None = None) -> bool:
        history = self._directory.history()
        if history.spec.evaluate and not (history.replaced_by or history.handed_off or history.not_understood):
            self._record_what_is_due()
        found = {each: each.history() for each in evaluation_directories(self._directory, history)}
        busy = [each for each, known in found.items() if known.open_numbers]
        waiting = [each for each, known in found.items() if not known.open_numbers and wants_a_job(known)]
        if not (busy or waiting):
            return True
        scheduler, confirmed = self._schedulers(history.spec.scheduler, history.site), True
        try:
            jobs = scheduler.observe(evaluation_jobs(self._directory, history)) if busy and jobs is None else jobs
        except SchedulerError as error:
            log.warning("The scheduler gave no answer: %s", error)
            confirmed = False
        room = _room(history)
        for each in (*busy, *waiting):
            if room > 0 or each in busy:
                chain = Chain(each, scheduler, self._clock, self._me)
                now = chain.advance(jobs or {})
                confirmed &= chain.answered and now.all_confirmed
                room = 0 if _is_put_off(now) else room - bool(now.open_numbers)
        return confirmed

    def see_to_branches(self) -> bool:
        """A branch in trouble must not hold up the others, nor the job that does this."""
        confirmed, folder = True, str(self._directory.paths.folder)
        for each in self._directory.history(allocations=False).branches_here:
            try:
                directory = ArmDirectory(Path(each.directory or ""), self._directory.storage)
                if (arm := directory.arm()) and arm.id == each.id:
                    branch = directory.attempts()[-1]
                    link = branch.history(allocations=False).spec.branch
                    confirmed &= link is None or link.directory != folder or self._see_to_branch(branch)
            except (TrainonceError, OSError) as error:
                log.warning("The branch in %s could not be seen to: %s", each.directory, error)
        return confirmed

    def _see_to_branch(self, branch: ArmDirectory) -> bool:
        told, history = follow_parent(branch, self._directory, self._clock), branch.history()
        scheduler, confirmed = self._schedulers(history.spec.scheduler, history.site), True
        waits = history.needs_its_parent and not history.running
        in_place = history.all_confirmed and all(each.pending or each.ending for each in history.allocations)
        wrong = waits and (bool(next_purpose(history)) != bool(history.open_numbers) or not in_place)
        if wrong and scheduler.within_reach():
            chain = Chain(branch, scheduler, self._clock)
            confirmed = chain.advance(chain.observe()).all_confirmed and chain.answered
        return (not told or Dependents(branch, self._schedulers, self._clock).see_to_branches()) and confirmed

    def _record_what_is_due(self) -> None:
        directory = self._directory
        while True:
            history = directory.history()  # first, so that a rollback after the look sets aside what was seen
            saved, evaluations = holds.sealed_checkpoints(directory, history), evaluations_of(directory, history)
            records = (
                Due(checkpoint=each, time=self._clock.now(), requests=len(history.requests))
                for each in due(history, saved, evaluations)
            )
            numbered = enumerate(records, len(evaluations) + 1)
            if all(EvaluationDirectory(directory, number).begin(record) for number, record in numbered):
                return


def follow_parent(branch: ArmDirectory, parent: ArmDirectory | None, clock: Clock) -> bool:
    """Tell a branch what there is to tell of its origin, and return whether there was anything."""
    told = False
    while branch.request(partial(_next_request, parent, clock)):
        told = True
    return told


def _next_request(directory: ArmDirectory | None, clock: Clock, branch: History) -> Request | None:
    if not branch.needs_its_parent:
        return None
    parent = None
    if directory:
        newest = directory.attempts()[-1]
        history = newest.history()
        parent = branches.Parent(history, holds.sealed_checkpoints(newest, history), newest.hooked())
    return branches.next_request(branch, parent, clock.now())


def _room(history: History) -> int:
    return AT_MOST if not history.goes_on else 0 if _is_put_off(history) else BESIDE_THE_TRAINING


def _is_put_off(history: History) -> bool:
    newest = history.allocations[-1].ending if history.allocations else None
    return newest is not None and newest.back_off
