"""Where an allocation's time went."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.model.records import Activity


class Save(NamedTuple):
    update: int
    ended: float
    seconds: float


class Span(NamedTuple):
    phase: Activity
    start: float
    end: float


@dataclass(frozen=True)
class Moments:
    eligible: float  # a standby is not waiting for the queue while the job before it runs
    started: float
    ended: float  # now, if it lives
    training: float | None = None
    counted: float | None = None  # the last update that counts; None if training goes on and all do
    reported: float | None = None  # the last update of all
    saves: Sequence[Save] = ()


def spans_of(moments: Moments) -> list[Span]:
    """They follow one another without a gap. The times come from several clocks, so none is trusted to be in order."""
    edges: list[tuple[Activity, float | None]] = [("queued", moments.started), ("starting", moments.training)]
    edges += [("training", moments.counted), ("redone", moments.reported), ("other", moments.ended)]
    spans, start = list[Span](), min(moments.eligible, moments.started)
    for phase, edge in edges:
        end = max(start, moments.ended if edge is None else min(edge, max(moments.ended, moments.started)))
        spans += _around_saves(Span(phase, start, end), moments.saves)
        start = end
    return [span for span in spans if span.end > span.start]


def _around_saves(span: Span, saves: Sequence[Save]) -> Iterator[Span]:
    start = span.start
    for save in saves if span.phase != "queued" else ():
        begins, ends = max(start, save.ended - save.seconds), min(span.end, save.ended)
        if begins < ends:
            yield from (Span(span.phase, start, begins), Span("saving", begins, ends))
            start = ends
    yield Span(span.phase, start, span.end)
