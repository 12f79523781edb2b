"""The use cases that hand an arm off to another installation, adopt one, and take one back."""

import os
import secrets
import shlex
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.exc import IntegrityError

from orchestrator.armdir import snapshots
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.folders import require_space
from orchestrator.errors import BadInputError, ConflictError, NotFoundError
from orchestrator.handoff import bundle, copying
from orchestrator.handoff.bundle import Bundle
from orchestrator.handoff.receive import arrival
from orchestrator.handoff.receive.adoption import Adopter, Adoption
from orchestrator.handoff.receive.arrival import Arrival
from orchestrator.handoff.receive.path_map import PathMap
from orchestrator.handoff.receive.unpacking import read_history
from orchestrator.handoff.secrets import Secrets, find_secrets
from orchestrator.handoff.send import contents, departure, packing
from orchestrator.handoff.send.readme import next_command
from orchestrator.model.arm import ArmSpec
from orchestrator.model.fields import parse_memory
from orchestrator.model.history import History
from orchestrator.model.records import Handoff, Request
from orchestrator.model.secrets import Masker
from orchestrator.progress import Progress, unwatched
from orchestrator.schemas.bodies import AdoptBody, HandoffBody, ReclaimBody
from orchestrator.schemas.filters import UpdateQuery
from orchestrator.schemas.paging import every
from orchestrator.schemas.spreadsheets import updates_as_csv
from orchestrator.schemas.views import Adopted, Change, HandedOff, InstallationView
from orchestrator.service.context import Context
from orchestrator.service.control import add_request
from orchestrator.service.environment import recorded_site, recorded_variables
from orchestrator.service.reconciler import open_arm, reconcile
from orchestrator.service.reindex import restore
from orchestrator.service.reports.curves import metric_names, updates
from orchestrator.service.requests import check_reason
from orchestrator.service.submit import admission
from orchestrator.service.submit.shapes import require_workable_shapes
from orchestrator.spec.parsing.documents import parse_overrides
from orchestrator.spec.ranks import require_the_same_ranks
from orchestrator.spec.resolve import ResolvedArm
from orchestrator.store.index import lock_arm
from orchestrator.store.queries import INSTALLATION_NAME, installation_name
from orchestrator.store.tables import ArmRow, IdentityRow
from orchestrator.store.turns import TaskTurns
from trainonce.errors import TrainonceError
from trainonce.hashing import hash_json
from trainonce.saving.pattern import Found
from trainonce.saving.seal import seal_path
from trainonce.storage import Storage

ANYONE = "anyone"
_NOT_APPLIED = (
    "The options were not applied again. `amend` changes its settings. For another --map, hand it off and adopt it "
    "in a new TRAINONCE_HOME, or give it mended inputs with `amend --set inputs.NAME=PATH --accept REASON`."
)


def installation(context: Context) -> InstallationView:
    return InstallationView(name=installation_name(context.database))


@dataclass(frozen=True)
class InAMove:
    """The bundle's folder is our own, and may hold a draft that has been copied already."""

    to: str  # the cluster
    only_if_it_waits: bool
    number: int  # which that folder has

    def require_wanted(self, now: History) -> None:
        """Of the very history that its request is added to."""
        name = now.spec.full_name
        if len(arrival.moves_of(now.before_leaving)) != self.number:
            raise ConflictError(f"{name} was moved or taken back while this command was at work. Run it again.")
        if self.only_if_it_waits and not now.handed_off and (now.running or not now.goes_on):
            raise ConflictError(f"{name} has started or been stopped meanwhile, and stays where it is.")


