"""Decides, for each submitted arm, whether it is new, already known, or in conflict; and records the new."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sqlalchemy import func, insert, select
from sqlalchemy.orm import Session

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.folders import hide_from_git
from orchestrator.armdir.runtime import installed_runtime, store_runtime
from orchestrator.errors import ConflictError, Problem, SpecError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.records import ArmRecord, Site, State
from orchestrator.model.secrets import shown_params
from orchestrator.schemas.bodies import SubmitBody
from orchestrator.schemas.paging import PAGE
from orchestrator.service.submit.origins import Origins
from orchestrator.service.submit.revisions import Revision, review
from orchestrator.service.submit.shapes import require_workable_shapes
from orchestrator.spec.identity.science import as_written_here, by_value, describe_files, first_edition_digest
from orchestrator.spec.ranks import describe_ranks
from orchestrator.spec.resolve import ResolvedArm
from orchestrator.store.tables import ArmRow, AttemptRow, CampaignRow, EventRow, IdentityRow
from trainonce.hashing import hash_json


@dataclass
class Admission:
    spec: ArmSpec
    arm_id: int | None = None
    new: bool = True
    twin: str | None = None
    twin_elsewhere: str | None = None  # or that another cluster could not be asked
    notes: list[str] = field(default_factory=list)
    revision: Revision | None = None  # of one that is on record


class Twins:
    """Finds the arm that has the same science and code as another."""

    def __init__(self, session: Session, expected: Sequence[str] = ()) -> None:
        """The `expected` digests are looked up together."""
        self._session = session
        self._owners: dict[tuple[str, str], str] = {}
        self._with_the_science: dict[str, str | None] = {}  # has every digest that was looked up
        self._of_the_first_edition: dict[str, dict[str, ArmRow]] = {}
        for start in range(0, len(expected), PAGE):
            self._look_up(expected[start : start + PAGE])

    def of(self, arm: ResolvedArm) -> str | None:
        spec, science = arm.spec, arm.spec.digest
        self._look_up([science])
        names = [owner] if (owner := self._owners.get((science, spec.code_digest))) else []
        for code in {spec.code_digest, arm.code.first_edition_digest if arm.code else spec.code_digest}:
            if known := self._first_edition(code):
                digests = (first_edition_digest(spec), hash_json(as_written_here(by_value(spec))))
                names += [known[digest].full_name for digest in digests if digest in known]
        return None if spec.full_name in names[:1] else next((name for name in names if name != spec.full_name), None)

    def with_the_science(self, digest: str) -> str | None:
        """An arm that has it, whatever its code."""
        self._look_up([digest])
        return self._with_the_science[digest]

    def _look_up(self, digests: Sequence[str]) -> None:
        if new := [each for each in digests if each not in self._with_the_science]:
            name = CampaignRow.name + "/" + ArmRow.name
            owners = select(IdentityRow.digest, IdentityRow.code_digest, name).select_from(IdentityRow).join(ArmRow)
            rows = self._session.execute(owners.join(CampaignRow).where(IdentityRow.digest.in_(new)))
            self._owners |= {(digest, code): owner for digest, code, owner in rows}
            alike = select(ArmRow.digest, name).join(CampaignRow).where(ArmRow.digest.in_(new))
            oldest_last = self._session.execute(alike.order_by(ArmRow.id.desc())).all()
            self._with_the_science |= dict.fromkeys(new) | dict(oldest_last)

    def _first_edition(self, code: str) -> dict[str, ArmRow]:
        """Those arms keep their digests, so each is also known by the one that it would get today."""
        if code not in self._of_the_first_edition:
            old = func.coalesce(ArmRow.record[("spec", "edition")].as_integer(), 1) == 1
            rows = self._session.execute(
                select(IdentityRow.digest, ArmRow).join(ArmRow).where(IdentityRow.code_digest == code, old)
            )
            self._of_the_first_edition[code] = known = dict(rows.all())
            for arm in set(known.values()):
                specs = map(ArmSpec.model_validate, (arm.record["spec"], arm.spec))
                known.update({hash_json(as_written_here(each)): arm for each in specs if each.code_digest == code})
        return self._of_the_first_edition[code]


def admit(
    session: Session, arms: Sequence[ResolvedArm], body: SubmitBody, earlier: Sequence[Admission] = ()
) -> list[Admission]:
    """Writes nothing. Raises ConflictError, naming every conflict, if there is any.

    What was decided `earlier` about arms that were on record then still holds.
    """
    recorded = select(ArmRow).join(CampaignRow).where(CampaignRow.name == arms[0].spec.campaign).order_by(ArmRow.id)
    decided = {each.spec.name: each for each in earlier if not each.new}
    while True:
        known = {arm.name: arm for arm in session.scalars(recorded)}
        try:
            return _admit(session, arms, known, decided, body)
        except ConflictError:
            # On PostgreSQL each statement sees what is committed by then, so an arm can turn up as its own twin.
            if len(session.scalars(recorded).all()) == len(known):
                raise


def _admit(
    session: Session,
    arms: Sequence[ResolvedArm],
    known: dict[str, ArmRow],
    decided: dict[str, Admission],
    body: SubmitBody,
) -> list[Admission]:
    twins = Twins(session, [arm.spec.digest for arm in arms if arm.spec.name not in known])
    in_this_file: dict[tuple[str, str], ArmSpec] = {}

    def twin_of(arm: ResolvedArm) -> str | None:
        first = in_this_file.setdefault((arm.spec.digest, arm.spec.code_digest), arm.spec)
        twin = twins.of(arm) or (None if first is arm.spec else first.full_name)
        if twin and not body.duplicate:
            raise twin_conflict(arm.spec, twin)
        return twin

    admissions, conflicts, problems, origins = [], [], list[Problem](), Origins(session)
    for unbound in arms:
        name = unbound.spec.name
        recorded = ArmSpec.model_validate(known[name].spec) if name in known and unbound.spec.branch else None
        arm = origins.bind(unbound, recorded)
        origins.settle(arm.spec)
        try:
            if name in known:
                admissions.append(again := decided.get(name) or _admit_again(arm, known[name], body))
                if again.revision and (again.revision.changes.science or again.revision.changes.code):
                    twin_of(again.revision.arm)
                origins.settle(again.revision.arm.spec if again.revision else again.spec)
            else:
                arm = arm.counted()
                origins.settle(arm.spec)
                require_workable_shapes(arm)
                admissions.append(_admit_new(session, arm.spec, twin_of(arm), twins))
        except SpecError as error:
            problems += error.problems
        except ConflictError as error:
            conflicts.append(str(error))
    if problems:
        raise SpecError(problems)
    if conflicts:
        raise ConflictError("\n".join([*conflicts, "Nothing was recorded or queued."]))
    revised = {each.spec.name for each in admissions if each.revision and each.revision.arm.code}
    if sibling := next((arm for name, arm in reversed(known.items()) if name not in revised), None):
        _compare_with(ArmSpec.model_validate(sibling.spec), arms, admissions)
    return admissions


def _compare_with(sibling: ArmSpec, arms: Sequence[ResolvedArm], admissions: list[Admission]) -> None:
    """Arms are there to be compared, and a comparison across two versions of the code is easily made by mistake."""
    for arm, admission in zip(arms, admissions, strict=True):
        if admission.new and arm.code and sibling.snapshot and arm.spec.code_digest != sibling.code_digest:
            files = arm.code.changes_since(sibling.code_folder)
            which = f" ({describe_files(files).removeprefix('code: ')})" if files else ""
            admission.notes.append(f"Its code differs from that of {sibling.full_name}{which}.")


def note_twins(admissions: Sequence[Admission], elsewhere: Mapping[str, str]) -> None:
    for each in (each for each in admissions if each.new and not each.twin and each.spec.full_name in elsewhere):
        each.twin_elsewhere = elsewhere[each.spec.full_name]
        each.notes.append(f"A duplicate of {each.twin_elsewhere}, on record.")


def record(
    session: Session,
    admissions: Sequence[Admission],
    site: Site,
    by: str,
    now: float,
    *,
    hold: bool,
    duplicate: str | None,
) -> None:
    """A constraint stops whoever loses a race to record the same name or the same identity."""
    if not (new := [each for each in admissions if each.new]):
        return
    name, runtime, arrivals = new[0].spec.campaign, installed_runtime(), []
    campaign = session.scalar(select(CampaignRow).where(CampaignRow.name == name))
    campaign = campaign or CampaignRow(id=str(uuid.uuid4()), name=name, created_at=now)
    for admission in new:
        twin = admission.twin or admission.twin_elsewhere
        spec, reason = admission.spec, duplicate if twin else None
        identity = {"id": str(uuid.uuid4()), "campaign_id": campaign.id}
        arm_record = ArmRecord(
            **identity, time=now, by=by, held=hold, duplicate_reason=reason, site=site, spec=spec, runtime=runtime
        )
        message = f"Submitted as a duplicate of {twin}: {reason}" if reason else "Submitted."
        message = " ".join([f"{message.rstrip('.')}.", *ranks]) if (ranks := describe_ranks(spec)) else message
        arrivals.append((arm_record, spec, message))
    for admission, arm_id in zip(new, add_arms(session, campaign, arrivals), strict=True):
        admission.arm_id = arm_id
    owners = (each for each in new if not each.twin)
    if rows := [{"digest": e.spec.digest, "code_digest": e.spec.code_digest, "arm_id": e.arm_id} for e in owners]:
        session.connection().execute(insert(IdentityRow), rows)


def add_arms(session: Session, campaign: CampaignRow, arms: Sequence[tuple[ArmRecord, ArmSpec, str]]) -> list[int]:
    """Each with the spec that it has now, and its first event's message. Return their ids, in order."""
    session.add(campaign)
    session.flush()
    connection, before = session.connection(), session.scalar(select(func.max(ArmRow.id))) or 0
    for start in range(0, len(arms), PAGE):
        connection.execute(insert(ArmRow), [_columns(campaign, *each) for each in arms[start : start + PAGE]])
    ids = [*session.scalars(select(ArmRow.id).where(ArmRow.id > before).order_by(ArmRow.id))]  # writers take turns
    events = [
        {"arm_id": arm_id, "time": record.time, "kind": "submitted", "message": message, "by": record.by}
        for arm_id, (record, _, message) in zip(ids, arms, strict=True)
    ]
    connection.execute(insert(AttemptRow), [{"arm_id": arm_id, "number": 1} for arm_id in ids])
    connection.execute(insert(EventRow), events)
    return ids


