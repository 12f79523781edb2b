"""The use case that takes in an arm from another installation."""

import os
from pathlib import Path

from sqlalchemy.exc import IntegrityError

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.errors import ConflictError, NotFoundError
from orchestrator.handoff.bundle import Bundle
from orchestrator.handoff.receive import arrival
from orchestrator.handoff.receive.adoption import Adopter, Adoption
from orchestrator.handoff.receive.arrival import Arrival
from orchestrator.handoff.receive.path_map import PathMap
from orchestrator.handoff.receive.unpacking import read_history
from orchestrator.model.history import History
from orchestrator.model.records import Handoff
from orchestrator.model.secrets import Masker
from orchestrator.progress import Progress, unwatched
from orchestrator.schemas.bodies import AdoptBody
from orchestrator.schemas.views import Adopted
from orchestrator.service.changing import check_reason
from orchestrator.service.moving import Moving, absolute
from orchestrator.service.reindex import restore
from orchestrator.service.submit import admission
from orchestrator.spec.parsing.documents import parse_overrides
from orchestrator.store.index import lock_arm
from orchestrator.store.tables import IdentityRow
from trainonce.storage import Storage

_NOT_APPLIED = (
    "The options were not applied again. `amend` changes its settings. For another --map, hand it off and adopt it "
    "in a new TRAINONCE_HOME, or give it mended inputs with `amend --set inputs.NAME=PATH --accept REASON`."
)


class Adopting(Moving):
    def adopt(self, body: AdoptBody, progress: Progress = unwatched) -> Adopted:
        check_reason("--duplicate", body.duplicate)
        folder, paths = absolute("bundle", body.bundle), PathMap.parse(body.map)
        changes = parse_overrides(body.set, absolute("set_dir", body.set_dir) if body.set_dir else folder.parent)
        opened = Bundle.open(folder)
        brought, handoff, me = read_history(opened), opened.record.handoff, self.installation().name
        with self._alone(brought):
            here, notes = self._recorded(brought), []
            arriving = arrival.kind_of_arrival(here, brought, handoff)
            if arriving is Arrival.DONE:
                notes = [_NOT_APPLIED] if body.map or body.set or body.hold else []
            else:
                arrival.check_owner(Storage(), folder, handoff, me)
                adoption = Adoption(opened, brought, here, changes, paths, self._settings.home)
                if here is None and os.path.lexists(adoption.spec.directory):
                    here = _unrecorded(adoption.spec.directory, handoff)
                else:
                    remark = self._check_twin(brought, body.duplicate)
                    adopter = Adopter(
                        me, self._actor, self._settings.site(), self._clock.now(), body.hold, body.check_paths, remark
                    )
                    adoption.carry_out(adopter, progress)
                    here, notes = ArmDirectory(adoption.spec.directory).attempts()[-1].history(), adoption.notes
        assert here is not None
        arm_id = self._record_adopted(here)
        self._reconciler.run([arm_id], ask=True)
        return Adopted(
            changed=arriving is not Arrival.DONE,
            arm=self._summaries([arm_id])[arm_id],
            directory=str(here.spec.directory),
            checkpoints=[each.update for each in reversed(here.adoption.checkpoints)] if here.adoption else [],
            notes=[*map(Masker(here.specs), notes)],
        )

    def _recorded(self, brought: History) -> History | None:
        try:
            return self._reconciler.open(self._id(brought.spec.campaign, brought.spec.name)).attempts()[-1].history()
        except NotFoundError:
            return None

    def _check_twin(self, brought: History, duplicate: str | None) -> str | None:
        spec = brought.spec
        with self._database.read() as session:
            owner = session.get(IdentityRow, (spec.digest, spec.code_digest))
            twin = owner.arm.full_name if owner and owner.arm.full_name != spec.full_name else None
        if twin and not (duplicate or brought.arm.duplicate_reason):
            raise admission.twin_conflict(spec, twin)
        return f"A duplicate of {twin}, because: {duplicate}" if twin and duplicate else None

    def _record_adopted(self, history: History) -> int:
        try:
            with self._database.write() as session:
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
