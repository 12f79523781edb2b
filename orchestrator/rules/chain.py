"""The one rule that keeps an arm's chain of jobs right: what to do next, given what is known."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.model.history import Allocation, History
from orchestrator.model.observation import Observation, Phase
from orchestrator.model.reasons import Reason
from orchestrator.model.records import Ending, Outcome, Request, Submission, spec_in
from orchestrator.model.resources import Resources
from orchestrator.rules import race
from orchestrator.rules.failures import canceller_named, ending_without_a_word, verdict
from orchestrator.rules.slots import Slot, candidates_for, wanted_slots

JOIN_WITHIN = 5  # lease TTLs
FIRST_BACK_OFF, LONGEST_BACK_OFF = 0.5, 15.0  # in lease TTLs


@dataclass(frozen=True)
class Submit:
    number: int
    slot: Slot
    shape: int  # one of its candidates

    @property
    def resources(self) -> Resources:
        return self.slot.candidates[self.shape]


@dataclass(frozen=True)
class RecordJob:
    allocation: Allocation
    submission: Submission


@dataclass(frozen=True)
class Withdraw:
    """Make sure that an allocation never trains, then remove its job."""

    allocation: Allocation
    ending: Ending


@dataclass(frozen=True)
class Close:
    """Record the end of a job that could not record its own."""

    allocation: Allocation
    ending: Ending


@dataclass(frozen=True)
class Halt:
    request: Request


@dataclass(frozen=True)
class RemoveJob:
    allocation: Allocation


Action = Submit | RecordJob | Withdraw | Close | Halt | RemoveJob


def next_actions(history: History, jobs: Observation, now: float, me: str | None = None) -> list[Action]:
    """`me` is the token of the job that asks, if one does. Apply the actions, read again, and ask again.

    Facts come before verdicts and verdicts before queuing, so that nothing is queued for an arm that is over.
    """
    if history.not_understood:  # whoever wrote that has queued what the arm needs, and it must not be withdrawn
        return []
    facts = list(_record_facts(history, jobs, now, me))
    if facts:
        return facts
    if request := verdict(history, jobs, now, me) if history.goes_on else canceller_named(history, jobs, now):
        return [Halt(request)]
    slots = wanted_slots(history, now)
    return [*_remove_jobs(history, slots, jobs, now, me)] or _queue(history, slots, now, me)


def retry_time(history: History, shape: int, me: str | None = None) -> float:
    """When a scheduler that would not take a job may be asked again. A job that is leaving gets a last try."""
    left = next((a.ending.time for a in history.allocations if a.token == me and a.ending), float("-inf"))
    refusals, shapes = [], race.shapes_of(history)
    for allocation in reversed(history.allocations):
        if allocation.trains and race.shape_of_job(shapes, allocation.intent) not in (shape, None):
            continue
        if not (allocation.ending and allocation.ending.back_off) or history.forgiven(allocation):
            break
        intent = allocation.intent  # another request may fare better
        still_wanted = intent.resources in candidates_for(history, intent.purpose).values()
        if not still_wanted or intent.avoid or allocation.ending.time < left:
            break
        refusals.append(allocation.ending)
    if not refusals:
        return float("-inf")
    ttls = min(LONGEST_BACK_OFF, FIRST_BACK_OFF * 2.0 ** min(len(refusals) - 1, 10))
    return refusals[0].time + ttls * history.site.lease_ttl


def ending_of_refusal(history: History, asked: Resources, why: str, temporary: bool, now: float) -> Ending:
    """What it means that the scheduler would not take the next job."""
    # In maintenance a site can turn away what it took yesterday, in words that sound final.
    taken = (a.intent for a in history.allocations_here if a.started or (a.stood_aside and a.submission))
    taken_before = any(_is_no_more(asked, intent.resources) and not intent.joined for intent in taken)
    if temporary or taken_before or (history.running and len(race.in_the_race(history)) < 2):
        return _unused(Reason.JOB_PUT_OFF, now, said=why.rstrip(".")).model_copy(update={"back_off": True})
    reason = Reason.JOB_REFUSED.words(said=why.rstrip("."))
    return Ending(outcome=Outcome.REFUSED, code=Reason.JOB_REFUSED, reason=reason, time=now, fatal=True)


def can_hold_over(history: History, mine: Allocation) -> bool:
    """Whether the job that is leaving should be requeued, since the scheduler takes no new one and it would do."""
    newest, intent = history.allocations[-1], mine.intent
    refused = newest.ending is not None and newest.ending.back_off and not history.open_numbers
    alike = (intent.runtime, intent.environment) == (history.runtime, history.site.recorded)
    shape = race.shape_of_job(race.shapes_of(history), intent)
    wanted = shape in race.in_the_race(history) or shape in race.dropped_shapes(history)  # if only to queue another
    fits = wanted and mine.trains and not intent.joined
    return history.goes_on and refused and alike and fits and not (mine.ending and mine.ending.evicted)


def eviction(how: str, now: float, sealed: int | None = None) -> Ending:
    """It goes on record before the kill, which could otherwise not be told from a user's scancel."""
    reason = Reason.EVICTED.words(how=how)
    return Ending(outcome=Outcome.CANCELLED, code=Reason.EVICTED, reason=reason, time=now, sealed=sealed, evicted=True)


