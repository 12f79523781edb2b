"""Reads what people and other jobs have asked of the arm while this job trains."""

from collections.abc import Iterator

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.model.history import Allocation, History
from orchestrator.model.records import Outcome
from orchestrator.rules.failures import between_failures
from orchestrator.rules.race import predecessor_of
from trainonce.chunk.events import Amended, Event, StopWanted
from trainonce.chunk.pacing import Cadence, Patience

READ_EVERY = 0.5


def read_requests(directory: ArmDirectory, number: int) -> Iterator[Event]:
    history = directory.history()
    yield Amended(cadence_of(history), Patience(history.spec.policy.start_within, history.spec.policy.hang_after))
    halt, written_off = history.halt, history.allocations[number - 1].ending  # as on a node that Slurm believes lost
    if halt or written_off:
        cancelled = halt or (written_off and written_off.outcome is Outcome.CANCELLED)
        at_once = history.stops_at_once or (written_off and written_off.evicted)
        yield StopWanted(Outcome.CANCELLED if cancelled else Outcome.NODE_FAILURE, bool(at_once))
    elif any(directory.is_ready(each.number) for each in history.allocations if _relieves(history, each, number)):
        yield StopWanted(Outcome.TIME_LIMIT, relief=True)


def _relieves(history: History, other: Allocation, number: int) -> bool:
    return other.running and (ahead := predecessor_of(history, other)) is not None and ahead.number == number


def cadence_of(history: History) -> Cadence:
    spec, policy = history.spec, history.spec.checkpoints
    every, failures = (None, between_failures(history)) if policy.every == "auto" else (policy.every, None)
    pins = history.pins
    evaluated = spec.evaluate.every if spec.evaluate else None
    return Cadence(every, policy.first, policy.keep, pins, spec.target, spec.stop.margin, failures, evaluated)