def _columns(campaign: CampaignRow, record: ArmRecord, spec: ArmSpec, message: str) -> dict[str, Any]:
    stored = record.model_dump(mode="json")
    return {
        "campaign_id": campaign.id,
        "name": spec.name,
        "directory": str(spec.directory),
        "digest": spec.digest,
        "record": stored,
        "spec": stored["spec"] if spec is record.spec else spec.stored(),
        "created_at": record.time,
        "changed_at": record.time,
        "params": shown_params(spec),
        "family": spec.family,
        "tags": sorted(set(spec.tags)),
        "note": spec.note,
        "state": (State.HELD if record.held else State.QUEUED).value,
        "reason": message,
        "until": spec.target,
    }


def claim_identity(session: Session, arm: ArmRow, spec: ArmSpec) -> None:
    """Make a spec's science and code the arm's, unless they are another's."""
    for digest in dict.fromkeys([spec.digest, *spec.accepted]):
        if session.get(IdentityRow, (digest, spec.code_digest)) is None:
            session.add(IdentityRow(digest=digest, code_digest=spec.code_digest, arm=arm))
    session.flush()


def twin_conflict(spec: ArmSpec, twin: str) -> ConflictError:
    return ConflictError(
        f"{spec.full_name} has the same science and code as {twin}, so it would train that experiment again. "
        "If that is what you want, say why with --duplicate REASON."
    )


