"""Applies `checkpoints.keep` to an arm that has no job to do so."""

import math
import secrets

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.chain.takeover import take_lease
from orchestrator.checkpoints.shape import shape_of
from orchestrator.clock import Clock
from orchestrator.model.history import History
from orchestrator.model.observation import Holder
from orchestrator.model.records import Request
from orchestrator.schedulers.choose import scheduler_for
from trainonce.saving.checkpoints import Checkpoints
from trainonce.saving.pattern import Found
from trainonce.saving.retention import Retention


def free_space(directory: ArmDirectory, clock: Clock, by: str) -> list[Request]:
    """Return the record of each deletion."""
    history, deleted = directory.history(), []
    if not _surplus(directory, history, verify=False):
        return []
    paths = directory.paths.attempt(history.attempt)
    me = Holder(history.attempt, 0, secrets.token_hex(8), "", history.site.lease_ttl)
    takeover = take_lease(directory, scheduler_for(history.spec.scheduler, history.site), clock, me, lambda: False)
    if takeover is None:
        return []
    checkpoints = Checkpoints(paths.output, paths.staging, paths.quarantine, takeover.lease, shape_of(history.spec))

    def delete() -> None:
        for found, why in _surplus(directory, directory.history(), verify=True).items():
            reason, after = f"Deleted {found.name}: {why}.", len(history.allocations)
            request = Request(kind="amend", time=clock.now(), by=by, reason=reason, after=after, deleted=found.update)
            while not directory.append(directory.history(), request):
                pass
            checkpoints.take_out(found)
            deleted.append(request)
        checkpoints.discard_staging()

    takeover.wait_and_release(clock, delete)
    return deleted


def _surplus(directory: ArmDirectory, history: History, *, verify: bool) -> dict[Found, str]:
    if history.goes_on or history.handed_off or any(each.running and each.trains for each in history.allocations):
        return {}
    shape, policy = shape_of(history.spec), history.spec.checkpoints
    present, below = shape.pattern.find(directory.paths.attempt(history.attempt).output), math.inf
    if verify:  # every byte of the one that the others go for
        below = directory.choose(present, shape).update + 1
    if history.halt and history.halt.kind == "fail" and present:  # nothing has shown that its newest is any good
        below = min(below - 1, present[0].update)
    return Retention(policy.keep, policy.pin).surplus(present, below)
