"""`policy.max_gpu_hours`: holds an arm whose jobs have used them."""

import math

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.evaluations import evaluations_of
from orchestrator.clock import Clock
from orchestrator.model.history import History
from orchestrator.model.records import CancelRequest, Request
from orchestrator.rules.evaluations import wants_a_job


def hold_if_spent(directory: ArmDirectory, clock: Clock, me: str | None = None) -> float:
    """Return the GPU-seconds that are left. `me` is the token of the job that asks, if one does."""
    budget = directory.history(allocations=False).spec.policy.max_gpu_hours
    if budget is None:
        return math.inf
    used = _gpu_seconds(directory, clock.now(), me)

    def decide(history: History) -> Request | None:
        if history.spec.policy.max_gpu_hours != budget or history.halt:
            return None
        evaluations = evaluations_of(directory.of_attempt(history.attempt), history)
        if not (history.goes_on or any(wants_a_job(each) and not each.running for each in evaluations)):
            return None
        reason = (
            f"It has used {used / 3600:.4g} GPU-hours, and was held at a budget of {budget:g}. "
            "It goes on only with a higher policy.max_gpu_hours."
        )
        return CancelRequest(time=clock.now(), by="trainonce", reason=reason, hold=True)

    if used >= budget * 3600:
        directory.request(decide)
    return budget * 3600 - used


def _gpu_seconds(directory: ArmDirectory, now: float, me: str | None) -> float:
    used = 0.0
    for attempt in directory.attempts():
        history = attempt.history()
        used += sum(each.gpu_seconds(now, alive=each.token == me) for each in history.allocations)
        used += sum(each.gpu_seconds(now) for each in evaluations_of(attempt, history))
    return used
