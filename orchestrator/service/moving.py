"""The use cases that give an arm away, or take that back."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.folders import require_space
from orchestrator.errors import BadInputError, ConflictError
from orchestrator.handoff import bundle, copying
from orchestrator.handoff.bundle import Bundle
from orchestrator.handoff.receive import arrival
from orchestrator.handoff.secrets import Secrets, find_secrets
from orchestrator.handoff.send import contents, departure, packing
from orchestrator.handoff.send.readme import next_command
from orchestrator.model.fields import parse_memory
from orchestrator.model.history import History
from orchestrator.model.records import Handoff, Request
from orchestrator.progress import Progress, unwatched
from orchestrator.schedulers.choose import scheduler_for
from orchestrator.schemas.backend import every
from orchestrator.schemas.bodies import HandoffBody, ReclaimBody, UpdateQuery
from orchestrator.schemas.views import Change, HandedOff, InstallationView, updates_as_csv
from orchestrator.service.changing import Changing, check_reason
from orchestrator.store.queries import INSTALLATION_NAME, installation_name
from trainonce.errors import TrainonceError
from trainonce.hashing import hash_json
from trainonce.storage import Storage

ANYONE = "anyone"


class Moving(Changing):
    def installation(self) -> InstallationView:
        return InstallationView(name=installation_name(self._database))

    def handoff(self, campaign: str, arm: str, body: HandoffBody, progress: Progress = unwatched) -> HandedOff:
        arm_id, out = self._id(campaign, arm), absolute("out", body.out)
        directory = self._reconciler.open(arm_id).attempts()[-1]
        with self._alone(directory.history()):
            history = directory.history()
            handoff = self._plan_handoff(history, out, body.to)
            place, ours = departure.place_of_bundle(history), packing.handoff_in(out) == handoff.id
            if place and not (ours and place == str(out)):
                raise departure.one_bundle_only(history)
            finished = ours and (out / bundle.SUMS).exists()
            notes = [] if finished else self._pack(arm_id, directory, handoff, body, progress)
            (out / bundle.UNFINISHED).unlink(missing_ok=True)
        self._reconciler.run([arm_id], ask=True)
        made = Bundle.open(out)
        return HandedOff(
            changed=not finished,
            arm=self._summaries([arm_id])[arm_id],
            out=str(out),
            to=handoff.to,
            checkpoints=[each.update for each in made.record.checkpoints],
            size=sum(copying.size_of(out / name) for name in made.sums),
            withheld=list(made.record.withheld),
            notes=notes,
            next_command=next_command(history, made.record, out.name),
        )

    def reclaim(self, campaign: str, arm: str, body: ReclaimBody) -> Change:
        check_reason("--force", body.force)
        directory = self._reconciler.open(self._id(campaign, arm))

        def decide(history: History, time: float) -> Request | None:
            if history.handed_off and arrival.is_coming_back(directory, history):
                raise ConflictError(f"{history.spec.full_name} is half adopted here. Run that `trainonce adopt` again.")
            request = departure.reclaim(history, self._actor, time, body.force)
            if request is None or departure.place_of_bundle(history) is None:
                return request
            return request.model_copy(
                update={"reason": f"{request.reason.rstrip('.')}. {self._void(request.handoff, time)}"}
            )

        return self._request(campaign, arm, decide, even_if_handed_off=True)

    def _plan_handoff(self, history: History, out: Path, to: str | None) -> Handoff:
        me, earlier = self.installation().name, history.handed_off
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
        if not scheduler_for(history.spec.scheduler, history.site).within_reach():
            raise ConflictError(
                f"The jobs of {history.spec.full_name} are another user's or another host's. Hand it off from there."
            )
        handoff = earlier or Handoff(id=secrets.token_hex(8), source=me, to=None if to == ANYONE else to, out="")
        return handoff.model_copy(update={"out": str(out)})

    def _pack(
        self, arm_id: int, directory: ArmDirectory, handoff: Handoff, body: HandoffBody, progress: Progress
    ) -> list[str]:
        out, history, small = Path(handoff.out), directory.history(), _bytes(body.inputs_up_to)
        spec = history.spec
        packing.check_out(out, directory, handoff.id if history.handed_off else None)
        if not history.handed_off:
            with suppress(FileNotFoundError):  # a running job may prune as we count
                size = contents.gather(directory, small).size + contents.size_of_checkpoints(
                    contents.checkpoints_of(directory)[:2]
                )
                require_space(out, size, "The arm was left as it is. Make room, or name another --out.")
        progress("Waiting until it has saved and stopped", 0, 0)
        self._request(
            spec.campaign,
            spec.name,
            lambda now, time: departure.ask_to_leave(now, self._actor, time, handoff, now=body.now),
            even_if_handed_off=True,
        )
        directory = directory.attempts()[-1]
        if (standing := directory.history().handed_off) is None or standing.id != handoff.id:
            raise ConflictError(
                f"{spec.full_name} was handed off or reclaimed by another command just now. See `trainonce events`."
            )
        scheduler = scheduler_for(spec.scheduler, history.site)
        departure.entomb(directory, scheduler, self._clock, handoff, lambda: self._reconciler.run([arm_id], ask=True))
        progress("Verifying its checkpoints", 0, 0)
        history = directory.history()
        choices, gathered = contents.choose_checkpoints(directory, history), contents.gather(directory, small)
        packer = packing.Packer(
            directory,
            handoff,
            Secrets([*gathered.tokens(), *find_secrets(history.specs, os.environ)], body.not_secret),
            gathered,
            choices,
        )
        packer.notes += [*contents.describe_choice(directory, choices), *contents.describe_ignored(spec)]
        packer.copy_files(progress)
        departure.note_bundle(directory, self._actor, self._clock.now(), handoff)
        which = UpdateQuery()
        packer.finish(
            updates_as_csv(
                self.metric_names(spec.campaign, spec.name, which),
                every(partial(self.updates, spec.campaign, spec.name, which)),
            )
        )
        return packer.notes

    def _void(self, handoff: Handoff, time: float) -> str:
        """Our own receipt keeps others from the bundle, if it is still where it was made."""
        out, me = Path(handoff.out), self.installation().name
        if packing.handoff_in(out) == handoff.id:
            with suppress(TrainonceError):
                arrival.leave_receipt(Storage(), out, handoff, me, time)
        owner = arrival.receipt_of(Storage(), out, handoff)
        if owner not in (None, me):
            return f"WARNING: {owner} has adopted it. Unless it is cancelled there, it is trained twice."
        voided = f"The bundle in {out} can no longer be adopted. " if owner else ""
        return f"{voided}Any copy of the bundle elsewhere still can, so delete those."

    @contextmanager
    def _alone(self, history: History) -> Iterator[None]:
        """Two commands would write the same files. Who owns the arm does not depend on this lock."""
        locks = self._settings.make_home() / "locks"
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


def absolute(name: str, path: str) -> Path:
    if not (os.path.isabs(path) and path.isprintable()):
        raise BadInputError(f"{name} must be an absolute path, and {path!r} is not.")
    return Path(os.path.realpath(path))


def _bytes(size: str) -> int:
    try:
        return parse_memory(size) << 20
    except ValueError:
        raise BadInputError(f"--inputs-up-to: {size!r} is not a size. Write it as 2G or 800M.") from None
