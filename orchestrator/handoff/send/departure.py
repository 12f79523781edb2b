"""The first side of a hand-off. Its caller may die between any two lines, and the next one goes on from the records.

request `handoff`   from now on nothing is queued here, and a running job saves and stops
tombstone           nothing trains here, not even a job that has not seen the request
request `bundled`   this one folder, and no other, may become the bundle
"""

import itertools
import secrets
from collections.abc import Callable

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.chain.takeover import take_lease
from orchestrator.clock import Clock
from orchestrator.errors import ConflictError
from orchestrator.model.history import Allocation, History
from orchestrator.model.observation import Holder
from orchestrator.model.records import BundledRequest, Ending, Handoff, HandoffRequest, Outcome, ReclaimRequest, Request
from orchestrator.schedulers.base import Scheduler

_LOOK_EVERY = 0.25


def ask_to_leave(history: History, by: str, time: float, handoff: Handoff, *, now: bool) -> HandoffRequest | None:
    if history.has_lifted(handoff.id):  # its tombstone would bind nobody
        raise ConflictError("The arm was reclaimed while this command was at work. To hand it off, run this again.")
    if history.handed_off:
        if history.stops_at_once or not (now and history.running):
            return None
        handoff = history.handed_off
    reason = f"Being {_done(by, handoff)}."
    return HandoffRequest(time=time, by=by, reason=reason, now=now, handoff=handoff)


def entomb(
    directory: ArmDirectory, scheduler: Scheduler, clock: Clock, handoff: Handoff, mend: Callable[[], object]
) -> None:
    """Return once nothing trains here and every allocation has an outcome. `mend` carries out the chain rule."""
    history = directory.history()
    ttl = history.site.lease_ttl
    me = Holder(history.attempt, 0, secrets.token_hex(8), "", ttl, handoff.id)

    def wait_for_the_jobs(seconds: float) -> None:
        end = clock.monotonic() + seconds
        clock.sleep(_LOOK_EVERY)
        while clock.monotonic() < end and any(each.history().open_numbers for each in directory.attempts()):
            clock.sleep(_LOOK_EVERY)

    def reclaimed() -> bool:
        return directory.history().has_lifted(handoff.id)

    while True:
        mend()
        if takeover := take_lease(directory, scheduler, clock, me, reclaimed):
            break
        _require_standing(directory.history(), handoff)
        wait_for_the_jobs(ttl / 2)
    takeover.wait_and_release(clock)
    wait_for_the_jobs(ttl)
    mend()
    patience = clock.monotonic() + history.site.visible_within
    while clock.monotonic() < patience and any(each.gap() for each in directory.attempts()):
        clock.sleep(_LOOK_EVERY)  # or the bundle would lack a record that is slow to show
    for attempt in directory.attempts():
        history = attempt.history()
        _require_standing(directory.history(), handoff)
        for allocation in (each for each in history.allocations if each.running):
            sealed, reason = attempt.sealed_by(allocation.number), "The arm was handed off."
            ending = Ending(outcome=Outcome.CANCELLED, reason=reason, time=clock.now(), sealed=sealed, evicted=True)
            attempt.end(allocation.number, ending)


def settled_allocations(history: History) -> list[Allocation]:
    """Those that go in the bundle. Whoever has not seen the hand-off yet may begin one more, which never trains."""
    return list(itertools.takewhile(lambda allocation: allocation.ending is not None, history.allocations))


def note_bundle(directory: ArmDirectory, by: str, time: float, handoff: Handoff) -> None:
    def decide(history: History) -> Request | None:
        _require_standing(history, handoff)
        if (place := place_of_bundle(history)) is None:
            reason = f"{(done := _done(by, handoff))[0].upper()}{done[1:]}."
            return BundledRequest(time=time, by=by, reason=reason, handoff=handoff)
        if place != handoff.out:
            raise one_bundle_only(history)
        return None

    directory.request(decide)


def place_of_bundle(history: History) -> str | None:
    return history.halt.handoff.out if isinstance(history.halt, BundledRequest) else None


def one_bundle_only(history: History) -> ConflictError:
    return ConflictError(
        f"The bundle of {history.spec.full_name} was made in {place_of_bundle(history)}, and a second one could be "
        "adopted a second time. Use that one. If it is lost, `trainonce reclaim ARM --force REASON`, "
        "and hand off again."
    )


def reclaim(history: History, by: str, time: float, why: str) -> ReclaimRequest | None:
    if history.handed_off is None:
        return None
    reason = f"Reclaimed by {by}, because: {why}"
    return ReclaimRequest(time=time, by=by, reason=reason, handoff=history.handed_off)


def _require_standing(history: History, handoff: Handoff) -> None:
    if history.has_lifted(handoff.id):
        raise ConflictError(
            f"{history.spec.full_name} has been taken back meanwhile, so no bundle was finished. "
            "See `trainonce events`."
        )


def _done(by: str, handoff: Handoff) -> str:
    if handoff.cluster:
        return f"moved by {by} to {handoff.cluster}"
    return f"handed off by {by}{f' to {handoff.to}' if handoff.to else ''}, in {handoff.out}"
