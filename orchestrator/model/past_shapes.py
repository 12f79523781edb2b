"""What follows from the shapes that an attempt's jobs really had, which need not be those of today's settings."""

from orchestrator.model.history import History
from orchestrator.model.resources import Resources


def shape_that_saved(history: History, update: int) -> Resources:
    """Of the job that wrote that update's checkpoint. Later jobs that saved nothing know of it too."""
    shape = history.spec.resources
    for allocation in reversed(history.as_rolled_back().allocations):
        sealed = allocation.ending.sealed if allocation.ending else update
        if allocation.trains and allocation.started and not allocation.stood_aside and sealed is not None:
            if sealed < update:
                break
            shape = allocation.intent.resources
    return shape


def most_logs(history: History) -> int:
    """That one of its jobs has had, or may have."""
    had = (each.intent.resources for each in history.allocations if each.trains and each.started)
    return max(map(history.spec.processes_in, (*history.spec.resources.shapes, *had)))
