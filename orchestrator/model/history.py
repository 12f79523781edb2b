"""What follows from the records of an arm directory alone."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, assert_never

from orchestrator.model.arm import ArmSpec
from orchestrator.model.reasons import Reason
from orchestrator.model.records import (
    FIRST_LEVEL,
    AdoptRequest,
    AmendRequest,
    ArmRecord,
    BranchRequest,
    BundledRequest,
    CancelRequest,
    Ending,
    FailRequest,
    Handoff,
    HandoffRequest,
    Intent,
    MoveRequest,
    OriginRequest,
    Outcome,
    ReclaimRequest,
    RenameRequest,
    Request,
    ResealRequest,
    RestartRequest,
    ResumeRequest,
    RollbackRequest,
    Runtime,
    Site,
    Start,
    Submission,
    Unanswered,
    UnknownRequest,
    site_in,
    spec_in,
)

Leaving = HandoffRequest | BundledRequest
Carrying = ResumeRequest | RestartRequest | AdoptRequest | RollbackRequest
Standing = CancelRequest | FailRequest | Carrying | Leaving
Halting = CancelRequest | FailRequest | Leaving | RestartRequest | UnknownRequest


def _level_of(runtime: Runtime | None) -> int:
    """A job with none may have begun before any upgrade."""
    return runtime.level if runtime else FIRST_LEVEL


@dataclass(frozen=True)
class Allocation:
    number: int
    intent: Intent
    submission: Submission | None = None
    start: Start | None = None
    ending: Ending | None = None
    unanswered: Unanswered | None = None
    ahead_since: float | None = None  # when it was let wait for nodes, though the job ahead of it had not ended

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
    def level(self) -> int:
        return _level_of(self.intent.runtime)

    @property
    def started(self) -> bool:
        return self.start is not None and self.start.withdrawn is None

    @property
    def pending(self) -> bool:
        return self.start is None and self.ending is None

    @property
    def running(self) -> bool:
        return self.started and self.ending is None

    @property
    def stood_aside(self) -> bool:
        """Whether its job started beside another of the arm's, and left the training to that one."""
        return self.ending is not None and self.ending.code in (Reason.LOST_THE_RACE, Reason.STOOD_BY)

    def gpu_seconds(self, now: float, *, alive: bool = False) -> float:
        """The end of a job that died without a word may be noticed days later, so it counts up to its time limit."""
        if self.start is None or not self.started:
            return 0.0
        resources, ending = self.intent.resources, self.ending
        known = alive or self.intent.joined or (ending and ending.limit)
        seconds = max(0.0, (ending.time if ending else now) - self.start.time)
        return resources.gpus * resources.nodes * (seconds if known else min(seconds, resources.time or seconds))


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
        attempts = itertools.accumulate((isinstance(each, RestartRequest) for each in self.requests), initial=1)
        next(attempts)
        return tuple(
            request for request, attempt in zip(self.requests, attempts, strict=True) if attempt == self.attempt
        )

    @cached_property
    def replaced_by(self) -> RestartRequest | None:
        restarts = [request for request in self.requests if isinstance(request, RestartRequest)]
        return restarts[self.attempt - 1] if len(restarts) >= self.attempt else None

    @cached_property
    def not_understood(self) -> UnknownRequest | None:
        """No later request makes up for it, since it may have changed what those mean."""
        return next((request for request in self.requests if isinstance(request, UnknownRequest)), None)

    @cached_property
    def spec(self) -> ArmSpec:
        return next(filter(None, map(spec_in, reversed(self.own_requests))), self.arm.spec)

    @property
    def specs(self) -> list[ArmSpec]:
        """Every one that the arm has had, in any attempt."""
        return [self.arm.spec, *filter(None, map(spec_in, self.requests))]

    @cached_property
    def site(self) -> Site:
        return next(filter(None, map(site_in, reversed(self.requests))), self.arm.site)

    @cached_property
    def runtime(self) -> Runtime | None:
        """What its next job runs. An adoption leaves any earlier copy behind, under another root."""
        pins = (each.runtime for each in reversed(self.requests) if each.runtime or isinstance(each, AdoptRequest))
        return next(pins, self.arm.runtime)

    @property
    def level(self) -> int:
        """Of the newest kinds of request that its live jobs and its next one all know."""
        return min([_level_of(self.runtime), *(each.level for each in self.allocations if each.ending is None)])

    @cached_property
    def standing(self) -> Standing | None:
        """The last request that says whether this attempt goes on."""
        standing: Standing | None = None
        before_leaving: Standing | None = None
        for request in self.own_requests:
            match request:
                case CancelRequest() | FailRequest():
                    standing = before_leaving = request
                case ResumeRequest() | RestartRequest() | AdoptRequest() | RollbackRequest():
                    standing = before_leaving = request
                case HandoffRequest() | BundledRequest():
                    standing = request
                case ReclaimRequest():
                    standing = before_leaving
                case AmendRequest() | ResealRequest() | UnknownRequest():
                    pass
                case BranchRequest() | OriginRequest() | RenameRequest():
                    pass
                case _:
                    assert_never(request)
        return standing

    @cached_property
    def halt(self) -> Halting | None:
        """The request that has stopped this attempt, if one has."""
        if isinstance(self.standing, CancelRequest | FailRequest | Leaving):
            return self.standing
        return self.replaced_by or self.not_understood

    @property
    def paused(self) -> bool:
        """Whether it was cancelled only to be moved to another release."""
        return isinstance(self.halt, CancelRequest) and self.halt.runtime is not None

    @property
    def out_of_budget(self) -> bool:
        return isinstance(self.halt, CancelRequest) and self.halt.hold

    @property
    def stops_at_once(self) -> bool:
        """Whether its halt does not wait for a save."""
        return isinstance(self.halt, CancelRequest | HandoffRequest) and self.halt.now

    @property
    def handed_off(self) -> Handoff | None:
        return self.standing.handoff if isinstance(self.standing, Leaving) else None

    @property
    def before_leaving(self) -> Self:
        leaving = itertools.takewhile(lambda each: isinstance(each, Leaving), self.requests[::-1])
        return replace(self, requests=self.requests[: len(self.requests) - len(list(leaving))])

    @property
    def failure_before_leaving(self) -> FailRequest | None:
        halt = self.before_leaving.halt
        return halt if isinstance(halt, FailRequest) else None

    @property
    def held(self) -> bool:
        if self.standing is None:
            return self.arm.held
        return isinstance(self.standing, RestartRequest | AdoptRequest) and self.standing.hold

    def moves_since(self, handoff_id: str) -> list[MoveRequest]:
        """From the first request of that hand-off on."""
        moves = (each for each in self.requests if isinstance(each, MoveRequest))
        return list(itertools.dropwhile(lambda each: each.handoff.id != handoff_id, moves))

    def has_lifted(self, handoff_id: str) -> bool:
        """Whether the arm has come back since that hand-off."""
        return any(isinstance(each, AdoptRequest | ReclaimRequest) for each in self.moves_since(handoff_id))

    @cached_property
    def adoption(self) -> AdoptRequest | None:
        return next((each for each in reversed(self.own_requests) if isinstance(each, AdoptRequest)), None)

    @cached_property
    def last_adoption(self) -> AdoptRequest | None:
        """Of any attempt."""
        return next((each for each in reversed(self.requests) if isinstance(each, AdoptRequest)), None)

    @cached_property
    def allocations_here(self) -> tuple[Allocation, ...]:
        """Those since the arm was last adopted. This scheduler knows nothing of the others' jobs."""
        newest = self.last_adoption
        if self.adoption is newest:
            return self.allocations[newest.after if newest else 0 :]
        restarts = itertools.takewhile(lambda request: request is not newest, self.requests)
        adopted_in = 1 + sum(isinstance(request, RestartRequest) for request in restarts)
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
                if allocation.number <= max([self._reopened, *(each.after for each in self.rollbacks)]):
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
        return max((each.reopens for each in self.own_requests if isinstance(each, AmendRequest)), default=0)

    @property
    def lengthened_at(self) -> int | None:
        """The update at which the script had reached its own end, before a change that may move it was accepted."""
        ending = self.allocations[self._reopened - 1].ending if 0 < self._reopened <= len(self.allocations) else None
        return ending.sealed if ending and ending.at_its_own_end else None

    @cached_property
    def rollbacks(self) -> list[RollbackRequest]:
        return [each for each in self.own_requests if isinstance(each, RollbackRequest)]

    def kept_of(self, number: int) -> int | None:
        """The update beyond which a rollback has set aside what that allocation trained."""
        return min((each.to for each in self.rollbacks if number <= each.after), default=None)

    def as_rolled_back(self) -> Self:
        """No ending then tells of a checkpoint that has been set aside."""

        def cut(allocation: Allocation) -> Allocation:
            ending, kept = allocation.ending, self.kept_of(allocation.number)
            if ending is None or kept is None or (ending.sealed or 0) <= kept:
                return allocation
            return replace(allocation, ending=ending.model_copy(update={"sealed": kept, "concluded": False}))

        return replace(self, allocations=tuple(map(cut, self.allocations))) if self.rollbacks else self

    def with_requests(self, *more: Request) -> Self:
        return replace(self, requests=(*self.requests, *more))

    def set_aside_since(self, requests: int, update: int) -> RollbackRequest | None:
        """The rollback that has gone back behind an update, since there were so many requests."""
        later = (each for each in self.requests[requests:] if isinstance(each, RollbackRequest))
        return next((each for each in later if each.to < update and each in self.rollbacks), None)

    @cached_property
    def origin(self) -> OriginRequest | None:
        return next((each for each in reversed(self.own_requests) if isinstance(each, OriginRequest)), None)

    @property
    def needs_its_parent(self) -> bool:
        """Whether it is a branch that is not known to have taken its copy of the origin."""
        return self.spec.branch is not None and self.sealed is None and self.adoption is None

    @property
    def awaits_origin(self) -> bool:
        return self.needs_its_parent and not (self.origin and self.origin.checkpoint)

    @property
    def branched_at(self) -> int | None:
        return self.origin.checkpoint.update if self.origin and self.origin.checkpoint else None

    def turns_at(self, update: int) -> bool:
        """Whether it is meant to go on from that update with another schedule or other data."""
        since = itertools.takewhile(lambda each: each.to >= update, reversed(self.rollbacks))
        return update == self.branched_at or any(each.turns for each in since)

    @cached_property
    def branches(self) -> list[BranchRequest]:
        """Those that begin from this arm, in whichever attempt."""
        newest = {each.id: each for each in self.requests if isinstance(each, BranchRequest)}
        return [each for each in newest.values() if each.directory]

    @property
    def pins(self) -> tuple[int, ...]:
        """The updates that are saved and kept: those of `checkpoints.pin`, and the origins of its branches."""
        return (*self.spec.checkpoints.pin, *(each.update for each in self.branches if each.update))

    @property
    def branches_here(self) -> list[BranchRequest]:
        """Less those that it got on another cluster, whose directories mean nothing on this one."""
        root, roots = self.arm.spec.root, {}
        for request in self.requests:
            if isinstance(request, BranchRequest):
                roots[request.id] = root
            elif isinstance(request, AdoptRequest):
                root = request.spec.root
        return [each for each in self.branches if roots[each.id] == root]

    @property
    def completion(self) -> Ending | None:
        return self.completed_by.ending if self.completed_by else None

    @property
    def goes_on(self) -> bool:
        return not (self.held or self.halt or self.completion)

    def served_by_the_job_of(self, number: int) -> Allocation:
        """That allocation, or the last one that its job has gone on as."""
        name = self.allocations[number - 1].intent.name
        return next(each for each in reversed(self.allocations) if each.intent.name == name)

    def forgiven(self, allocation: Allocation) -> bool:
        for request in reversed(self.own_requests):
            if isinstance(request, ResumeRequest):
                return allocation.number <= request.after and allocation.number not in request.live
            if isinstance(request, AdoptRequest | RollbackRequest):
                return allocation.number <= request.after
        return False

    def accounts_for(self, allocation: Allocation) -> bool:
        """Whether we know already why this allocation's job was cancelled."""
        evicted = allocation.ending is not None and allocation.ending.evicted
        cancels = (request for request in self.own_requests if isinstance(request, CancelRequest))
        return evicted or any(allocation.number in cancel.allocations for cancel in cancels)

    @property
    def running(self) -> bool:
        return any(allocation.running for allocation in self.allocations)

    @property
    def all_confirmed(self) -> bool:
        """Whether the scheduler has named the job of each allocation that waits."""
        return not any(each.pending and each.job_id is None for each in self.allocations)

    @property
    def open_numbers(self) -> tuple[int, ...]:
        return tuple(allocation.number for allocation in self.allocations if allocation.ending is None)
