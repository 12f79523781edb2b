"""Going on from an earlier checkpoint. Later ones are set aside, and nothing is deleted.

a cancel      the arm stops, so that the lease is to be had
a doubt       from now on no later checkpoint is chosen, whoever looks and wherever this command dies
the request   the arm goes on, and its records count only up to that update
the moves     which its next job would make too
"""

import re
from collections.abc import Callable
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.chain.pinning import pin_and_request
from orchestrator.chain.pruning import require_checkpoint, roll_back
from orchestrator.errors import BadInputError, ConflictError, ImpossibleError
from orchestrator.model.history import History
from orchestrator.model.records import AmendRequest, Request, RollbackRequest
from orchestrator.schemas.bodies import RollbackBody
from orchestrator.schemas.views import Change
from orchestrator.service import requests
from orchestrator.service.context import Context
from orchestrator.service.control import add_request, claim
from orchestrator.service.reconciler import open_arm, reconcile
from orchestrator.service.relatives import branches_of, id_at
from orchestrator.service.reports.arms import describe_change
from orchestrator.service.submit.origins import unfit_for
from orchestrator.service.submit.revisions import drift
from orchestrator.service.submit.shapes import require_workable_shapes
from orchestrator.spec import changes
from orchestrator.spec.identity.science import compare
from orchestrator.spec.ranks import describe_change_of_ranks
from orchestrator.spec.resolve import ResolvedArm
from orchestrator.store.index import wake
from trainonce.saving.checkpoints import choose
from trainonce.saving.pattern import Found

_LOOK_EVERY = 0.25
_ASK_EVERY = 0.5  # lease TTLs


def rollback(context: Context, campaign: str, arm: str, body: RollbackBody) -> Change:
    requests.check_reason("--accept", body.accept)
    requests.check_reason("--duplicate", body.duplicate)
    arm_id = context.arm_id(campaign, arm)
    reconcile(context, [arm_id], ask=True)
    directory = open_arm(context, arm_id).attempts()[-1]
    seen = directory.history()
    requests.require_ours(seen)
    requests.require_its_user(seen)
    new, found = _new_arm(context, seen, body), _checkpoint(directory, seen, body.to)
    if (differences := compare(seen.spec, new.spec)).science or differences.code:
        new = ResolvedArm(changes.turning_at(seen.spec, new.spec, body.to), new.code)
    request: Request | None = (planned := _request(context, seen, new, body))
    if body.dry_run:
        return describe_change(context, arm_id, directory, request)
    if planned.turns:
        planned = planned.model_copy(update={"reason": claim(context, seen.spec, new, planned, body.duplicate).reason})

    def decide(history: History) -> Request:
        if history.spec.stored() != seen.spec.stored() or history.goes_on or history.handed_off or history.running:
            raise ConflictError(f"{seen.spec.full_name} was changed or resumed just now. Nothing was rolled back.")
        return planned.model_copy(update={"time": context.clock.now(), "after": len(history.allocations)})

    scheduler = context.scheduler_of(seen)
    _stop(context, arm_id, directory, body.to)
    wake(context.database, arm_id)
    request = roll_back(
        directory, scheduler, context.clock, found, lambda: pin_and_request(directory, scheduler, context.clock, decide)
    )
    told = _tell_branches(context, directory.history(), body.to)
    reconcile(context, [arm_id, *told], ask=True)
    change = describe_change(context, arm_id, directory, request)
    change.notes.append(f"Later checkpoints are in {directory.paths.attempt(seen.attempt).quarantine}, until `clean`.")
    change.notes += drift(new.spec, context.settings.home)
    return change


