"""Which nodes an arm's next job should stay away from."""

from collections import defaultdict

from orchestrator.model.history import History

AVOID_FOR = 6 * 3600.0


def nodes_to_avoid(history: History, now: float) -> tuple[str, ...]:
    """Those that failed twice, for a while after the last time."""
    failures = defaultdict(list)
    for allocation in history.allocations:
        if allocation.ending and allocation.ending.failed_node and not history.forgiven(allocation):
            failures[allocation.ending.failed_node].append(allocation.ending.time)
    nodes = tuple(sorted(node for node, times in failures.items() if len(times) > 1 and now - times[-1] < AVOID_FOR))
    # If the scheduler would not have a job without them, a doubtful node is better than none.
    refused = any(a.intent.avoid == nodes and a.ending and a.ending.back_off for a in history.allocations)
    return () if refused else nodes
