"""The use cases that change a recorded arm."""

from collections.abc import Callable
from pathlib import Path

from sqlalchemy.exc import IntegrityError

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.folders import hide_from_git
from orchestrator.errors import BadInputError, ConflictError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.history import History
from orchestrator.model.records import Request, State
from orchestrator.model.secrets import Masker
from orchestrator.schedulers.choose import scheduler_for
from orchestrator.schemas.bodies import AmendBody, ResealBody, RestartBody, SubmitBody
from orchestrator.schemas.views import Change
from orchestrator.service import requests
from orchestrator.service.artifacts import free_space, reseal
from orchestrator.service.looking import Looking
from orchestrator.service.submit import admission
from orchestrator.service.submit.revisions import Revision, drift
from orchestrator.spec.changes import accept, amend, respecify
from orchestrator.spec.identity.science import compare
from orchestrator.spec.resolve import ResolvedArm
from orchestrator.store.index import wake
from orchestrator.store.queries import get_arm


class Changing(Looking):
    def cancel(self, campaign: str, arm: str, now: bool = False) -> Change:
        return self._request(campaign, arm, lambda history, time: requests.cancel(history, self._actor, time, now=now))

    def resume(self, campaign: str, arm: str) -> Change:
        change = self._request(campaign, arm, lambda history, time: requests.resume(history, self._actor, time))
        history = self._history(campaign, arm)
        if not change.changed and change.arm.state is State.COMPLETED:
            change.message += f" {requests.how_to_go_further(history)}"
        change.notes += drift(history.spec, self._settings.home)
        return change

    def amend(self, campaign: str, arm: str, body: AmendBody) -> Change:
        check_reason("--accept", body.accept)
        check_reason("--duplicate", body.duplicate)
        known, taken = self._progress(campaign, arm), []

        def decide(history: History, time: float) -> Request | None:
            old, folder = history.spec, Path(history.spec.code or history.spec.root, body.set_dir or "")
            if body.accept is None:
                new = ResolvedArm(amend(old, body.set, folder), None)
            else:
                new = accept(old, body.set, folder, self._settings.home)
            taken.append(new.spec)
            changes = compare(old, new.spec, new.code)
            request = requests.amend(history, self._actor, time, new.spec, changes, known, body.accept)
            if request and body.accept is not None and not body.dry_run:
                return self._claim(old, new, request, body.duplicate)
            return request

        change = self._request(campaign, arm, decide, dry_run=body.dry_run)
        if body.accept is not None:
            change.notes += drift(taken[-1], self._settings.home)
        if not body.dry_run and any(each.startswith("checkpoints") for each in body.set):
            change.notes += self._free_space(campaign, arm)
        return change

    def restart(self, campaign: str, arm: str, body: RestartBody) -> Change:
        check_reason("--duplicate", body.duplicate)
        taken = []

        def decide(history: History, time: float) -> Request:
            old = history.spec
            new = respecify(old, body.set, Path(old.code or old.root, body.set_dir or ""), self._settings.home)
            taken.append(new.spec)
            request = requests.restart(history, self._actor, time, new.spec, compare(old, new.spec, new.code))
            return request if body.dry_run else self._claim(old, new, request, body.duplicate)

        change = self._request(campaign, arm, decide, dry_run=body.dry_run)
        change.notes += drift(taken[-1], self._settings.home, option="--restart")
        return change

    def _revise(self, seen: ArmSpec, revision: Revision, body: SubmitBody) -> list[str]:
        """Carry out what a submit has planned for a recorded arm; in a dry run, only see that it can be."""
        campaign, name, new = seen.campaign, seen.name, revision.arm
        known = self._progress(campaign, name)

        def decide(history: History, time: float) -> Request | None:
            if history.spec.stored() != seen.stored():
                raise ConflictError(f"{seen.full_name} was changed by another command just now. Submit again.")
            request: Request | None
            if revision.action == "restart":
                request = requests.restart(history, self._actor, time, new.spec, revision.changes, hold=body.hold)
            else:
                request = requests.amend(history, self._actor, time, new.spec, revision.changes, known, body.accept)
            return self._claim(seen, new, request, body.duplicate) if request and not body.dry_run else request

        change = self._request(campaign, name, decide, dry_run=body.dry_run, ask=False)  # submit asks once for all
        notes = [requests.SHORT_OF_UNTIL] if requests.SHORT_OF_UNTIL in change.message else []
        if body.dry_run:
            return notes
        if any(key.startswith("checkpoints") for key in revision.changes.settings):
            notes += self._free_space(campaign, name)
        if revision.resumes and not body.hold:
            self._request(campaign, name, lambda history, time: requests.resume(history, self._actor, time), ask=False)
        return notes

    def _history(self, campaign: str, arm: str) -> History:
        return self._reconciler.open(self._id(campaign, arm)).attempts()[-1].history()

    def _progress(self, campaign: str, arm: str) -> requests.Progress:
        valid = (each.update for each in self.show(campaign, arm).checkpoints if each.status == "valid")
        with self._database.read() as session:
            return requests.Progress(max(valid, default=0), get_arm(session, campaign, arm).attempts[-1].total)

    def _free_space(self, campaign: str, arm: str) -> list[str]:
        arm_id = self._id(campaign, arm)
        deleted = free_space(self._reconciler.open(arm_id).attempts()[-1], self._clock, self._actor)
        self._reconciler.run([arm_id])
        return [request.reason for request in deleted]

    def reseal(self, campaign: str, arm: str, body: ResealBody) -> Change:
        check_reason("--accept", body.accept)
        arm_id = self._id(campaign, arm)
        self._reconciler.run([arm_id], ask=True)
        directory = self._reconciler.open(arm_id).attempts()[-1]
        history = directory.history()
        scheduler = scheduler_for(history.spec.scheduler, history.site)
        change = self._changed(
            arm_id, directory, reseal(directory, scheduler, self._clock, body.update, self._actor, body.accept)
        )
        change.message = change.message if change.changed else "Nothing to change: the checkpoint matches its seal."
        return change

    def _claim(self, old: ArmSpec, new: ResolvedArm, request: Request, duplicate: str | None) -> Request:
        """Store an arm's new code and make its new identity its own. Return the request, with any twin on record."""
        store_code(new)
        try:
            with self._database.write() as session:
                twin = admission.Twins(session).of(new)
                if not twin:
                    admission.claim_identity(session, get_arm(session, old.campaign, old.name), new.spec)
        except IntegrityError:
            raise ConflictError("The same experiment was submitted just now. Run this again.") from None
        unchanged = (new.spec.digest, new.spec.code_digest) == (old.digest, old.code_digest)
        if twin and not (duplicate or unchanged):
            raise admission.twin_conflict(new.spec, twin)
        remark = f" A duplicate, because: {duplicate}" if twin and duplicate else ""
        return request.model_copy(update={"reason": request.reason + remark})

    def _request(
        self,
        campaign: str,
        arm: str,
        decide: Callable[[History, float], Request | None],
        *,
        even_if_handed_off: bool = False,
        dry_run: bool = False,
        ask: bool = True,
    ) -> Change:
        def decide_now(history: History) -> Request | None:
            if not even_if_handed_off:
                requests.require_ours(history)
            return decide(history, self._clock.now())

        arm_id = self._id(campaign, arm)
        # First learn what has happened, so that a resume forgives the failure that is not on record yet.
        self._reconciler.run([arm_id], ask=ask)
        directory = self._reconciler.open(arm_id)
        if dry_run:
            return self._described(arm_id, directory, decide_now(directory.attempts()[-1].history()))
        wake(self._database, arm_id)
        return self._changed(arm_id, directory, directory.request(decide_now), ask=ask)

    def _changed(self, arm_id: int, directory: ArmDirectory, request: Request | None, *, ask: bool = True) -> Change:
        self._reconciler.run([arm_id], ask=ask)
        return self._described(arm_id, directory, request)

    def _described(self, arm_id: int, directory: ArmDirectory, request: Request | None) -> Change:
        now = self._summaries([arm_id])[arm_id]
        message = (
            Masker(directory.history().specs)(request.reason) if request else f"Nothing to change: it is {now.state}."
        )
        return Change(changed=request is not None, message=message, arm=now)


def check_reason(flag: str, reason: str | None) -> None:
    if reason is not None and not (reason.strip() and reason.isprintable()):
        raise BadInputError(f"{flag} needs a reason, on one line. It goes on record.")


def store_code(arm: ResolvedArm) -> None:
    root = Path(arm.spec.root)
    hide_from_git(root / ".trainonce")
    hide_from_git(root / arm.spec.campaign)
    if arm.code:
        arm.code.store(root)