def _is_no_more(asked: Resources, taken: Resources) -> bool:
    return asked.same_but_for_time(taken) and (
        asked.time == taken.time or (asked.time or math.inf) < (taken.time or 0.0)
    )


def _record_facts(history: History, jobs: Observation, now: float, me: str | None) -> Iterator[Action]:
    for allocation in history.allocations:
        if allocation.ending or allocation.token == me:
            continue
        status = jobs.get(allocation.token)
        if allocation.start and allocation.start.withdrawn:  # whoever withdrew it may have died halfway
            yield Withdraw(allocation, allocation.start.withdrawn)
        elif allocation.intent.joined and allocation.pending:
            if (status and status.over) or now - allocation.intent.time > JOIN_WITHIN * history.site.lease_ttl:
                yield Withdraw(allocation, _unused(Reason.JOIN_CUT_SHORT, now))
        elif status is None:
            continue
        elif allocation.job_id is None and status.job_id:
            yield RecordJob(allocation, status.submission())
        elif allocation.job_id is None and now - allocation.intent.time > history.site.lease_ttl:
            yield Withdraw(allocation, _unused(Reason.SUBMISSION_CUT_SHORT, now))
        elif status.over:
            ending = _ending_of_a_spare_job(history, jobs, allocation, now, me) or ending_without_a_word(
                allocation, status, _another_lives(history, jobs, allocation, me), now
            )
            yield Close(allocation, ending) if allocation.started else Withdraw(allocation, ending)


def _ending_of_a_spare_job(
    history: History, jobs: Observation, allocation: Allocation, now: float, me: str | None
) -> Ending | None:
    """Of a racer or an early successor that is gone, while another job is there to train."""
    if allocation.started:
        first = race.goes_before(history, allocation) if race.is_a_bystander(history, allocation, jobs, me) else None
        return _unused(Reason.STOOD_BY, now, job=first.job_id, why="it was killed.") if first else None
    status = jobs[allocation.token]
    taken_away = status.cause in (Outcome.CANCELLED, Outcome.LOST) or status.phase is Phase.ABSENT
    if not (taken_away and race.races(history) and allocation.trains) or history.running:
        return None
    rivals = (each for each in history.allocations if each.pending and each is not allocation)
    waits = any(each.token not in jobs or jobs[each.token].alive for each in rivals)
    return _unused(Reason.RACER_LEFT, now, job=allocation.job_id) if waits else None


def _another_lives(history: History, jobs: Observation, allocation: Allocation, me: str | None) -> bool:
    """Whether an earlier job was still there when this one went, to queue another in its place."""
    return any(
        other.token == me or (jobs[other.token].alive if other.token in jobs else other.running)
        for other in history.allocations
        if other.started and other is not allocation
    )


