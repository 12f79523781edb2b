"""The use cases that change a recorded arm: cancel, resume, amend and restart. `requests` decides for each."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from sqlalchemy.exc import IntegrityError

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import evaluations_of
from orchestrator.chain.pinning import pin_and_request
from orchestrator.errors import ConflictError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.evaluation import those_that_count
from orchestrator.model.history import History
from orchestrator.model.records import Request, State
from orchestrator.rules.evaluations import status_of
from orchestrator.schemas.bodies import AmendBody, RestartBody, SubmitBody
from orchestrator.schemas.views import Change
from orchestrator.service import requests
from orchestrator.service.artifacts import free_space
from orchestrator.service.context import Context
from orchestrator.service.environment import environment_drift, take_environment
from orchestrator.service.reconciler import make_again_if_gone, open_arm, reconcile, refresh
from orchestrator.service.relatives import beside_its_parent
from orchestrator.service.reports.arms import describe_change
from orchestrator.service.requests import check_reason
from orchestrator.service.submit import admission, elsewhere
from orchestrator.service.submit.admission import store_code
from orchestrator.service.submit.revisions import Revision, drift
from orchestrator.service.submit.shapes import require_workable_shapes
from orchestrator.spec import changes
from orchestrator.spec.identity.science import compare
from orchestrator.spec.resolve import ResolvedArm
from orchestrator.store.index import wake
from orchestrator.store.queries import get_arm


def cancel(context: Context, campaign: str, arm: str, now: bool = False) -> Change:
    def decide(history: History, time: float) -> Request | None:
        return requests.cancel(history, context.actor, time, now=now, evaluations=_evaluation_states(history))

    return add_request(context, campaign, arm, decide)


def resume(context: Context, campaign: str, arm: str) -> Change:
    def decide(history: History, time: float) -> Request | None:
        return requests.resume(history, context.actor, time, _evaluation_states(history))

    change = add_request(context, campaign, arm, decide)
    history = _history(context, campaign, arm)
    if not change.changed and change.arm.state is State.COMPLETED:
        change.message += f" {requests.how_to_go_further(history)}"
    change.notes += [
        *drift(history.spec, context.settings.home),
        *(environment_drift(history) if change.changed else ()),
    ]
    return change


def amend(context: Context, campaign: str, arm: str, body: AmendBody) -> Change:
    check_reason("--accept", body.accept)
    check_reason("--duplicate", body.duplicate)
    if not body.environment:
        return _amend_settings(context, campaign, arm, body)
    first = _amend_settings(context, campaign, arm, body) if body.set or body.accept is not None else None
    change = _amend_environment(context, campaign, arm, dry_run=body.dry_run)
    if first and first.changed:
        change.changed, change.message = True, f"{first.message} {change.message}" if change.changed else first.message
    change.notes[:0] = first.notes if first else []
    return change


def _amend_environment(context: Context, campaign: str, arm: str, *, dry_run: bool, ask: bool = True) -> Change:
    decide = partial(take_environment, context, dry_run=dry_run)
    change = add_request(context, campaign, arm, decide, dry_run=dry_run, ask=ask)
    if change.changed and change.arm.state is State.RUNNING:
        change.notes.append("The running job keeps its own. To have this one at once, cancel the arm and resume it.")
    return change


def _amend_settings(context: Context, campaign: str, arm: str, body: AmendBody) -> Change:
    known, taken = _reached(context, campaign, arm), []

    def decide(history: History, time: float) -> Request | None:
        old, folder = history.spec, Path(history.spec.code or history.spec.root, body.set_dir or "")
        if body.accept is None:
            new = ResolvedArm(changes.amend(old, body.set, folder), None)
        else:
            new = changes.accept(old, body.set, folder, context.settings.home)
        require_workable_shapes(new)
        taken.append(new.spec)
        differences = compare(old, new.spec, new.code)
        request = requests.amend(history, context.actor, time, new.spec, differences, known, body.accept)
        if request and body.accept is not None and not body.dry_run:
            return claim(context, old, new, request, body.duplicate)
        return request

    change = add_request(context, campaign, arm, decide, dry_run=body.dry_run)
    if body.accept is not None:
        change.notes += drift(taken[-1], context.settings.home)
    if not body.dry_run and any(each.startswith("checkpoints") for each in body.set):
        change.notes += free_space(context, campaign, arm)
    return change


def restart(context: Context, campaign: str, arm: str, body: RestartBody) -> Change:
    check_reason("--duplicate", body.duplicate)
    taken = []

    def decide(history: History, time: float) -> Request:
        old = beside_its_parent(context, history.spec)
        new = changes.respecify(old, body.set, Path(old.code or old.root, body.set_dir or ""), context.settings.home)
        require_workable_shapes(new)
        taken.append(new.spec)
        request = requests.restart(history, context.actor, time, new.spec, compare(old, new.spec, new.code))
        return request if body.dry_run else claim(context, old, new, request, body.duplicate)

    if not body.dry_run:
        make_again_if_gone(context, context.arm_id(campaign, arm))
    change = add_request(context, campaign, arm, decide, dry_run=body.dry_run)
    change.notes += drift(taken[-1], context.settings.home, option="--restart")
    change.notes += environment_drift(_history(context, campaign, arm))
    return change


def revise(context: Context, seen: ArmSpec, revision: Revision, body: SubmitBody) -> list[str]:
    """Carry out what a submit has planned for a recorded arm; in a dry run, only see that it can be."""
    campaign, name, new = seen.campaign, seen.name, revision.arm
    known = _reached(context, campaign, name)

    def decide(history: History, time: float) -> Request | None:
        if history.spec.stored() != seen.stored():
            raise ConflictError(f"{seen.full_name} was changed by another command just now. Submit again.")
        request: Request | None
        if revision.action == "restart":
            request = requests.restart(history, context.actor, time, new.spec, revision.changes, hold=body.hold)
        else:
            request = requests.amend(history, context.actor, time, new.spec, revision.changes, known, body.accept)
            short = request and requests.stops_short(history, new.spec, revision.changes, known)
            notes[:] = [requests.SHORT_OF_UNTIL] if short else []
        return claim(context, seen, new, request, body.duplicate) if request and not body.dry_run else request

    notes: list[str] = []
    # First, since a restart queues a job.
    taken = revision.afresh and _amend_environment(context, campaign, name, dry_run=body.dry_run, ask=False).changed
    add_request(context, campaign, name, decide, dry_run=body.dry_run, ask=False)  # submit asks once for all
    if revision.afresh:
        notes += ["It takes today's environment too."] if taken else []
    elif revision.resumes:
        notes += environment_drift(_history(context, campaign, name))
    if body.dry_run:
        return notes
    if any(key.startswith("checkpoints") for key in revision.changes.settings):
        notes += free_space(context, campaign, name)
    if revision.resumes and not body.hold:
        add_request(
            context, campaign, name, lambda history, time: requests.resume(history, context.actor, time), ask=False
        )
    return notes


def add_request(
    context: Context,
    campaign: str,
    arm: str,
    decide: Callable[[History, float], Request | None],
    *,
    even_if_handed_off: bool = False,
    dry_run: bool = False,
    ask: bool = True,
) -> Change:
    """Put on record what `decide` asks for, given the history and the time, and act on it."""

    def decide_now(history: History) -> Request | None:
        if not even_if_handed_off:
            requests.require_ours(history)
        return decide(history, context.clock.now())

    arm_id = context.arm_id(campaign, arm)
    # First learn what has happened, so that a resume forgives the failure that is not on record yet.
    reconcile(context, [arm_id], ask=ask)
    directory = open_arm(context, arm_id)
    if dry_run:
        return describe_change(context, arm_id, directory, decide_now(directory.attempts()[-1].history()))
    wake(context.database, arm_id)
    scheduler = context.scheduler_of(directory.attempts()[-1].history())
    request = pin_and_request(directory, scheduler, context.clock, decide_now)
    reconcile(context, [arm_id], ask=ask)
    return describe_change(context, arm_id, directory, request)


def _evaluation_states(history: History) -> set[State]:
    """Of those that could run."""
    evaluations = evaluations_of(ArmDirectory(history.spec.directory, attempt=history.attempt), history)
    possible = (
        each for each in those_that_count(evaluations) if history.spec.evaluate and not each.lost_its_checkpoint
    )
    return {status_of(each).state for each in possible}


def _history(context: Context, campaign: str, arm: str) -> History:
    return open_arm(context, context.arm_id(campaign, arm)).attempts()[-1].history()


def _reached(context: Context, campaign: str, arm: str) -> requests.Reached:
    refresh(context, campaign, arm)
    with context.database.read() as session:
        attempt = get_arm(session, campaign, arm).attempts[-1]
        saved = (row.number for row in attempt.checkpoints if row.status == "valid")
        failed = any(row.counts and row.state == State.FAILED for row in attempt.evaluations)
        return requests.Reached(max(saved, default=0), attempt.total, failed)


def claim(context: Context, old: ArmSpec, new: ResolvedArm, request: Request, duplicate: str | None) -> Request:
    """Store an arm's new code and make its new identity its own. Return the request, with any twin on record."""
    store_code(new, context.settings.make_home())
    unchanged = (new.spec.digest, new.spec.code_digest) == (old.digest, old.code_digest)
    try:
        with (
            elsewhere.announced(context, [] if unchanged else [new.spec], duplicate) as abroad,
            context.database.write() as session,
        ):
            twin = admission.Twins(session).of(new)
            if not twin:
                admission.claim_identity(session, get_arm(session, old.campaign, old.name), new.spec)
    except IntegrityError:
        raise ConflictError("The same experiment was submitted just now. Run this again.") from None
    twin = twin or abroad.get(new.spec.full_name)
    if twin and not (duplicate or unchanged):
        raise admission.twin_conflict(new.spec, twin)
    remark = f" A duplicate, because: {duplicate}" if twin and duplicate else ""
    return request.model_copy(update={"reason": request.reason + remark})
