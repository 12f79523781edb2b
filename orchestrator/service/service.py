"""The use cases, straight on the database. Here are those that add arms, or act on many."""

import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from sqlalchemy import func, select
from sqlalchemy.exc import IntegrityError

from orchestrator.errors import BadInputError, ConflictError, UnavailableError
from orchestrator.model.arm import ArmSpec, CampaignFile
from orchestrator.progress import Progress, unwatched
from orchestrator.schemas.bodies import CampaignBody, ExportBody, RehearseBody, SubmitBody
from orchestrator.schemas.views import Exported, Pass, Plan, Rehearsed
from orchestrator.service import artifacts, continuing
from orchestrator.service.adopting import Adopting
from orchestrator.service.changing import check_reason, store_code
from orchestrator.service.reindex import reindex
from orchestrator.service.submit import admission
from orchestrator.service.submit.command import require_programs, shared_outputs
from orchestrator.service.submit.plan import cron_notes, plan_arm
from orchestrator.service.submit.rehearsal import Rehearsal
from orchestrator.spec.parsing.documents import parse_document
from orchestrator.spec.parsing.nodes import Node, Origin
from orchestrator.spec.resolve import ResolvedArm, resolve
from orchestrator.store.tables import ArmRow, CampaignRow, EventRow
from trainonce.hashing import hash_json

_RACES = 5
_SIBLINGS = 200