def _admit_again(today: ResolvedArm, arm: ArmRow, body: SubmitBody) -> Admission:
    recorded = ArmSpec.model_validate(arm.spec)
    if arm.state == State.HANDED_OFF:
        gone = " If it has been renamed there, give it that name in the file." * arm.archived
        raise ConflictError(
            f"{recorded.full_name} is another installation's now. {arm.reason}{gone} To submit only other arms, name "
            "them."
        )
    reviewed = review(recorded, today, body)
    return Admission(recorded, arm.id, new=False, notes=reviewed.notes, revision=reviewed.revision)


def _admit_new(session: Session, spec: ArmSpec, twin: str | None, twins: Twins) -> Admission:
    bound = ArmDirectory(spec.directory).arm()
    # If it has been recorded since we looked, a constraint will stop us and we will look again.
    if bound and not session.scalar(
        select(ArmRow.id).where(ArmRow.directory == str(spec.directory), ArmRow.name == spec.name)
    ):
        raise ConflictError(
            f"{spec.directory} already holds an arm that this database does not know, submitted by {bound.by} on "
            f"{bound.site.host}. Use the TRAINONCE_HOME that it was submitted from, take it in with "
            "`trainonce reindex`, or choose another root or name."
        )
    notes = [f"A duplicate of {twin}, on record."] if twin else []
    if not twin and (relative := twins.with_the_science(spec.digest)):
        notes.append(f"{relative} has the same science, with other code.")
    return Admission(spec, twin=twin, notes=notes)


def store_code(arm: ResolvedArm, home: Path) -> None:
    root = Path(arm.spec.root)
    hide_from_git(root / ".trainonce")
    hide_from_git(root / arm.spec.campaign)
    store_runtime(root)
    if arm.code:
        arm.code.store(root, home)
