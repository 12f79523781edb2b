"""What all use cases stand on: the database, the reconciler, and finding arms."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from sqlalchemy import select

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.clock import Clock
from orchestrator.schemas.backend import PAGE
from orchestrator.schemas.views import ArmSummary
from orchestrator.service.alerts import Alerts
from orchestrator.service.crowd import Crowd
from orchestrator.service.reconciler import Reconciler
from orchestrator.service.settings import InstallationSettings
from orchestrator.service.tokens import Tokens
from orchestrator.store import queries
from orchestrator.store.database import Database
from orchestrator.store.queries import find_arms, get_arm
from orchestrator.store.tables import ArmRow
from trainonce.errors import TrainonceError
from trainonce.hashing import hash_json


class Core:
    def __init__(self, settings: InstallationSettings, actor: str) -> None:
        self._settings = settings
        self._actor = actor
        self._clock = Clock()
        self._database = Database(settings.database())
        interval = min(60.0, settings.lease_ttl) if settings.poll_interval is None else settings.poll_interval
        self._reconciler = Reconciler(self._database, self._clock, interval)
        self._crowd = Crowd(self._clock)
        self.tokens = Tokens(self._database, self._clock)
        self.alerts = Alerts(self._database, self._clock, settings.alerts.get_secret_value().split())

    def close(self) -> None:
        self._database.close()

    def acting_as(self, actor: str) -> Self:
        """The same service, whose actions go on record under another name."""
        other = copy.copy(self)
        other._actor = actor
        return other

    def reconcile(self, names: Sequence[str] = (), *, ask: bool) -> tuple[list[int], list[str]]:
        """Return the ids of the arms that were active, and what went wrong."""
        self._tighten_all_once()
        ids = [arm_id for arm_id, active in self._find(names, only_active=True).items() if active]
        return ids, self._reconciler.run(ids, ask=ask)

    def _tighten_all_once(self) -> None:
        """An arm that has ended may never be opened again, and its files hold its secrets all the same."""
        done = self._settings.home / f"tightened-{hash_json(str(self._database.engine.url))[:12]}"
        if done.exists():
            return
        with self._database.read() as session:
            folders = session.scalars(select(ArmRow.directory)).all()
        for folder in folders:
            with suppress(TrainonceError, OSError):  # whoever opens it next reports that, and tries again
                ArmDirectory(Path(folder)).tighten()
        with suppress(TrainonceError, OSError):
            self._settings.make_home()
            done.touch()

    def _id(self, campaign: str, arm: str) -> int:
        with self._database.read() as session:
            return get_arm(session, campaign, arm).id

    def _find(self, names: Sequence[str], *, only_active: bool = False) -> dict[int, bool]:
        """Whether each arm is active, by id, in order."""
        if any(name.removeprefix("local-").isdigit() for name in names):
            self.reconcile(ask=False)  # a job that was queued by a job is not in the database until someone looks
        with self._database.read() as session:
            if names:
                return dict(sorted({(arm.id, arm.active) for name in names for arm in find_arms(session, name)}))
            query = select(ArmRow.id, ArmRow.active).order_by(ArmRow.id)
            return dict(session.execute(query.where(ArmRow.active) if only_active else query).all())

    def _summaries(self, ids: Sequence[int]) -> dict[int, ArmSummary]:
        with self._database.read() as session:
            pages = (ids[start : start + PAGE] for start in range(0, len(ids), PAGE))
            found = (queries.summaries(session, ArmRow.id.in_(page), self._clock.now()) for page in pages)
            return {arm_id: summary for page in found for arm_id, summary in page.items()}