def handoff(
    context: Context,
    campaign: str,
    arm: str,
    body: HandoffBody,
    progress: Progress = unwatched,
    move: InAMove | None = None,
) -> HandedOff:
    arm_id, out = context.arm_id(campaign, arm), _absolute("out", body.out)
    directory = open_arm(context, arm_id).attempts()[-1]
    with alone(context, directory.history().arm.id, directory.history().spec, progress if move else None):
        history = directory.history()
        handoff = plan_handoff(context, history, out, body.to, move.to if move else None)
        place, ours = departure.place_of_bundle(history), packing.handoff_in(out) == handoff.id
        if place and not (ours and place == str(out)):
            raise departure.one_bundle_only(history)
        finished = ours and (out / bundle.SUMS).exists()
        notes = [] if finished else _pack(context, arm_id, directory, handoff, body, progress, move)
        (out / bundle.UNFINISHED).unlink(missing_ok=True)
    reconcile(context, [arm_id], ask=True)
    made = Bundle.open(out)
    return HandedOff(
        changed=not finished,
        arm=context.summaries([arm_id])[arm_id],
        out=str(out),
        to=handoff.to,
        checkpoints=[each.update for each in made.record.checkpoints],
        size=sum(copying.size_of(out / name) for name in made.sums),
        withheld=list(made.record.withheld),
        notes=notes,
        next_command=next_command(history, made.record, out.name),
    )


def reclaim(context: Context, campaign: str, arm: str, body: ReclaimBody) -> Change:
    check_reason("--force", body.force)
    directory = open_arm(context, context.arm_id(campaign, arm))

    def decide(history: History, time: float) -> Request | None:
        if history.handed_off and arrival.is_coming_back(directory, history):
            raise ConflictError(f"{history.spec.full_name} is half adopted here. Run that `trainonce adopt` again.")
        request = departure.reclaim(history, context.actor, time, body.force)
        if request is None or departure.place_of_bundle(history) is None:
            return request
        return request.model_copy(
            update={"reason": f"{request.reason.rstrip('.')}. {_void(context, request.handoff, time)}"}
        )

    return add_request(context, campaign, arm, decide, even_if_handed_off=True)


def plan_handoff(context: Context, history: History, out: Path, to: str | None, cluster: str | None = None) -> Handoff:
    me, earlier = installation(context).name, history.handed_off
    if to is None and not earlier:
        raise BadInputError(
            "Say who may adopt it, since every copy of a bundle that names nobody can be adopted and trained. "
            "Run `trainonce installation` on the other side, and pass that name as --to NAME; or pass --to anyone."
        )
    if to not in (None, ANYONE) and (to == me or not INSTALLATION_NAME.fullmatch(to or "")):
        raise BadInputError(f"--to {to}: name another installation, as `trainonce installation` prints it there.")
    if earlier and to not in (None, earlier.to or ANYONE):
        raise ConflictError(
            f"{history.spec.full_name} is handed off already, to {earlier.to or 'whoever adopts it first'}. "
            "Leave --to out, or reclaim it first."
        )
    if history.needs_its_parent and not history.running:
        raise ConflictError(
            f"{history.spec.full_name} has not taken its copy of its origin yet. Hand it off once it has trained, or "
            "hand its parent off, and submit the branch there."
        )
    if not context.scheduler_of(history).within_reach():
        raise ConflictError(
            f"The jobs of {history.spec.full_name} are another user's or another host's. Hand it off from there."
        )
    new = Handoff(id=secrets.token_hex(8), source=me, to=None if to == ANYONE else to, out="", cluster=cluster)
    return (earlier or new).model_copy(update={"out": str(out)})


def secrets_of(history: History, gathered: contents.Contents, harmless: Collection[str]) -> Secrets:
    return Secrets(
        [*gathered.tokens(), *find_secrets(history.specs, [os.environ, recorded_variables(history)])], harmless
    )


