"""Adding a command's request to an arm whose jobs may run an older release.

A resume, an amendment, a restart or a rollback pins the arm to the command's own release, from its next job on. A
request of a kind that some job of the arm does not know has to wait until that job has saved and left.
"""

import os
import sys
from collections.abc import Callable
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.runtime import store_runtime
from orchestrator.chain.advance import Chain
from orchestrator.clock import Clock
from orchestrator.errors import ConflictError
from orchestrator.model.history import History
from orchestrator.model.records import (
    FIRST_LEVEL,
    AmendRequest,
    CancelRequest,
    Request,
    RestartRequest,
    ResumeRequest,
    RollbackRequest,
    Site,
    site_in,
)
from orchestrator.schedulers.base import Scheduler

_LOOK_EVERY = 0.25
_ASK_EVERY = 0.5  # lease TTLs


class _TooNewError(Exception):
    def __init__(self, request: Request) -> None:
        self.request = request


def pin_and_request(
    directory: ArmDirectory, scheduler: Scheduler, clock: Clock, decide: Callable[[History], Request | None]
) -> Request | None:
    """As `ArmDirectory.request`. The caller advances the chain afterwards."""

    def decide_and_pin(history: History) -> Request | None:
        request = decide(history)
        if request and request.level > FIRST_LEVEL and (history.paused or not _all_can_read(directory, request)):
            raise _TooNewError(request)
        if isinstance(request, ResumeRequest | AmendRequest | RestartRequest | RollbackRequest) and _runs_as_we_do(
            site_in(request) or history.site
        ):
            return request.model_copy(update={"runtime": store_runtime(Path(history.spec.root))})
        return request

    while True:
        try:
            return directory.request(decide_and_pin)
        except _TooNewError as error:
            _move_to_this_release(directory, scheduler, clock, error.request)


def _all_can_read(directory: ArmDirectory, request: Request) -> bool:
    return all(attempt.history().level >= request.level for attempt in directory.attempts())


def _runs_as_we_do(site: Site) -> bool:
    """A copy needs the libraries of the environment that it came from, and an arm keeps its own, to train alike."""
    ours = Path(site.python).parent.resolve() == Path(sys.executable).parent.resolve()
    return site.uid == os.getuid() and (ours or not os.path.exists(site.python))


def _move_to_this_release(directory: ArmDirectory, scheduler: Scheduler, clock: Clock, waiting: Request) -> None:
    """By a cancel and a resume, which every release knows. If this is cut short, the same command finishes it."""
    history = directory.attempts()[-1].history()
    if not (_runs_as_we_do(history.site) and scheduler.within_reach()):
        raise ConflictError(
            f"The jobs of {history.spec.full_name} run a release that does not know `{waiting.kind}`, and only its "
            f"own environment can move them to a later one. Upgrade trainonce for {history.site.python} on "
            f"{history.site.host}, and run this with that, as {history.arm.by}."
        )
    runtime, by = store_runtime(Path(history.spec.root)), waiting.by

    def pause(history: History) -> Request | None:
        if not history.halt and any(each.ending is None for each in history.allocations):
            reason = (
                f"Stopped by {by}, to go on with a later release. If it stays so, run that command again, or resume."
            )
            return CancelRequest(time=clock.now(), by=by, reason=reason, runtime=runtime)
        if history.runtime != runtime:
            return AmendRequest(time=clock.now(), by=by, reason=f"Moved to a later release by {by}.", runtime=runtime)
        return None

    def go_on(history: History) -> Request | None:
        if not history.paused:
            return None
        after, live = len(history.allocations), history.open_numbers
        reason = f"Resumed by {by}, with a later release."
        return ResumeRequest(time=clock.now(), by=by, reason=reason, after=after, live=live, runtime=runtime)

    directory.request(pause)
    while older := [each for each in directory.attempts() if _has_older_jobs(each, scheduler, clock, waiting.level)]:
        _await_an_ending(older[0], clock)
    directory.request(go_on)


def _has_older_jobs(attempt: ArmDirectory, scheduler: Scheduler, clock: Clock, level: int) -> bool:
    """A job reads the requests until its very end, so its outcome is not enough."""
    chain = Chain(attempt, scheduler, clock)
    jobs = chain.observe()
    older = [each for each in chain.advance(jobs).allocations_here if each.level < level]
    lingers = any(each.started and each.token in jobs and jobs[each.token].alive for each in older)
    return lingers or not chain.answered or any(each.ending is None for each in older)


def _await_an_ending(attempt: ArmDirectory, clock: Clock) -> None:
    """A save can be a long way off, and the files are cheaper to ask than the scheduler."""
    history = attempt.history()
    end = clock.monotonic() + _ASK_EVERY * history.site.lease_ttl
    clock.sleep(4 * _LOOK_EVERY)
    while history.running and attempt.history().running and clock.monotonic() < end:
        clock.sleep(_LOOK_EVERY)
