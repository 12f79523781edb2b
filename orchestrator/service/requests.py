"""Cancel, resume, amend and restart: what each adds to `control/`, given the history. None means nothing to do."""

import math
import os
import shlex
from collections.abc import Collection
from typing import NamedTuple

from orchestrator.errors import BadInputError, ConflictError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.history import History
from orchestrator.model.labels import labels_of
from orchestrator.model.placeholders import names_in
from orchestrator.model.records import (
    AmendRequest,
    CancelRequest,
    HandoffRequest,
    Request,
    RestartRequest,
    ResumeRequest,
    State,
)
from orchestrator.model.secrets import strings_in
from orchestrator.rules.state import after_status
from orchestrator.spec.identity.science import Differences, named_paths
from orchestrator.spec.ranks import describe_change_of_ranks

LONGER = "To train it further, raise that total in the campaign file or the script, and submit with `--accept REASON`."
SHORT_OF_UNTIL = f"It will not go beyond its own total, whatever `until` says. {LONGER}"


class Reached(NamedTuple):
    saved: int
    total: int | None  # what the script gave to run.updates()
    evaluation_failed: bool = False


def check_reason(flag: str, reason: str | None) -> None:
    if reason is not None and not (reason.strip() and reason.isprintable()):
        raise BadInputError(f"{flag} needs a reason, on one line. It goes on record.")


def require_ours(history: History) -> None:
    if history.handed_off and (to := history.handed_off.cluster):
        raise ConflictError(
            f"{history.spec.full_name} has left for {to}. If it has not arrived, finish that with `trainonce move "
            f"{shlex.quote(history.spec.full_name)} --to {to}`, or call it off by moving it to this cluster."
        )
    if isinstance(history.halt, HandoffRequest):
        raise ConflictError(
            f"{history.spec.full_name} is no longer this installation's. "
            f"{history.halt.reason} If that was interrupted, "
            "run `trainonce handoff` again, or take the arm back with `trainonce reclaim ARM --force REASON`."
        )
    if history.handed_off and history.halt:
        raise ConflictError(
            f"{history.spec.full_name} is no longer this installation's. "
            f"{history.halt.reason} To have it back, hand it "
            "off from there and adopt it here; or, if nobody has adopted it, `trainonce reclaim ARM --force REASON`."
        )


def cancel(history: History, by: str, time: float, *, now: bool, evaluations: Collection[State] = ()) -> Request | None:
    evaluating = any(state.moving for state in evaluations) and not history.handed_off
    over = history.completion and not (evaluating or _after_is(history, State.QUEUED, State.RUNNING))
    stopped = history.halt and not (history.paused or history.halt.of_origin or history.out_of_budget or evaluating)
    if over or (stopped and not (now and history.running and not history.stops_at_once)):
        return None
    reason = f"Cancelled by {by}" + (", without waiting for a save." if now else ".")
    return CancelRequest(time=time, by=by, reason=reason, now=now)


def resume(history: History, by: str, time: float, evaluations: Collection[State] = ()) -> Request | None:
    over = history.completion and not (history.halt or _after_is(history, State.FAILED, State.CANCELLED))
    again = State.FAILED in evaluations or State.CANCELLED in evaluations or labels_of(history).archived
    if (history.goes_on or over) and not again:
        return None
    after, live = len(history.allocations), history.open_numbers
    return ResumeRequest(time=time, by=by, reason=f"Resumed by {by}.", after=after, live=live)