def _pack(
    context: Context,
    arm_id: int,
    directory: ArmDirectory,
    handoff: Handoff,
    body: HandoffBody,
    progress: Progress,
    move: InAMove | None,
) -> list[str]:
    def ask_to_leave(now: History, time: float) -> Request | None:
        if move:
            move.require_wanted(now)
        return departure.ask_to_leave(now, context.actor, time, handoff, now=body.now)

    def is_ahead(found: Found) -> bool:
        """Any other would lengthen the pause."""
        return move is None or (out / contents.name_in_bundle(directory, seal_path(found.path))).exists()

    out, history, small = Path(handoff.out), directory.history(), largest_input(body.inputs_up_to)
    spec = history.spec
    if move is None:
        packing.check_out(out, directory, handoff.id if history.handed_off else None)
    snapshots.restore(history)
    if not history.handed_off:
        if not history.running:
            contents.require_a_checkpoint(directory, history)
        with suppress(FileNotFoundError):  # a running job may prune as we count
            size = contents.gather(directory, small).size + contents.size_of_checkpoints(
                contents.checkpoints_of(directory)[:2]
            )
            require_space(out, 0 if move else size, "The arm was left as it is. Make room, or name another --out.")
    progress("Waiting until it has saved and stopped", 0, 0)
    add_request(context, spec.campaign, spec.name, ask_to_leave, even_if_handed_off=True)
    directory = directory.attempts()[-1]
    if (standing := directory.history().handed_off) is None or standing.id != handoff.id:
        raise ConflictError(
            f"{spec.full_name} was handed off or reclaimed by another command just now. See `trainonce events`."
        )
    scheduler = context.scheduler_of(history)
    departure.entomb(directory, scheduler, context.clock, handoff, lambda: reconcile(context, [arm_id], ask=True))
    progress("Verifying its checkpoints", 0, 0)
    history = directory.history()
    choices = contents.choose_checkpoints(directory, history, is_ahead, with_pins=move is not None)
    gathered = contents.gather(directory, small)
    packer = packing.Packer(directory, handoff, secrets_of(history, gathered, body.not_secret), gathered, choices)
    packer.notes += [*contents.describe_choice(directory, choices), *contents.describe_ignored(spec)]
    packer.copy_files(progress, linking=move is not None)
    departure.note_bundle(directory, context.actor, context.clock.now(), handoff)
    which = UpdateQuery()
    packer.finish(
        updates_as_csv(
            metric_names(context, spec.campaign, spec.name, which),
            every(partial(updates, context, spec.campaign, spec.name, which)),
        )
    )
    return packer.notes


def _void(context: Context, handoff: Handoff, time: float) -> str:
    """Our own receipt keeps others from the bundle, if it is still where it was made."""
    out, me = Path(handoff.out), installation(context).name
    if packing.handoff_in(out) == handoff.id:
        with suppress(TrainonceError):
            arrival.leave_receipt(Storage(), out, handoff, me, time)
    owner = arrival.receipt_of(Storage(), out, handoff)
    if owner not in (None, me):
        return f"WARNING: {owner} has adopted it. Unless it is cancelled there, it is trained twice."
    voided = f"The bundle in {out} can no longer be adopted. " if owner else ""
    return f"{voided}Any copy of the bundle elsewhere still can, so delete those."


@contextmanager
def alone(context: Context, arm_id: str, spec: ArmSpec, patiently: Progress | None = None) -> Iterator[TaskTurns]:
    """Two commands would write the same files, perhaps from two login hosts. Who owns the arm does not depend on this.

    A move waits its turn, since the process of one that was cut may still be finishing its step.
    """

    def blocked() -> None:
        if patiently is None:
            raise ConflictError(f"Another `handoff` or `adopt` of {spec.full_name} is at work. Let it finish.")
        patiently("Waiting for an earlier command to finish", 0, 0)

    (folder := context.settings.make_home() / "moves").mkdir(exist_ok=True)
    with (turns := TaskTurns(folder / hash_json(arm_id)[:16], blocked)).held():
        yield turns


def _absolute(name: str, path: str) -> Path:
    if not (os.path.isabs(path) and path.isprintable()):
        raise BadInputError(f"{name} must be an absolute path, and {path!r} is not.")
    return Path(os.path.realpath(path))


def largest_input(size: str) -> int:
    try:
        return parse_memory(size) << 20
    except ValueError:
        raise BadInputError(f"--inputs-up-to: {size!r} is not a size. Write it as 2G or 800M.") from None


