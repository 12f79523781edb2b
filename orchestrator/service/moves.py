"""The use cases that move an arm: to another installation, from one, or into an interactive job."""

import fcntl
import os
import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from sqlalchemy.exc import IntegrityError

from orchestrator.armdir import snapshots
from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.environment import recorded_environment
from orchestrator.armdir.folders import require_space
from orchestrator.chain.advance import Chain, job_request
from orchestrator.clock import Clock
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
from orchestrator.model.fields import parse_memory
from orchestrator.model.history import Allocation, History
from orchestrator.model.records import Ending, Handoff, Intent, Joined, Outcome, Request, Start
from orchestrator.model.resources import Resources
from orchestrator.model.secrets import Masker
from orchestrator.progress import Progress, unwatched
from orchestrator.rules.chain import eviction
from orchestrator.schedulers import slurm_join
from orchestrator.schedulers.base import Schedulers, clean_environment
from orchestrator.schedulers.slurm import SlurmScheduler
from orchestrator.schemas.backend import every
from orchestrator.schemas.bodies import AdoptBody, HandoffBody, ReclaimBody, UpdateQuery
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
from orchestrator.store.tables import IdentityRow
from trainonce.errors import TrainonceError
from trainonce.hashing import hash_json
from trainonce.storage import Storage

ANYONE = "anyone"
_NOT_APPLIED = (
    "The options were not applied again. `amend` changes its settings. For another --map, hand it off and adopt it "
    "in a new TRAINONCE_HOME, or give it mended inputs with `amend --set inputs.NAME=PATH --accept REASON`."
)
# srun describes its one-node step in variables, which the supervisor's own srun would take for options.
_OUT_OF_THE_STEP = """
unset $(compgen -e | grep '^SLURM_' | grep -Ev '^SLURM_(JOB_ID|CONF|CONF_SERVER|JWT|CLUSTER_NAME)$')
export SLURM_JOB_NODELIST="$0"
exec "$@"
"""


def installation(context: Context) -> InstallationView:
    return InstallationView(name=installation_name(context.database))


def handoff(context: Context, campaign: str, arm: str, body: HandoffBody, progress: Progress = unwatched) -> HandedOff:
    arm_id, out = context.arm_id(campaign, arm), _absolute("out", body.out)
    directory = open_arm(context, arm_id).attempts()[-1]
    with _alone(context, directory.history()):
        history = directory.history()
        handoff = _plan_handoff(context, history, out, body.to)
        place, ours = departure.place_of_bundle(history), packing.handoff_in(out) == handoff.id
        if place and not (ours and place == str(out)):
            raise departure.one_bundle_only(history)
        finished = ours and (out / bundle.SUMS).exists()
        notes = [] if finished else _pack(context, arm_id, directory, handoff, body, progress)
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


def _plan_handoff(context: Context, history: History, out: Path, to: str | None) -> Handoff:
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
    handoff = earlier or Handoff(id=secrets.token_hex(8), source=me, to=None if to == ANYONE else to, out="")
    return handoff.model_copy(update={"out": str(out)})


