"""Cancel, resume, amend and restart: what each adds to `control/`, given the history. None means nothing to do."""

from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.errors import ConflictError
from orchestrator.rules.history import History, Request
from orchestrator.spec.amend import amend as amended_spec
from orchestrator.spec.models import ArmSpec
from orchestrator.spec.science import differences, other_differences


class Progress(NamedTuple):
    saved: int
    total: int | None  # what the script gave to run.updates()


def cancel(history: History, by: str, time: float, *, now: bool) -> Request | None:
    running = any(allocation.running for allocation in history.allocations)
    if history.completion or (history.halt and not (now and running and not history.halt.now)):
        return None
    reason = f"Cancelled by {by}" + (", without waiting for a save." if now else ".")
    return Request(kind="cancel", time=time, by=by, reason=reason, now=now)


def resume(history: History, by: str, time: float) -> Request | None:
    if history.goes_on or history.completion:
        return None
    after, live = len(history.allocations), history.open_numbers
    return Request(kind="resume", time=time, by=by, reason=f"Resumed by {by}.", after=after, live=live)


def amend(history: History, by: str, time: float, assignments: Sequence[str], known: Progress) -> Request | None:
    spec = amended_spec(history.spec, assignments)
    changes = other_differences(history.spec, spec)
    if not changes:
        return None
    reason = f"Amended by {by}: {'; '.join(changes)}."
    if spec.target is not None and spec.target != history.spec.target:
        if spec.target < known.saved:
            raise ConflictError(
                f"{spec.full_name} has already saved update {known.saved}, so it cannot stop at {spec.target}."
            )
        if known.total is not None and spec.target > known.total:  # the total may itself follow {{until}}
            reason += f" The script last asked for {known.total} updates, and will not go beyond its own total."
    return Request(kind="amend", time=time, by=by, reason=reason, spec=spec)


def restart(history: History, by: str, time: float, spec: ArmSpec, duplicate: str | None) -> Request:
    changes = [*differences(history.spec.science, spec.science), *other_differences(history.spec, spec)]
    reason = f"Restarted from zero by {by}, as attempt {history.attempt + 1}"
    reason += f": {'; '.join(changes)}." if changes else ", unchanged."
    reason += f" A duplicate, because: {duplicate}" if duplicate else ""
    return Request(kind="restart", time=time, by=by, reason=reason, spec=spec)