def _remove_jobs(
    history: History, slots: list[Slot], jobs: Observation, now: float, me: str | None
) -> Iterator[Action]:
    for allocation in history.allocations:
        status = jobs.get(allocation.token)
        live = status is not None and status.phase in (Phase.PENDING, Phase.RUNNING)
        # It appeared after it was given up, or someone else has ended it.
        withdrawn = allocation.start is not None and not allocation.started  # a start may show later than its ending
        stray = allocation.ending is not None and (allocation.ending.evicted or withdrawn)
        slot = next((slot for slot in slots if slot.purpose == allocation.intent.purpose), None)
        if allocation.pending and slot is None:
            yield Withdraw(allocation, _unused(Reason.NOT_NEEDED, now))
        elif allocation.pending and slot and (why := _why_replaced(history, slot, allocation)):
            yield Withdraw(allocation, _unused(Reason.REPLACED, now, why=why))
        elif (
            allocation.pending and not allocation.intent.in_place and (winner := race.winner_over(history, allocation))
        ):
            yield Withdraw(allocation, _unused(Reason.LOST_THE_RACE, now, job=winner.job_id))
        elif allocation.running and allocation.token != me and history.stops_at_once:
            yield Close(allocation, eviction("on request", now))
        elif live and stray and allocation.token != me:
            yield RemoveJob(allocation)


def _why_replaced(history: History, slot: Slot, waiting: Allocation) -> str | None:
    """None if it fills the slot."""
    intent = waiting.intent
    joins = [allocation for allocation in history.allocations_here if allocation.intent.joined]
    if any(join.number > waiting.number and not join.ending for join in joins):
        return " by a join"
    queued = (each for each in history.allocations[waiting.number :] if each.job_id and not each.ending)
    if race.only_queues(history, waiting) and any(queued):
        return " by one with other resources"
    if intent.joined or intent.in_place or (intent.held_over and len(history.requests) <= intent.requests):
        return None
    if _waits_for_a_shell(waiting, joins):
        return " by one that does not wait for the interactive job"
    if not any(_serves_for(history, waiting, shape, resources) for shape, resources in slot.candidates.items()):
        same = any(intent.resources.same_but_for_time(each) for each in slot.candidates.values())
        return " by one with another time limit" if same else " by one with other resources"
    if intent.runtime not in (None, history.runtime):  # it might not understand what that release has written
        return " by one that runs another release"
    if intent.environment != history.site.recorded:
        return " by one with another environment"
    if intent.avoid != slot.avoid:
        return ", as the nodes to avoid have changed"
    return None


def _serves_for(history: History, waiting: Allocation, shape: int, resources: Resources) -> bool:
    """A job that has begun its wait ahead of time keeps its place, though a shorter one would do by now."""
    intent = waiting.intent
    if intent.resources == resources:
        return True
    amended = any(map(spec_in, history.requests[intent.requests :]))
    return waiting.ahead_since is not None and intent.shape == shape and not amended


def _waits_for_a_shell(standby: Allocation, joins: list[Allocation]) -> bool:
    """A join's standby is for when the user's whole job is killed. After a join that has ended, that job may last."""
    left = {join.job_id for join in joins if join.ending} - {join.job_id for join in joins if not join.ending}
    return not left.isdisjoint(standby.intent.behind)


def _queue(history: History, slots: list[Slot], now: float, me: str | None) -> list[Action]:
    """One job at a time, since each takes the next number. A job that is there already fills a whole slot."""
    for slot in slots:
        waiting = [each for each in history.allocations if each.pending and each.intent.purpose == slot.purpose]
        waiting = [each for each in waiting if not race.only_queues(history, each)]
        if any(each.intent.joined or each.intent.held_over or each.intent.in_place for each in waiting):
            continue
        for shape, resources in slot.candidates.items():
            served = any(_serves_for(history, each, shape, resources) for each in waiting)
            if not served and now >= retry_time(history, shape, me):
                return [Submit(len(history.allocations) + 1, slot, shape)]
    return []


def _unused(code: Reason, now: float, **facts: object) -> Ending:
    return Ending(outcome=Outcome.UNUSED, code=code, reason=code.words(**facts), time=now)