def _pack(
    context: Context, arm_id: int, directory: ArmDirectory, handoff: Handoff, body: HandoffBody, progress: Progress
) -> list[str]:
    out, history, small = Path(handoff.out), directory.history(), _bytes(body.inputs_up_to)
    spec = history.spec
    packing.check_out(out, directory, handoff.id if history.handed_off else None)
    snapshots.restore(history)
    if not history.handed_off:
        if not history.running:
            contents.require_a_checkpoint(directory, history)
        with suppress(FileNotFoundError):  # a running job may prune as we count
            size = contents.gather(directory, small).size + contents.size_of_checkpoints(
                contents.checkpoints_of(directory)[:2]
            )
            require_space(out, size, "The arm was left as it is. Make room, or name another --out.")
    progress("Waiting until it has saved and stopped", 0, 0)
    add_request(
        context,
        spec.campaign,
        spec.name,
        lambda now, time: departure.ask_to_leave(now, context.actor, time, handoff, now=body.now),
        even_if_handed_off=True,
    )
    directory = directory.attempts()[-1]
    if (standing := directory.history().handed_off) is None or standing.id != handoff.id:
        raise ConflictError(
            f"{spec.full_name} was handed off or reclaimed by another command just now. See `trainonce events`."
        )
    scheduler = context.scheduler_of(history)
    departure.entomb(directory, scheduler, context.clock, handoff, lambda: reconcile(context, [arm_id], ask=True))
    progress("Verifying its checkpoints", 0, 0)
    history = directory.history()
    choices, gathered = contents.choose_checkpoints(directory, history), contents.gather(directory, small)
    packer = packing.Packer(
        directory,
        handoff,
        Secrets(
            [*gathered.tokens(), *find_secrets(history.specs, [os.environ, recorded_variables(history)])],
            body.not_secret,
        ),
        gathered,
        choices,
    )
    packer.notes += [*contents.describe_choice(directory, choices), *contents.describe_ignored(spec)]
    packer.copy_files(progress)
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
def _alone(context: Context, history: History) -> Iterator[None]:
    """Two commands would write the same files. Who owns the arm does not depend on this lock."""
    locks = context.settings.make_home() / "locks"
    locks.mkdir(exist_ok=True)
    with (locks / hash_json(history.arm.id)[:16]).open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(
                f"Another `handoff` or `adopt` of {history.spec.full_name} is at work. Let it finish."
            ) from None
        except OSError:  # this file system has no locks
            pass
        yield


def _absolute(name: str, path: str) -> Path:
    if not (os.path.isabs(path) and path.isprintable()):
        raise BadInputError(f"{name} must be an absolute path, and {path!r} is not.")
    return Path(os.path.realpath(path))


def _bytes(size: str) -> int:
    try:
        return parse_memory(size) << 20
    except ValueError:
        raise BadInputError(f"--inputs-up-to: {size!r} is not a size. Write it as 2G or 800M.") from None


def adopt(context: Context, body: AdoptBody, progress: Progress = unwatched) -> Adopted:
    check_reason("--duplicate", body.duplicate)
    check_reason("--accept", body.accept)
    folder, paths = _absolute("bundle", body.bundle), PathMap.parse(body.map)
    changes = parse_overrides(body.set, _absolute("set_dir", body.set_dir) if body.set_dir else folder.parent)
    opened = Bundle.open(folder)
    brought, handoff, me = read_history(opened), opened.record.handoff, installation(context).name
    with _alone(context, brought):
        here, notes = _recorded(context, brought), []
        arriving = arrival.kind_of_arrival(here, brought, handoff)
        if arriving is Arrival.DONE:
            notes = [_NOT_APPLIED] if body.map or body.set or body.hold else []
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
                    _check_twin(context, brought, body.duplicate),
                )
                remark = " ".join(filter(None, remarks))
                site = recorded_site(context, [adoption.spec.root])
                adopter = Adopter(me, context.actor, site, context.clock.now(), body.hold, body.check_paths, remark)
                adoption.carry_out(adopter, progress)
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


def _recorded(context: Context, brought: History) -> History | None:
    try:
        return open_arm(context, context.arm_id(brought.spec.campaign, brought.spec.name)).attempts()[-1].history()
    except NotFoundError:
        return None


def _check_twin(context: Context, brought: History, duplicate: str | None) -> str | None:
    spec = brought.spec
    with context.database.read() as session:
        owner = session.get(IdentityRow, (spec.digest, spec.code_digest))
        twin = owner.arm.full_name if owner and owner.arm.full_name != spec.full_name else None
    if twin and not (duplicate or brought.arm.duplicate_reason):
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


