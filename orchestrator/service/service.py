"""The use cases, straight on the database."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from sqlalchemy import func, select
from sqlalchemy.exc import IntegrityError

from orchestrator.errors import BadInputError, ConflictError, UnavailableError
from orchestrator.rules.history import History, Request, State
from orchestrator.service import admission, continuing, export, queries, requests
from orchestrator.service.backend import PAGE
from orchestrator.service.logs import read_logs
from orchestrator.service.plan import plan_arm
from orchestrator.service.reconciler import Reconciler
from orchestrator.service.reindex import reindex
from orchestrator.service.settings import Settings
from orchestrator.service.views import (
    AmendBody,
    ArmDetail,
    ArmSummary,
    Change,
    EventView,
    ExportBody,
    Exported,
    LogPiece,
    LogQuery,
    Page,
    Pass,
    Plan,
    RestartBody,
    SubmitBody,
    UpdateQuery,
    UpdateView,
)
from orchestrator.spec.amend import accept, amend
from orchestrator.spec.documents import parse_document
from orchestrator.spec.models import ArmSpec
from orchestrator.spec.nodes import Node, Origin
from orchestrator.spec.resolve import ResolvedArm, resolve
from orchestrator.spec.restart import respecify
from orchestrator.spec.snapshot import hide_from_git
from orchestrator.store.database import Database
from orchestrator.store.index import wake
from orchestrator.store.lookup import find_arms, get_arm
from orchestrator.store.models import Arm, Campaign
from trainonce.clock import Clock
from trainonce.layout import shared_folder

_RACES = 5


class Service:
    def __init__(self, settings: Settings, actor: str) -> None:
        self._settings = settings
        self._actor = actor
        self._clock = Clock()
        self._database = Database(settings.database())
        self._reconciler = Reconciler(self._database, self._clock, settings.poll_interval)

    def close(self) -> None:
        self._database.close()

    def submit(self, body: SubmitBody) -> Plan:
        _check_reason("--duplicate", body.duplicate)
        arms = self._resolve(body)
        with self._database.read() as session:
            admissions = admission.admit(session, [arm.spec for arm in arms], body.duplicate)
        previews = [continuing.preview(each.spec) if each.new else [] for each in admissions]
        if not body.dry_run:
            admissions = self._record(arms, admissions, body)
        for each, notes in zip(admissions, previews, strict=True):
            each.notes += notes
        ids = [each.arm_id for each in admissions if each.arm_id]
        if not body.dry_run:
            self._reconciler.run(ids, ask=True)
        current, site = self._summaries(ids), self._settings.site()
        planned = [
            plan_arm(each, arm.code, site, current.get(each.arm_id or 0), body.dry_run)
            for each, arm in zip(admissions, arms, strict=True)
        ]
        campaign = arms[0].spec.campaign
        with self._database.read() as session:
            size = session.scalars(select(func.count(Arm.id)).join(Campaign).where(Campaign.name == campaign)).one()
        return Plan(campaign=campaign, campaign_size=size, dry_run=body.dry_run, arms=planned)

    def arms(self, names: Sequence[str] = (), cursor: str | None = None, limit: int = PAGE) -> Page[ArmSummary]:
        (after,) = queries.parse_cursor(cursor, 1)
        found = self._find(names)
        if cursor is None:
            self._reconciler.run([arm_id for arm_id, active in found.items() if active])
        ids = [arm_id for arm_id in found if arm_id > after]
        return Page(items=[*self._summaries(ids[:limit]).values()], cursor=str(ids[limit - 1]) if ids[limit:] else None)

    def show(self, campaign: str, arm: str) -> ArmDetail:
        self._reconciler.run([self._id(campaign, arm)])
        with self._database.read() as session:
            return queries.detail(session, get_arm(session, campaign, arm))

    def updates(
        self, campaign: str, arm: str, which: UpdateQuery, cursor: str | None = None, limit: int = PAGE
    ) -> Page[UpdateView]:
        self._reconciler.run([] if cursor else [self._id(campaign, arm)])
        with self._database.read() as session:
            return queries.updates(session, get_arm(session, campaign, arm), which, cursor, limit)

    def events(self, campaign: str, arm: str, cursor: str | None = None, limit: int = PAGE) -> Page[EventView]:
        self._reconciler.run([] if cursor else [self._id(campaign, arm)])
        with self._database.read() as session:
            return queries.events(session, get_arm(session, campaign, arm), cursor, limit)

    def logs(self, campaign: str, arm: str, query: LogQuery) -> LogPiece:
        arm_id = self._id(campaign, arm)
        piece = read_logs(self._reconciler.open(arm_id), query)
        if not (piece.more or piece.ended):  # a follower must learn of a job that died without a word
            self._reconciler.run([arm_id])
        return piece

    def cancel(self, campaign: str, arm: str, now: bool = False) -> Change:
        return self._request(campaign, arm, lambda history, time: requests.cancel(history, self._actor, time, now=now))

    def resume(self, campaign: str, arm: str) -> Change:
        change = self._request(campaign, arm, lambda history, time: requests.resume(history, self._actor, time))
        if not change.changed and change.arm.state is State.COMPLETED:
            change.message += " To train it further, amend `until`."
        return change

    def amend(self, campaign: str, arm: str, body: AmendBody) -> Change:
        _check_reason("--accept", body.accept)
        _check_reason("--duplicate", body.duplicate)
        valid = (each.update for each in self.show(campaign, arm).checkpoints if each.status == "valid")
        with self._database.read() as session:
            known = requests.Progress(max(valid, default=0), get_arm(session, campaign, arm).attempts[-1].total)

        def decide(history: History, time: float) -> Request | None:
            old = history.spec
            folder = Path(old.code or old.root, body.set_dir or "")
            if body.accept is None:
                return requests.amend(history, self._actor, time, amend(old, body.set, folder), known)
            new = accept(old, body.set, folder, self._settings.home)
            changed = new.code is not None and new.spec.code_digest != old.code_digest
            files = (
                new.code.changes_since(shared_folder(Path(old.root), "code", old.code_digest or "none"))
                if new.code and changed
                else []
            )
            request = requests.amend(history, self._actor, time, new.spec, known, body.accept, files)
            if request and self._claim(old, new, body.duplicate) and body.duplicate:
                return request.model_copy(update={"reason": f"{request.reason} A duplicate, because: {body.duplicate}"})
            return request

        return self._request(campaign, arm, decide)

    def restart(self, campaign: str, arm: str, body: RestartBody) -> Change:
        _check_reason("--duplicate", body.duplicate)

        def decide(history: History, time: float) -> Request:
            old = history.spec
            new = respecify(old, body.set, Path(old.code or old.root, body.set_dir or ""), self._settings.home)
            twin = self._claim(old, new, body.duplicate)
            return requests.restart(history, self._actor, time, new.spec, twin and body.duplicate)

        return self._request(campaign, arm, decide)

    def export(self, body: ExportBody) -> list[Exported]:
        return export.export([self._reconciler.open(arm_id) for arm_id in self._find(body.names)], body)

    def reindex(self, root: str) -> Pass:
        if not (os.path.isabs(root) and os.path.isdir(root)):
            raise BadInputError(f"{root!r} is not a folder on this host.")
        found = reindex(self._database, Path(root))
        problems = self._reconciler.run(found.ids, ask=True)
        return Pass(arms=[*self._summaries(found.ids).values()], problems=[*found.problems, *problems])

    def tick(self, names: Sequence[str] = (), *, ask: bool = True) -> Pass:
        ids = [arm_id for arm_id, active in self._find(names, only_active=True).items() if active]
        problems = self._reconciler.run(ids, ask=ask)
        return Pass(arms=[*self._summaries(ids).values()], problems=problems)

    def _resolve(self, body: SubmitBody) -> list[ResolvedArm]:
        if not (os.path.isabs(body.base_dir) and os.path.isdir(body.base_dir)):
            raise BadInputError(
                f"base_dir must be the absolute path of a folder on this host, and {body.base_dir!r} is not."
            )
        folder = Path(body.base_dir)
        if isinstance(body.spec, str):
            document = parse_document(body.spec, Origin(body.file, 1, folder))
        else:
            document = Node.wrap(body.spec, Origin(body.file, None, folder))
        here = folder / (body.set_dir or "")
        arms = resolve(document, self._settings.home, body.set, body.arms, here)
        return [continuing.starting_from(arm, body.start_from, here) for arm in arms] if body.start_from else arms

    def _record(
        self, arms: list[ResolvedArm], admissions: list[admission.Admission], body: SubmitBody
    ) -> list[admission.Admission]:
        """Snapshots first: once an arm is in the database, anyone may queue it."""
        for arm in (arm for arm, each in zip(arms, admissions, strict=True) if each.new):
            _store_code(arm)
        site = self._settings.site()
        for _ in range(_RACES):
            try:
                with self._database.write() as session:
                    admissions = admission.admit(session, [arm.spec for arm in arms], body.duplicate)
                    now = self._clock.now()
                    admission.record(
                        session, admissions, site, self._actor, now, hold=body.hold, duplicate=body.duplicate
                    )
            except IntegrityError:
                continue  # someone else recorded one of them just now
            return admissions
        raise UnavailableError("Others kept submitting the same arms at the same moment. Submit again.")

    def _claim(self, old: ArmSpec, new: ResolvedArm, duplicate: str | None) -> str | None:
        """Store an arm's new code and make its new identity its own. Return the twin that has it already."""
        _store_code(new)
        try:
            with self._database.write() as session:
                twin = admission.claim_identity(session, get_arm(session, old.campaign, old.name), new.spec)
        except IntegrityError:
            raise ConflictError("The same experiment was submitted just now. Run this again.") from None
        unchanged = (new.spec.digest, new.spec.code_digest) == (old.digest, old.code_digest)
        if twin and not (duplicate or unchanged):
            raise admission.twin_conflict(new.spec, twin)
        return twin

    def _request(self, campaign: str, arm: str, decide: Callable[[History, float], Request | None]) -> Change:
        arm_id = self._id(campaign, arm)
        # First learn what has happened, so that a resume forgives the failure that is not on record yet.
        self._reconciler.run([arm_id], ask=True)
        wake(self._database, arm_id)
        request = self._reconciler.open(arm_id).request(lambda history: decide(history, self._clock.now()))
        self._reconciler.run([arm_id], ask=True)
        now = self._summaries([arm_id])[arm_id]
        message = request.reason if request else f"Nothing to change: it is {now.state}."
        return Change(changed=request is not None, message=message, arm=now)

    def _id(self, campaign: str, arm: str) -> int:
        with self._database.read() as session:
            return get_arm(session, campaign, arm).id

    def _find(self, names: Sequence[str], *, only_active: bool = False) -> dict[int, bool]:
        """Whether each arm is active, by id, in order."""
        if any(name.removeprefix("local-").isdigit() for name in names):
            self.tick(ask=False)  # a job that was queued by a job is not in the database until someone looks
        with self._database.read() as session:
            if names:
                return dict(sorted({(arm.id, arm.active) for name in names for arm in find_arms(session, name)}))
            query = select(Arm.id, Arm.active).order_by(Arm.id)
            return dict(session.execute(query.where(Arm.active) if only_active else query).all())

    def _summaries(self, ids: Sequence[int]) -> dict[int, ArmSummary]:
        with self._database.read() as session:
            pages = (ids[start : start + PAGE] for start in range(0, len(ids), PAGE))
            rows = (
                arm for page in pages for arm in session.scalars(select(Arm).where(Arm.id.in_(page)).order_by(Arm.id))
            )
            return {arm.id: queries.summary(arm) for arm in rows}


def _check_reason(flag: str, reason: str | None) -> None:
    if reason is not None and not (reason.strip() and reason.isprintable()):
        raise BadInputError(f"{flag} needs a reason, on one line. It goes on record.")


def _store_code(arm: ResolvedArm) -> None:
    root = Path(arm.spec.root)
    hide_from_git(root / ".trainonce")
    hide_from_git(root / arm.spec.campaign)
    if arm.code:
        arm.code.store(root)