def _new_arm(context: Context, history: History, body: RollbackBody) -> ResolvedArm:
    old = history.spec
    folder = Path(old.code or old.root, body.set_dir or "")
    if body.accept is not None:
        new = changes.accept(old, body.set, folder, context.settings.home, turning=True)
    else:
        new = ResolvedArm(changes.amend(old, body.set, folder, turning=True) if body.set else old, None)
    if problem := unfit_for(old, new.spec):
        raise ConflictError(f"{old.full_name} cannot go on from update {body.to}, as {problem}. Restart it instead.")
    require_workable_shapes(new)
    if new.spec.target and new.spec.target < body.to:
        raise ConflictError(f"{old.full_name} cannot go on from update {body.to} and end at {new.spec.target}.")
    if body.skip is None:
        return new
    span = re.fullmatch(r"\s*([0-9]{1,15})\s*(?:-\s*([0-9]{1,15})\s*)?", body.skip)
    if span is None or not body.to < int(span[1]) <= int(span[2] or span[1]):
        raise BadInputError(f"--skip takes updates after {body.to}, such as {body.to + 1}-{body.to + 20}.")
    return ResolvedArm(changes.skipping(new.spec, int(span[1]), int(span[2] or span[1])), new.code)


def _checkpoint(directory: ArmDirectory, history: History, update: int) -> Found:
    """Every byte is read before the arm is stopped."""
    name = history.spec.full_name
    choice = choose(require_checkpoint(directory, history, update), doubt=directory.doubt())
    if choice.found is None:
        raise ImpossibleError(
            f"{name} was left as it is, as that checkpoint is not valid: {choice.describe_rejected()}."
        )
    return choice.found


def _request(context: Context, history: History, new: ResolvedArm, body: RollbackBody) -> RollbackRequest:
    differences = compare(history.spec, new.spec, new.code)
    reason = f"Rolled back to update {body.to} by {context.actor}" + (f": {differences}." if differences else ".")
    reason += f" The batches of updates {body.skip} are skipped." if body.skip else ""
    reason = " ".join([reason, *describe_change_of_ranks(history.spec, new.spec)])
    return RollbackRequest(
        time=context.clock.now(),
        by=context.actor,
        reason=reason + (f" Accepted, because: {body.accept}" if body.accept else ""),
        to=body.to,
        after=len(history.allocations),
        spec=new.spec if differences else None,
        turns=bool(differences.science or differences.code),
    )


def _stop(context: Context, arm_id: int, directory: ArmDirectory, update: int) -> None:
    spec, clock = directory.history(allocations=False).spec, context.clock

    def decide(history: History, time: float) -> Request | None:
        cancel = (
            requests.cancel(history, context.actor, time, now=True) if history.goes_on or history.open_numbers else None
        )
        reason = f"Stopped by {context.actor}, to be rolled back to update {update}. If it stays so, run that again."
        return cancel and cancel.model_copy(update={"reason": reason})

    add_request(context, spec.campaign, spec.name, decide)
    while (history := directory.history()).running and history.halt:
        _wait(clock.sleep, lambda: not directory.history().running, _ASK_EVERY * history.site.lease_ttl)
        reconcile(context, [arm_id], ask=True)


def _wait(sleep: Callable[[float], None], done: Callable[[], bool], seconds: float) -> None:
    for _ in range(max(1, round(seconds / _LOOK_EVERY))):
        if not done():
            sleep(_LOOK_EVERY)


def _tell_branches(context: Context, parent: History, update: int) -> list[int]:
    """Those that have begun keep their copies. The others hear of it as they hear of any news of their origin."""
    ids = []
    reason = f"{parent.spec.full_name} was rolled back to update {update}. This arm goes on from its origin as it was."
    remark = AmendRequest(time=context.clock.now(), by=context.actor, reason=reason)
    for directory, branch in branches_of(parent):
        begun = (branch.running or not branch.needs_its_parent) and not branch.handed_off
        if begun and (branch.branched_at or 0) > update and (arm_id := id_at(context, str(directory.paths.folder))):
            directory.request(lambda _: remark)
            wake(context.database, arm_id)
            ids.append(arm_id)
    return ids
