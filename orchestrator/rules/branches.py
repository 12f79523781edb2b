"""What a branch is told of its origin: that it is there, that it will not come, or that it may come after all."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.errors import listed
from orchestrator.model.arm import Branch
from orchestrator.model.history import History
from orchestrator.model.reasons import Reason
from orchestrator.model.records import CancelRequest, FailRequest, OriginRequest, Request, ResumeRequest, Saved

_BY = "trainonce"
_FOLLOWS = "It goes on by itself when that arm does."
_ANEW = "Change `from`, and submit the file again."


@dataclass(frozen=True)
class Parent:
    history: History  # of its newest attempt
    saved: Sequence[Saved]
    hooked: bool  # so it never writes into a checkpoint once that is sealed


def next_request(branch: History, parent: Parent | None, now: float) -> Request | None:
    """Add it, read again, and ask again. `parent` is None if that arm is gone.

    A checkpoint may be slow to show, so that one is missing never takes back an origin. The branch's job looks again.
    """
    link, halt, origin = branch.spec.branch, branch.halt, branch.origin
    if link is None or not branch.needs_its_parent or branch.running or (halt and not halt.of_origin):
        return None
    if origin and origin.checkpoint:
        if why := _taken_back(link, origin, origin.checkpoint.update, parent):
            return OriginRequest(time=now, by=_BY, reason=why, checkpoint=None)
    elif parent and (checkpoint := _checkpoint(link, parent)):
        return OriginRequest(
            time=now,
            by=_BY,
            reason=f"Its origin is there: update {checkpoint.update} of {link.parent}.",
            checkpoint=checkpoint,
            parents_requests=len(parent.history.requests),
            linked=parent.hooked,
        )
    elif obstacle := _obstacle(link, parent):
        reason = Reason.NO_ORIGIN.words(origin=link.origin, why=obstacle)
        if branch.held or (halt and halt.reason == reason):
            return None
        if parent and isinstance(parent.history.halt, CancelRequest) and obstacle.endswith(_FOLLOWS):
            return CancelRequest(time=now, by=_BY, reason=reason, of_origin=True)
        return FailRequest(time=now, by=_BY, reason=reason, code=Reason.NO_ORIGIN, of_origin=True)
    if halt is None:
        return None
    reason, after = f"It goes on, since {link.parent} has.", len(branch.allocations)
    return ResumeRequest(time=now, by=_BY, reason=reason, after=after, live=branch.open_numbers, of_origin=True)


def _taken_back(link: Branch, origin: OriginRequest, update: int, parent: Parent | None) -> str | None:
    if parent is None:
        return f"{link.parent} is gone."
    if rollback := parent.history.set_aside_since(origin.parents_requests, update):
        return f"{link.parent} was rolled back to update {rollback.to}, so this waits for {link.origin} again."
    return None


def _checkpoint(link: Branch, parent: Parent) -> Saved | None:
    history = parent.history
    update = link.update or (history.completion and history.completion.sealed)
    return next((each for each in parent.saved if each.update == update and link.is_of(history.spec)), None)


def _obstacle(link: Branch, parent: Parent | None) -> str | None:
    if parent is None:
        return f"which has been deleted, or is not on this cluster. {_ANEW}"
    history, updates = parent.history, sorted({each.update for each in parent.saved})
    kept = f"It has: {listed([*map(str, updates)]) or 'no checkpoint'}."
    if not link.is_of(history.spec):
        return "which has been restarted as another experiment. Submit the file again, to branch from that."
    if link.update and max([history.last_sealed, *updates]) > link.update:
        return f"which is past that update and has no checkpoint of it. {kept} {_ANEW}"
    if any(each.running and each.trains for each in history.allocations):
        return None
    if history.handed_off:
        return "which was handed off before it got there. Bring it back, or submit the branch where it is now."
    if history.completion:
        return f"which is complete and has no such checkpoint. {kept} {_ANEW}"
    if isinstance(history.halt, FailRequest):
        return f"which has failed. {_FOLLOWS}"
    if isinstance(history.halt, CancelRequest) and not (history.paused or history.out_of_budget):
        return f"which was cancelled. {_FOLLOWS}"
    return None