def amend(
    history: History,
    by: str,
    time: float,
    spec: ArmSpec,
    changes: Differences,
    known: Reached,
    accepted: str | None = None,
) -> Request | None:
    """`accepted` is the reason for a change of science or code."""
    if not changes:
        return None
    require_its_user(history)
    if accepted is None and spec.evaluate != history.spec.evaluate and (lacking := _not_in_its_code(spec)):
        raise ConflictError(
            f"`evaluate` runs {lacking[0]}, which is newer than the copy of the code that {spec.full_name} has. "
            "Add `--accept REASON`, which takes today's code too."
        )
    reason = " ".join([f"Amended by {by}: {changes}.", *describe_change_of_ranks(history.spec, spec)])
    reason += f" Accepted, because: {accepted}" if accepted else ""
    if spec.target is not None and spec.target != history.spec.target:
        if spec.target < known.saved:
            raise ConflictError(
                f"{spec.full_name} has already saved update {known.saved}, so it cannot stop at {spec.target}. "
                "Set a later `until`."
            )
        if stops_short(history, spec, changes, known):
            reason += f" The script last asked for {known.total} updates. {SHORT_OF_UNTIL}"
    # Only the script can tell whether its end has moved, so a job asks it. With no checkpoint it would begin again.
    done = history.completed_by
    reopens = (
        done.number
        if done and _moves_its_end(history, changes, known) and 0 < known.saved < (spec.target or math.inf)
        else 0
    )
    return AmendRequest(time=time, by=by, reason=reason, spec=spec, reopens=reopens)


def _not_in_its_code(spec: ArmSpec) -> list[str]:
    if not (spec.evaluate and spec.code and os.path.isdir(spec.code_folder)):
        return []
    named = named_paths(spec.model_copy(update={"command": spec.evaluate.command}), spec.spellings)
    scripts = (name for name in sorted(named) if name.endswith((".py", ".sh")) and not name.startswith("../"))
    return [
        name
        for name in scripts
        if os.path.isfile(os.path.join(spec.code, name)) and not os.path.lexists(os.path.join(spec.code_folder, name))
    ]


def stops_short(history: History, spec: ArmSpec, changes: Differences, known: Reached) -> bool:
    """Whether an amendment sets `until` beyond the script's own total, which will stay as it is."""
    beyond = bool(known.total and spec.target and spec.target != history.spec.target and spec.target > known.total)
    return beyond and not (_moves_its_end(history, changes, known) or spec.trainer or _follows_until(spec))


def _moves_its_end(history: History, changes: Differences, known: Reached) -> bool:
    """New code is taken to be for an errand that has failed or is new, and not for the training."""
    for_an_errand = known.evaluation_failed or any(key.startswith("evaluate") for key in changes.settings)
    return bool(changes.science or (changes.code and not (for_an_errand or _after_is(history, State.FAILED))))


def restart(
    history: History, by: str, time: float, spec: ArmSpec, changes: Differences, *, hold: bool = False
) -> Request:
    require_its_user(history)
    if spec.branch and not os.path.isdir(spec.branch.directory):
        raise ConflictError(
            f"{spec.full_name} would begin again at {spec.branch.origin}, which is not here any more. It was left as "
            "it is. `trainonce rollback` goes on from one of its own checkpoints."
        )
    reason = f"Restarted from {'its origin' if spec.branch else 'zero'} by {by}, as attempt {history.attempt + 1}"
    reason += f": {changes}." if changes else ", unchanged."
    reason = " ".join([reason, *describe_change_of_ranks(history.spec, spec)])
    return RestartRequest(time=time, by=by, reason=reason, spec=spec, hold=hold)


def how_to_go_further(history: History) -> str:
    """For an arm that is complete."""
    done = history.completion
    if done and done.at_its_own_end and not _follows_until(history.spec):
        return f"It has reached the script's own total. {LONGER}"
    return "To train it further, amend `until`."


def _follows_until(spec: ArmSpec) -> bool:
    return any("until" in names_in(text) for text in strings_in([spec.command, spec.env, spec.templates]))


def require_its_user(history: History) -> None:
    if history.site.uid != os.getuid():
        raise ConflictError(
            f"{history.spec.full_name} was submitted by {history.arm.by}, whose jobs could not read settings that "
            "another user writes. Change it as that user."
        )


def _after_is(history: History, *states: State) -> bool:
    status = after_status(history)
    return status is not None and status.state in states