class Service(Adopting):
    def submit(self, body: SubmitBody) -> Plan:
        check_reason("--duplicate", body.duplicate)
        check_reason("--accept", body.accept)
        if body.restart and body.accept is not None:
            raise BadInputError("--accept goes on from the checkpoint, and --restart begins from zero. Choose one.")
        arms = self._resolve(body)
        if body.start_from is not None:
            arms = [
                continuing.starting_from(arm, body.start_from, Path(body.base_dir, body.set_dir or "")) for arm in arms
            ]
        with self._database.read() as session:
            admissions = admission.admit(session, arms, body)
        taken = [each.revision.arm if each.revision else arm for arm, each in zip(arms, admissions, strict=True)]
        to_run = [arm for arm, each in zip(taken, admissions, strict=True) if each.new or each.revision]
        require_programs(to_run)
        fingerprint = hash_json([arm.spec.stored() for arm in to_run])
        if body.confirm not in (None, fingerprint):
            raise ConflictError(
                "The campaign, its code or its inputs have changed since the plan was made. Look at the plan again."
            )
        previews = [self._preview(each, body) for each in admissions]
        if not body.dry_run:
            admissions = self._record(arms, admissions, body)
        site = self._settings.site()
        cron = {name: cron_notes(self._settings.home, name, site) for name in {arm.spec.cluster for arm in arms}}
        for each, notes in zip(admissions, previews, strict=True):
            if each.revision and not body.dry_run:
                notes = [*notes, *self._revise(each.spec, each.revision, body)]
            each.notes += [*dict.fromkeys(notes), *(cron[each.spec.cluster] if each.new else ())]
        ids = [each.arm_id for each in admissions if each.arm_id]
        if not body.dry_run:
            self._reconciler.run(ids, ask=True)
        current = self._summaries(ids)
        shared = shared_outputs([*arms, *self._siblings(arms)] if to_run else [])
        planned = [
            plan_arm(each, arm.code, site, current.get(each.arm_id or 0), shared.get(arm.spec.name), body.dry_run)
            for each, arm in zip(admissions, arms, strict=True)
        ]
        campaign = arms[0].spec.campaign
        with self._database.read() as session:
            size = session.scalars(
                select(func.count(ArmRow.id)).join(CampaignRow).where(CampaignRow.name == campaign)
            ).one()
        return Plan(campaign=campaign, campaign_size=size, dry_run=body.dry_run, fingerprint=fingerprint, arms=planned)

    def rehearse(self, body: RehearseBody, progress: Progress = unwatched) -> list[Rehearsed]:
        """Nothing goes in the database. With no arm named, the first stands for all."""
        arms = self._resolve(body)
        require_programs(arms)
        keeps_time = any(re.match(r"(arms\..+\.)?resources\.time=", each) for each in body.set)
        reports = []
        for arm in arms if body.arms else arms[:1]:
            reports.append(
                Rehearsal(arm, self._settings.site(), self._actor, body.updates, keeps_time=keeps_time).run(progress)
            )
        return reports

    def export(self, body: ExportBody) -> list[Exported]:
        ids = list(self._find(body.names))
        exported = artifacts.export([self._reconciler.open(arm_id) for arm_id in ids], body)
        with self._database.write() as session:
            for arm_id, each in zip(ids, exported, strict=True):
                message = f"Update {each.update} was exported to {each.out} by {self._actor}."
                session.add(
                    EventRow(arm_id=arm_id, time=self._clock.now(), kind="export", message=message, by=self._actor)
                )
        return exported

    def reindex(self, root: str) -> Pass:
        if not (os.path.isabs(root) and os.path.isdir(root)):
            raise BadInputError(f"{root!r} is not a folder on this host. Name the one that holds CAMPAIGN/ARM.")
        found = reindex(self._database, Path(root))
        problems = self._reconciler.run(found.ids, ask=True)
        return Pass(arms=[*self._summaries(found.ids).values()], problems=[*found.problems, *problems])

    def tick(self, names: Sequence[str] = ()) -> Pass:
        ids, problems = self.reconcile(names, ask=True)
        return Pass(arms=[*self._summaries(ids).values()], problems=[*problems, *self.alerts.deliver(patient=False)])

    def _preview(self, admitted: admission.Admission, body: SubmitBody) -> list[str]:
        """Raises for what could not be done, while nothing has been done yet."""
        revision = admitted.revision
        if revision is None:
            return continuing.preview(admitted.spec) if admitted.new else []
        notes = self._revise(admitted.spec, revision, body.model_copy(update={"dry_run": True}))
        return [*notes, *(continuing.preview(revision.arm.spec) if revision.action == "restart" else ())]

    def _siblings(self, arms: list[ResolvedArm]) -> list[ResolvedArm]:
        """The campaign's latest arms that this submit does not name."""
        names = {arm.spec.name for arm in arms}
        recorded = (
            select(ArmRow).join(CampaignRow).where(CampaignRow.name == arms[0].spec.campaign).order_by(ArmRow.id.desc())
        )
        with self._database.read() as session:
            others = itertools.islice((arm for arm in session.scalars(recorded) if arm.name not in names), _SIBLINGS)
            return [ResolvedArm(ArmSpec.model_validate(arm.spec), None) for arm in others]

    def _resolve(self, body: CampaignBody) -> list[ResolvedArm]:
        if not (os.path.isabs(body.base_dir) and os.path.isdir(body.base_dir)):
            raise BadInputError(
                f"The campaign's folder (base_dir) must be a folder on this host, by its absolute path, "
                f"and {body.base_dir!r} is not."
            )
        folder = Path(body.base_dir)
        if isinstance(body.spec, str):
            document = parse_document(body.spec, Origin(body.file, 1, folder))
        else:
            document = Node.wrap(body.spec, Origin(body.file, None, folder))
        set_dir = folder / (body.set_dir or "")
        arms = resolve(document, self._settings.home, body.set, body.arms, set_dir)
        match body.spec:
            case {"include": [str(file)], **rest} if not rest:  # as the dashboard names a file
                path = folder / file
            case _:
                path = folder / body.file
        source = CampaignFile(file=str(path), set=body.set, set_dir=str(set_dir)) if os.path.isfile(path) else None
        return [ResolvedArm(arm.spec.model_copy(update={"source": source}), arm.code) for arm in arms]

    def _record(
        self, arms: list[ResolvedArm], admissions: list[admission.Admission], body: SubmitBody
    ) -> list[admission.Admission]:
        """Snapshots first: once an arm is in the database, anyone may queue it."""
        for arm in (arm for arm, each in zip(arms, admissions, strict=True) if each.new):
            store_code(arm)
        site = self._settings.site()
        for _ in range(_RACES):
            try:
                with self._database.write() as session:
                    admissions = admission.admit(session, arms, body, admissions)
                    now = self._clock.now()
                    admission.record(
                        session, admissions, site, self._actor, now, hold=body.hold, duplicate=body.duplicate
                    )
            except IntegrityError:
                continue  # someone else recorded one of them just now
            return admissions
        raise UnavailableError("Others kept submitting the same arms at the same moment. Submit again.")
