"""One curve for a group of arms: their mean, in a band from the lowest to the highest."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from orchestrator.schemas.comparison import Band
from orchestrator.schemas.sketches import Outline, Tracing


class _Column(NamedTuple):
    update: int
    size: int
    means: Sequence[Any]  # one for each arm


def band_of(tracing: Tracing, first: int) -> Band:
    outlines = tracing.outlines
    band = Band(stride=max((each.stride for each in outlines), default=1), evaluated=tracing.evaluated)
    alike = defaultdict(list)  # most seeds have their points in the same places, and are turned into columns at once
    for each in (_coarsened(outline, band.stride) for outline in outlines):
        alike[tuple(each.updates), tuple(each.sizes)].append(each.means)
    stretches: dict[int, list[_Column]] = defaultdict(list)
    for (updates, sizes), rows in alike.items():
        for update, size, means in zip(updates, sizes, zip(*rows, strict=True), strict=True):
            stretches[update // band.stride].append(_Column(update, size, means))
    origins = [_Column(each.origin[0], 1, each.origin[1:]) for each in outlines if each.origin]
    if len(origins) == len(outlines) and len({each.update for each in origins}) == 1 and first <= origins[0].update:
        band.origin, stretches[-1] = origins[0].update, origins
    for columns in sorted(stretches.values(), key=lambda each: each[0].update):
        values = [mean for each in columns for mean in each.means]
        finite = None not in values  # without a seed that has diverged, the group would look better than it is
        band.updates.append(sum(each.update * len(each.means) for each in columns) // len(values))
        band.means.append(math.fsum(values) / len(values) if finite else None)
        band.lows.append(min(values) if finite else None)
        band.highs.append(max(values) if finite else None)
        band.arms.append(len(values))
        band.sizes.append(max(each.size for each in columns))
    return band


def _coarsened(outline: Outline, stride: int) -> Outline:
    if outline.stride == stride:
        return outline
    coarse, points = Outline(stride, [], [], [], outline.origin), zip(*outline[1:4], strict=True)
    for _, found in itertools.groupby(points, lambda point: point[0] // stride):
        members = [*found]
        total = sum(size for *_, size in members)
        means = [mean * size / total for _, mean, size in members if mean is not None]
        coarse.updates.append(sum(update * size for update, _, size in members) // total)
        coarse.means.append(math.fsum(means) if len(means) == len(members) else None)
        coarse.sizes.append(total)
    return coarse
