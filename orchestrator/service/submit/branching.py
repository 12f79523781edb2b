"""A branch that no campaign file names: a recorded arm's settings, from one of its checkpoints on."""

from sqlalchemy import select

from orchestrator.chain.pruning import require_checkpoint
from orchestrator.errors import BadInputError, ConflictError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.fields import check_name
from orchestrator.model.history import History
from orchestrator.schemas.bodies import BranchBody, SubmitBody
from orchestrator.schemas.views import Plan
from orchestrator.service import requests
from orchestrator.service.context import Context
from orchestrator.service.reconciler import open_arm, reconcile
from orchestrator.service.submit.submission import submit_resolved
from orchestrator.spec.changes import branch_off
from orchestrator.spec.identity.science import beginning_at, compare
from orchestrator.spec.resolve import ResolvedArm
from orchestrator.store.tables import ArmRow, CampaignRow


def branch(context: Context, campaign: str, arm: str, body: BranchBody) -> Plan:
    requests.check_reason("--duplicate", body.duplicate)
    try:
        name = check_name(body.name.removeprefix(f"{campaign}/"))
    except (ValueError, UnicodeEncodeError) as error:
        raise BadInputError(f"That cannot be the branch's name: {error}.") from None
    arm_id = context.arm_id(campaign, arm)
    reconcile(context, [arm_id])
    directory = open_arm(context, arm_id).attempts()[-1]
    history = directory.history()
    parent = history.spec
    if parent.outline:
        raise ConflictError(
            f"{parent.full_name} is another user's, so its settings cannot be read. Branch as that user."
        )
    requests.require_ours(history)
    new = branch_off(parent, name, body.update, body.set, context.settings.home)
    repeated = _is_on_record(context, parent, new, body.update)
    if not repeated:
        require_checkpoint(directory, history, body.update)  # its first job reads every byte
        _require_later_end(new.spec, body.update)
    options = SubmitBody(
        spec={},
        base_dir=parent.root,
        hold=body.hold,
        duplicate=body.duplicate,
        dry_run=body.dry_run,
        confirm=None if repeated else body.confirm,
    )
    plan = submit_resolved(context, [new], options)
    plan.arms[0].notes[:0] = _beside_its_parent(history, new, body.update)
    return plan


def _is_on_record(context: Context, parent: ArmSpec, new: ResolvedArm, update: int) -> bool:
    """As when a request is sent twice. Raises if the name is another arm's."""
    spec = new.spec
    named = select(ArmRow.spec).join(CampaignRow).where(CampaignRow.name == spec.campaign, ArmRow.name == spec.name)
    with context.database.read() as session:
        if (stored := session.scalar(named)) is None:
            return False
    old = ArmSpec.model_validate(stored)
    same_origin = old.branch and (old.branch.directory, old.branch.update) == (str(parent.directory), update)
    if not same_origin or compare(old, beginning_at(spec, branch=old.branch)):
        raise ConflictError(f"{spec.full_name} exists already. Choose another name, or delete that arm.")
    return True


def _require_later_end(spec: ArmSpec, update: int) -> None:
    if spec.target and spec.target <= update:
        key = "trainer.schedule.updates" if spec.trainer and spec.trainer.schedule.updates <= update else "until"
        raise BadInputError(
            f"{spec.full_name} would begin after update {update} and end at {spec.target}, with nothing to train. "
            f"Give it a later end, such as --set {key}={update + max(1, update // 5)}."
        )


def _beside_its_parent(history: History, new: ResolvedArm, update: int) -> list[str]:
    parent = history.spec.model_copy(update={"tags": (), "note": None})
    differences = compare(
        parent, beginning_at(new.spec, branch=parent.branch, start_digest=parent.start_digest), new.code
    )
    lines = (line for line in differences.lines() if not line.startswith("files."))  # the code's line names those
    notes = [f"Differs from {parent.full_name}: {line}" for line in lines]
    if differences.code:
        notes.append("It takes today's code, which is not what its parent ran.")
    if differences.science or differences.code:
        return notes
    done = history.completion
    if done and done.at_its_own_end and done.sealed == update and new.spec.target == parent.target:
        return [*notes, "The script reached its own total at that update, so it may find nothing left to train."]
    return [*notes, f"It has the science and the code of {parent.full_name}, so it trains on as that arm would."]
