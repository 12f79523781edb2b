"""What follows from the records of an arm directory alone."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

from orchestrator.model.arm import ArmSpec
from orchestrator.model.records import (
    ArmRecord,
    Ending,
    Handoff,
    Intent,
    Outcome,
    Request,
    Site,
    Start,
    Submission,
    Unanswered,
)

_LEAVING = ("handoff", "bundled")


@dataclass(frozen=True)
class Allocation:
    number: int
    intent: Intent
    submission: Submission | None = None
    start: Start | None = None
    ending: Ending | None = None
    unanswered: Unanswered | None = None

    @property
    def token(self) -> str:
        return self.intent.token

    @property
    def job_id(self) -> str | None:
        known = self.intent.joined or self.submission or self.start
        return known.job_id if known else None

    @property
    def trains(self) -> bool:
        return self.intent.purpose == "train"

    @property
    def started(self) -> bool:
        return self.start is not None and self.start.withdrawn is None

    @property
    def pending(self) -> bool:
        return self.start is None and self.ending is None

    @property
    def running(self) -> bool:
        return self.started and self.ending is None


@dataclass(frozen=True)
class History:
    """One attempt's allocations, with all of the arm's requests."""

    arm: ArmRecord
    requests: tuple[Request, ...] = ()
    allocations: tuple[Allocation, ...] = ()
    attempt: int = 1

    @cached_property
    def own_requests(self) -> tuple[Request, ...]:
        """From the restart that began this attempt, up to the one that ended it."""
        attempts = itertools.accumulate((request.kind == "restart" for request in self.requests), initial=1)
        next(attempts)
        return tuple(
            request for request, attempt in zip(self.requests, attempts, strict=True) if attempt == self.attempt
        )

    @cached_property
    def replaced_by(self) -> Request | None:
        restarts = [request for request in self.requests if request.kind == "restart"]
        return restarts[self.attempt - 1] if len(restarts) >= self.attempt else None

    @cached_property
    def spec(self) -> ArmSpec:
        return next((request.spec for request in reversed(self.own_requests) if request.spec), self.arm.spec)

    @property
    def specs(self) -> list[ArmSpec]:
        """Every one that the arm has had, in any attempt."""
        return [self.arm.spec, *(request.spec for request in self.requests if request.spec)]

    @cached_property
    def site(self) -> Site:
        return next((request.site for request in reversed(self.requests) if request.site), self.arm.site)

    @cached_property
    def standing(self) -> Request | None:
        """The last request that says whether this attempt goes on. A reclaim undoes its hand-off."""
        standing = before_leaving = None
        for request in self.own_requests:
            if request.kind == "reclaim":
                standing = before_leaving
            elif request.kind in _LEAVING:
                standing = request
            elif request.kind not in ("amend", "reseal"):
                standing = before_leaving = request
        return standing

    @cached_property
    def halt(self) -> Request | None:
        """The cancel, failure, hand-off or restart that has stopped this attempt, if one has."""
        last = self.standing
        return last if last and last.kind in ("cancel", "fail", *_LEAVING) else self.replaced_by

    @property
    def handed_off(self) -> Handoff | None:
        return self.standing.handoff if self.standing and self.standing.kind in _LEAVING else None

    @property
    def failure_before_leaving(self) -> Request | None:
        before = len(self.requests) - sum(
            1 for _ in itertools.takewhile(lambda each: each.kind in _LEAVING, self.requests[::-1])
        )
        halt = replace(self, requests=self.requests[:before]).halt
        return halt if halt and halt.kind == "fail" else None

    @property
    def held(self) -> bool:
        return self.standing.hold if self.standing else self.arm.held

    def has_lifted(self, handoff_id: str) -> bool:
        """Whether the arm has come back since that hand-off."""
        ids = [request.handoff.id if request.handoff else None for request in self.requests]
        later = self.requests[ids.index(handoff_id) :] if handoff_id in ids else ()
        return any(request.kind in ("adopt", "reclaim") for request in later)

    @cached_property
    def adoption(self) -> Request | None:
        return next((request for request in reversed(self.own_requests) if request.kind == "adopt"), None)

    @cached_property
    def allocations_here(self) -> tuple[Allocation, ...]:
        """Those since the arm was last adopted. This scheduler knows nothing of the others' jobs."""
        newest = next((request for request in reversed(self.requests) if request.kind == "adopt"), None)
        if self.adoption is newest:
            return self.allocations[newest.after if newest else 0 :]
        restarts = itertools.takewhile(lambda request: request is not newest, self.requests)
        adopted_in = 1 + sum(request.kind == "restart" for request in restarts)
        return self.allocations if self.attempt > adopted_in else ()

    @property
    def sealed(self) -> int | None:
        """The highest update that an ended allocation knew to be saved."""
        known = (allocation.ending.sealed for allocation in self.allocations if allocation.ending)
        return max((update for update in known if update is not None), default=None)

    @property
    def last_sealed(self) -> int:
        """The update that the latest allocation to know of one left saved, or 0. A fallback puts it below `sealed`."""
        endings = (allocation.ending for allocation in reversed(self.allocations))
        return next((ending.sealed for ending in endings if ending and ending.sealed), 0)

    @cached_property
    def completed_by(self) -> Allocation | None:
        for allocation in reversed(self.allocations):
            last = allocation.ending
            if last is None or not (allocation.started and allocation.trains):
                continue
            if last.outcome is Outcome.FINISHED:
                if allocation.number <= self._reopened:
                    return None
                target, adoption = self.spec.target, self.adoption
                brought = max((each.update for each in adoption.checkpoints), default=0) if adoption else 0
                if adoption and allocation.number <= adoption.after and brought < (last.sealed or 0):
                    return None  # its last checkpoint was damaged on the way
                return (
                    allocation
                    if last.until == target or (target is not None and target <= (last.sealed or 0))
                    else None
                )
            if last.sealed is not None:
                break
        return None

    @property
    def _reopened(self) -> int:
        return max((request.reopens for request in self.own_requests), default=0)

    @property
    def lengthened_at(self) -> int | None:
        """The update at which the script had reached its own end, before a change that may move it was accepted."""
        ending = self.allocations[self._reopened - 1].ending if 0 < self._reopened <= len(self.allocations) else None
        return ending.sealed if ending and ending.at_its_own_end else None

    @property
    def completion(self) -> Ending | None:
        return self.completed_by.ending if self.completed_by else None

    @property
    def goes_on(self) -> bool:
        return not (self.held or self.halt or self.completion)

    def forgiven(self, allocation: Allocation) -> bool:
        resume = next((each for each in reversed(self.own_requests) if each.kind in ("resume", "adopt")), None)
        return resume is not None and allocation.number <= resume.after and allocation.number not in resume.live

    def accounts_for(self, allocation: Allocation) -> bool:
        """Whether we know already why this allocation's job was cancelled."""
        evicted = allocation.ending is not None and allocation.ending.evicted
        return evicted or any(allocation.number in request.allocations for request in self.own_requests)

    @property
    def running(self) -> bool:
        return any(allocation.running for allocation in self.allocations)

    @property
    def open_numbers(self) -> tuple[int, ...]:
        return tuple(allocation.number for allocation in self.allocations if allocation.ending is None)