class Join:
    """An allocation that runs in the user's own interactive job. It needs no database, as that may be on another host.

    Its supervisor is a step of that job, in a session of its own, so the terminal's signals reach only the command
    that started it. That command passes a stop on by a file: srun would turn a signal into a kill.
    """

    def __init__(
        self, directory: ArmDirectory, schedulers: Schedulers, clock: Clock, job_id: str | None, gpus: str | None
    ) -> None:
        """Raises unless the job can hold the arm. Changes nothing."""
        history = directory.history()
        _require_free(history)
        scheduler = schedulers(history.spec.scheduler, history.site)
        if not isinstance(scheduler, SlurmScheduler):
            raise BadInputError(
                f"{history.spec.full_name} is on the local scheduler, whose jobs run on this machine anyway. "
                "Use `trainonce resume`."
            )
        job_id = job_id or os.environ.get("SLURM_JOB_ID")
        if not job_id:
            raise BadInputError("This shell is in no Slurm job. Start one with `salloc`, or name one with --job ID.")
        if not scheduler.within_reach() or os.environ.get("SLURM_CONF") not in (
            None,
            history.site.environment.get("SLURM_CONF", os.environ.get("SLURM_CONF")),
        ):
            raise ConflictError(
                f"{history.spec.full_name} was submitted by another user, or to another cluster. "
                "Join it as that user, there."
            )
        self._directory, self._clock = directory, clock
        self._environment = recorded_environment(history)
        self._shape, self._resources, self._joined = _first_to_fit(scheduler, job_id, history.spec.resources, gpus)
        self._chain = Chain(directory, scheduler, clock)
        self.number = 0

    @property
    def allocation(self) -> Allocation:
        return self._directory.history().allocations[self.number - 1]

    def start(self) -> subprocess.Popen[bytes]:
        """Take the place of any queued job, and start the supervisor."""
        directory, token = self._directory, secrets.token_hex(8)
        while True:
            history = directory.history()
            _require_free(history)
            self.number = len(history.allocations) + 1
            job = job_request(history.spec, history.site, history.runtime, history.attempt, self.number, token)
            intent = Intent(
                token=token,
                name=job.name,
                time=self._clock.now(),
                resources=self._resources,
                shape=self._shape,
                requests=len(history.requests),
                joined=self._joined,
                runtime=history.runtime,
                environment=history.site.recorded,
            )
            if directory.intend(self.number, intent):
                break
        history = self._chain.advance({})
        if history.running or not self.allocation.pending:
            self.close("Another job began to train first.")
            raise ConflictError(
                f"{history.spec.full_name} has just started in another job, or been stopped. See `trainonce show`."
            )
        srun = slurm_join.step(self._joined, self._joined.nodes[:1], f"--job-name={job.name}", "--unbuffered")
        with job.log.open("ab") as log:
            return subprocess.Popen(
                [*srun, "bash", "-c", _OUT_OF_THE_STEP, ",".join(self._joined.nodes), *job.command],
                cwd=job.folder,
                env=clean_environment(history.site, self._environment),
                umask=self._environment.umask if self._environment else -1,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def ask_to_leave(self) -> None:
        self._directory.allocation(self.number).leave.touch()

    def leave_now(self) -> None:
        sealed = self._directory.sealed_by(self.number)
        self._directory.end(self.number, eviction("from the terminal", self._clock.now(), sealed))

    def close(self, why: str) -> None:
        """For when the supervisor has gone, or will not come: batch jobs take over."""
        unused = Ending(outcome=Outcome.UNUSED, reason=why, time=self._clock.now())
        self._directory.start(self.number, Start(time=unused.time, withdrawn=unused))
        self._chain.advance(self._chain.observe())


def _first_to_fit(
    scheduler: SlurmScheduler, job_id: str, resources: Resources, gpus: str | None
) -> tuple[int, Resources, Joined]:
    """If no shape does, the error is that of the arm's own."""
    refusals: dict[tuple[int, int], ConflictError] = {}
    for place, shape in enumerate(resources.shapes):
        try:
            if (shape.nodes, shape.gpus) not in refusals:
                return place, shape, scheduler.examine_for_join(job_id, shape, gpus)
        except ConflictError as error:
            refusals[shape.nodes, shape.gpus] = error
    raise next(iter(refusals.values()))


def _require_free(history: History) -> None:
    name = history.spec.full_name
    if history.spec.branch and history.awaits_origin:
        raise ConflictError(f"{name} is waiting for {history.spec.branch.origin}. Join it once that is saved.")
    if history.completion:
        raise ConflictError(f"{name} is complete. To train it further, amend `until`.")
    for each in history.allocations:
        if each.running or (each.pending and each.intent.joined):
            raise ConflictError(
                f"{name} is running in job {each.job_id}. To move it here, cancel it, "
                "wait until it has stopped, and join."
            )
