"""Which of an arm's shapes each allocation had, and how each shape has fared."""

from collections.abc import Sequence
from typing import Any

from orchestrator.model.records import Ending, Intent
from orchestrator.model.resources import Resources
from orchestrator.model.secrets import Masker
from orchestrator.rules.race import shape_of_job
from orchestrator.schemas.views import ShapeView
from orchestrator.store.tables import AllocationRow, ArmRow


def place_of(intent: Intent, shapes: list[Resources]) -> tuple[int | None, dict[str, Any]]:
    """Its number among today's shapes, and what differs from the first. A last job that was shortened keeps both."""
    if intent.purpose != "train":
        return None, {}
    number = shape_of_job(shapes, intent)
    return number, differences(intent.resources if number is None else shapes[number], shapes[0])


def why_dropped(ending: Ending) -> str:
    """Without the advice for an arm that has failed of it."""
    return f"{ending.reason.partition('. ')[0].rstrip('.')}." if ending.code.setting else ending.reason


def differences(shape: Resources, own: Resources) -> dict[str, Any]:
    keys = {key for key, value in shape if value != getattr(own, key)}
    return shape.model_dump(mode="json", include=keys) if keys else {}


def shape_views(arm: ArmRow, resources: Resources, mask: Masker) -> list[ShapeView]:
    shapes = resources.shapes
    launched = [row for row in arm.attempts[-1].allocations if row.resumed_from is not None]
    return [
        ShapeView(
            number=number,
            differs=mask.within(differences(shape, shapes[0])),
            won=len({row.job_id for row in launched if row.shape == number}),
            pace=_pace([row for row in launched if row.shape == number]),
            dropped=arm.dropped_shapes.get(str(number)),
        )
        for number, shape in enumerate(shapes if shapes[1:] else ())
    ]


def _pace(rows: Sequence[AllocationRow]) -> float | None:
    timed = [(row.pace, (row.last_update or 0) - (row.first_update or 0)) for row in rows if row.pace]
    return sum(pace * updates for pace, updates in timed) / sum(updates for _, updates in timed) if timed else None