def adopt(
    context: Context, body: AdoptBody, progress: Progress = unwatched, implied: Mapping[str, str] | None = None
) -> Adopted:
    """A move has prefixes that are `implied`, if only none, and its bundle is a copy of our own."""
    check_reason("--duplicate", body.duplicate)
    check_reason("--accept", body.accept)
    folder, paths = _absolute("bundle", body.bundle), PathMap.parse(body.map, implied)
    changes = parse_overrides(body.set, _absolute("set_dir", body.set_dir) if body.set_dir else folder.parent)
    opened = Bundle.open(folder)
    brought, handoff, me = read_history(opened), opened.record.handoff, installation(context).name
    moving = implied is not None
    with alone(context, brought.arm.id, brought.spec, progress if moving else None) as turn:
        here, notes = recorded(context, brought.spec.campaign, brought.spec.name), []
        arriving = arrival.kind_of_arrival(here, brought, handoff)
        require_no_former_self(context, brought.arm.id, brought.spec)
        if arriving is Arrival.DONE:
            notes = [_NOT_APPLIED] if (body.map or body.set or body.hold) and not moving else []
        else:
            arrival.check_owner(Storage(), folder, handoff, me)
            adoption = Adoption(opened, brought, here, changes, paths, context.settings.home)
            if here is None and os.path.lexists(adoption.spec.directory):
                here = _unrecorded(adoption.spec.directory, handoff)
            else:
                if body.accept is None:
                    require_the_same_ranks(brought.spec, adoption.spec)
                require_workable_shapes(ResolvedArm(adoption.spec, None), folder / "code")
                remarks = (
                    body.accept and f"Accepted, because: {body.accept}",
                    check_twin(context, brought.spec, body.duplicate, known=bool(brought.arm.duplicate_reason)),
                )
                remark = " ".join(filter(None, remarks))
                site = recorded_site(context, [adoption.spec.root])
                now = context.clock.now()
                adopter = Adopter(me, context.actor, site, now, body.hold, body.check_paths, remark, linking=moving)
                adoption.carry_out(adopter, progress, turn.confirm)
                here, notes = ArmDirectory(adoption.spec.directory).attempts()[-1].history(), adoption.notes
    assert here is not None
    arm_id = _record_adopted(context, here)
    reconcile(context, [arm_id], ask=True)
    return Adopted(
        changed=arriving is not Arrival.DONE,
        arm=context.summaries([arm_id])[arm_id],
        directory=str(here.spec.directory),
        checkpoints=[each.update for each in reversed(here.adoption.checkpoints)] if here.adoption else [],
        notes=[*map(Masker(here.specs), notes)],
    )


def recorded(context: Context, campaign: str, arm: str) -> History | None:
    try:
        return open_arm(context, context.arm_id(campaign, arm)).attempts()[-1].history()
    except NotFoundError:
        return None


def require_no_former_self(context: Context, arm_id: str, spec: ArmSpec) -> None:
    """One database cannot have its jobs twice."""
    with context.database.read() as session:
        former = session.scalar(select(ArmRow).where(ArmRow.record["id"].as_string() == arm_id))
        if former and former.full_name != spec.full_name:
            raise ConflictError(
                f"{spec.full_name} was here as {former.full_name}, before it was renamed. Give it that name again, or "
                f"delete what it has left here with `trainonce delete {shlex.quote(former.full_name)}`. Then run this "
                "again."
            )


def check_twin(context: Context, spec: ArmSpec, duplicate: str | None, *, known: bool) -> str | None:
    """It is `known` to be a duplicate if it was submitted as one. That excuses the pair, whichever of the two comes."""
    with context.database.read() as session:
        owner = session.get(IdentityRow, (spec.digest, spec.code_digest))
        twin = owner.arm.full_name if owner and owner.arm.full_name != spec.full_name else None
        known = known or bool(owner and owner.arm.record.get("duplicate_reason"))
    if twin and not (duplicate or known):
        raise admission.twin_conflict(spec, twin)
    return f"A duplicate of {twin}, because: {duplicate}" if twin and duplicate else None


def _record_adopted(context: Context, history: History) -> int:
    try:
        with context.database.write() as session:
            arm = lock_arm(session, restore(session, history, "Submitted."))
            arm.active = True
            for spec in history.specs:
                admission.claim_identity(session, arm, spec)
            return arm.id
    except IntegrityError:
        raise ConflictError(
            f"{history.spec.full_name} was recorded by someone else just now. Run this again."
        ) from None


def _unrecorded(folder: Path, handoff: Handoff) -> History:
    """An adoption may have been cut short just before the database heard of it."""
    directory = ArmDirectory(folder)
    here = directory.attempts()[-1].history() if directory.arm() else None
    if here is None or here.adoption is None or here.adoption.handoff != handoff or here.handed_off:
        raise ConflictError(
            f"{folder} exists, and this database does not know it. Choose another place with --set root=DIR, "
            "or take that arm in with `trainonce reindex`."
        )
    return here
