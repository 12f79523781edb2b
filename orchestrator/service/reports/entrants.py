"""What a comparison reads from this installation's database."""

import json
from collections.abc import Sequence
from functools import lru_cache

from sqlalchemy import Text, cast, func, select
from sqlalchemy.orm import Session

from orchestrator.model.placeholders import leaves
from orchestrator.model.records import State
from orchestrator.schemas.filters import Search
from orchestrator.schemas.shares import Design, Entrant, Lineup
from orchestrator.schemas.sketches import ArmVersion, Figures, Tracing
from orchestrator.schemas.views import ArmSummary
from orchestrator.service.context import Context
from orchestrator.service.reports import overview
from orchestrator.store.queries import among, storable, summaries
from orchestrator.store.results import setting_of
from orchestrator.store.sketches import Sketches
from orchestrator.store.tables import ArmRow, AttemptRow, CampaignRow, CheckpointRow, EvaluationRow


class StoredEntrants:
    def __init__(self, context: Context, session: Session, within: overview.Within = ()) -> None:
        self._session, self._within, self._now = session, within, context.clock.now()
        self._sketches = Sketches(session, context.sketches)

    def lineup(self, campaign: str, search: Search) -> Lineup | None:
        session, now, own = self._session, self._now, [*self._within, CampaignRow.name == campaign]
        if not (storable(campaign) and (summary := overview.campaigns_of(session, own, now))):
            return None
        wanted = overview.conditions(session, search, now, own)
        matching = set(session.scalars(select(ArmRow.id).join(CampaignRow).where(*wanted)))
        columns = {
            "state": ArmRow.state,
            "update": ArmRow.last_update,
            "left": overview.seconds_left(now),
            "gpu_hours": overview.gpu_seconds(now) / 3600,
        }
        facts = (ArmRow.id, ArmRow.created_at, ArmRow.version, ArmRow.name, cast(ArmRow.spec, Text), ArmRow.params)
        query = (
            select(*facts, AttemptRow.metric_names, *columns.values())
            .join(CampaignRow)
            .outerjoin(AttemptRow, (AttemptRow.arm_id == ArmRow.id) & AttemptRow.live)
            .where(*own)
            .order_by(ArmRow.id)
        )
        entrants = []
        for arm_id, created, version, name, spec, params, metrics, *cells in session.connection().execute(query).all():
            key, design, row = (
                ArmVersion(arm_id, created, version),
                _design(spec),
                dict(zip(columns, cells, strict=True)),
            )
            entrants.append(
                Entrant(key, name, design.seed, design, leaves(params), metrics or [], row, arm_id in matching)
            )
        sizes = select(func.sum(CheckpointRow.size)).join(AttemptRow)
        size = session.scalar(sizes.where(among(AttemptRow.arm_id, [arm.key.id for arm in entrants]))) or 0
        return Lineup(summary[0], trained_at(session, own).get(campaign, 0.0), entrants, int(size))

    def figures(self, arms: Sequence[ArmVersion], metric: str) -> dict[int, Figures]:
        return self._sketches.figures(arms, metric)

    def summaries(self, arms: Sequence[ArmVersion]) -> dict[int, ArmSummary]:
        return summaries(self._session, [arm.id for arm in arms], self._now)

    def tracings(self, groups: Sequence[tuple[list[ArmVersion], str]], first: int, last: int | None) -> list[Tracing]:
        return [
            Tracing([*self._sketches.outlines(arms, metric, first, last).values()], self._evaluated(arms))
            for arms, metric in groups
        ]

    def _evaluated(self, arms: Sequence[ArmVersion]) -> list[int]:
        done = (EvaluationRow.counts, EvaluationRow.state == State.COMPLETED.value, AttemptRow.live)
        evaluated = select(EvaluationRow.of_update).join(AttemptRow).distinct()
        return sorted(self._session.scalars(evaluated.where(*done, among(AttemptRow.arm_id, [a.id for a in arms]))))


def trained_at(session: Session, within: overview.Within) -> dict[str, float]:
    """By campaign: when an arm last reported a loss."""
    newest = select(CampaignRow.name, func.coalesce(func.max(ArmRow.updated_at), 0.0)).join(ArmRow)
    return dict(session.execute(newest.where(*within, ArmRow.loss.is_not(None)).group_by(CampaignRow.name)).all())


@lru_cache(maxsize=1 << 12)
def _design(stored: str) -> Design:
    spec = json.loads(stored)
    best, budget = spec["checkpoints"].get("best"), spec["policy"].get("max_gpu_hours")
    return Design(spec["seed"], setting_of(spec), best, budget, leaves({"trainer": spec["trainer"] or {}}))
