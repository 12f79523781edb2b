"""One curve for a group of arms: their mean, in a band from the lowest to the highest."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from orchestrator.model.records import State
from orchestrator.schemas.comparison import Band
from orchestrator.store.queries import among
from orchestrator.store.sketches import ArmVersion, Outline, Sketches
from orchestrator.store.tables import AttemptRow, EvaluationRow

_Point = tuple[int, float | None, int]  # an update, a mean, and of how many updates


def band_of(
    sketches: Sketches, session: Session, arms: Sequence[ArmVersion], metric: str, first: int, last: int | None
) -> Band:
    outlines = sketches.outlines(arms, metric, first, last).values()
    band = Band(stride=max((each.stride for each in outlines), default=1))
    stretches: dict[int, list[_Point]] = defaultdict(list)
    for outline in outlines:
        for point in _coarsened(outline, band.stride):
            stretches[point[0] // band.stride].append(point)
    origins: list[_Point] = [(*each.origin, 1) for each in outlines if each.origin]
    at_the_origin = [origins] if origins and len({each[0] for each in origins}) == 1 and first <= origins[0][0] else []
    band.origin = origins[0][0] if at_the_origin else None
    points = sorted([*at_the_origin, *stretches.values()], key=lambda each: each[0][0])
    for updates, means, sizes in (zip(*each, strict=True) for each in points):
        finite = None not in means  # without a seed that has diverged, the group would look better than it is
        band.updates.append(sum(updates) // len(updates))
        band.means.append(math.fsum(means) / len(means) if finite else None)
        band.lows.append(min(means) if finite else None)
        band.highs.append(max(means) if finite else None)
        band.arms.append(len(means))
        band.sizes.append(max(sizes))
    done = (EvaluationRow.counts, EvaluationRow.state == State.COMPLETED.value, AttemptRow.live)
    evaluated = select(EvaluationRow.of_update).join(AttemptRow).distinct()
    band.evaluated = sorted(session.scalars(evaluated.where(*done, among(AttemptRow.arm_id, [a.id for a in arms]))))
    return band


def _coarsened(outline: Outline, stride: int) -> Iterator[_Point]:
    points = zip(outline.updates, outline.means, outline.sizes, strict=True)
    if outline.stride == stride:
        yield from points
        return
    stretches = defaultdict(list)
    for point in points:
        stretches[point[0] // stride].append(point)
    for members in stretches.values():
        total = sum(size for *_, size in members)
        means = [mean * size / total for _, mean, size in members if mean is not None]
        place = sum(update * size for update, _, size in members) // total
        yield place, math.fsum(means) if len(means) == len(members) else None, total
