"""What would show that an arm at rest has news, so that a pass can leave it alone after a few looks at files."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.lease import LeaseBook
from orchestrator.clock import Clock
from orchestrator.model.history import History
from orchestrator.model.observation import JobRef, JobStatus, Observation, jobs_of_interest, queue_key
from orchestrator.model.paths import ArmPaths
from orchestrator.rules.race import in_the_race, races

Rest = dict[str, Any]


def describe_rest(
    directory: ArmDirectory, histories: list[History], offsets: dict[int, int], jobs: Observation, before: Rest | None
) -> Rest | None:
    """None unless only a new record, or a new answer of the scheduler, could give the chain rule something to do."""
    *earlier, history = histories
    live = [each for each in history.allocations if each.ending is None]
    settled = all(
        each.job_id and not (each.intent.avoid or each.intent.joined) and (each.pending or each.started)
        for each in live
    )
    link = history.spec.branch if history.awaits_origin and not live else None
    if not (history.goes_on and settled and (link or any(each.pending for each in live))) or any(
        each.open_numbers for each in earlier
    ):
        return None
    if races(history) and not link and sum(each.pending for each in live) < len(in_the_race(history)):
        return None  # a shape that the scheduler has put off is to be tried again
    refs = [ref for each in histories for ref in jobs_of_interest(each)]
    absent = [
        directory.paths.request(len(history.requests) + 1),
        directory.allocation(len(history.allocations) + 1).intent,
    ]
    absent += [directory.allocation(each.number).outcome for each in live]
    absent += [directory.allocation(each.number).started for each in live if each.pending]
    watched = {ref.token for ref in refs}
    ran = [each for each in history.allocations if each.started and each.token in watched]
    book = LeaseBook(directory.paths.lease, directory.storage, Clock())
    claim = book.newest() if any(each.running for each in live) else None
    heard = before["heard"] if before else {}
    return {
        "queue": queue_key(history.spec.scheduler, history.site),
        "record": str(directory.paths.record),
        "parent": link and str(ArmPaths(Path(link.directory)).record),
        "absent": [*map(str, absent)],
        "sizes": {str(directory.allocation(each.number).journal): offsets[each.number] for each in ran},
        "heartbeat": claim and [str(book.heartbeat(claim)), claim.holder.ttl],
        "jobs": [asdict(ref) for ref in refs],
        "heard": {ref.token: _gist(jobs[ref.token]) if ref.token in jobs else heard.get(ref.token) for ref in refs},
    }


def files_are_still(rest: Rest) -> bool:
    try:
        appeared = any(os.access(path, os.F_OK) for path in rest["absent"])
        return (
            not appeared
            and os.access(rest["record"], os.R_OK)
            and (not rest.get("parent") or os.access(rest["parent"], os.F_OK))
            and all(_size(path) == size for path, size in rest["sizes"].items())
        )
    except OSError:
        return False


def jobs_of(rest: Rest) -> list[JobRef]:
    return [JobRef(**each) for each in rest["jobs"]]


def jobs_are_still(rest: Rest, jobs: Observation, now: float) -> bool:
    """A heartbeat's time is only a reason to look closer, so no clock needs to be right."""
    if any(_gist(jobs[token]) != gist for token, gist in rest["heard"].items()):
        return False
    try:
        return not rest["heartbeat"] or abs(now - os.stat(rest["heartbeat"][0]).st_mtime) < 2 * rest["heartbeat"][1]
    except OSError:
        return False


def _gist(status: JobStatus) -> list[str | None]:
    return [status.phase.name, status.state, status.reason, status.cause and status.cause.value]


def _size(path: str) -> int:
    """By a fresh open, after which NFS does not answer from its cache."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.fstat(descriptor).st_size
    finally:
        os.close(descriptor)
