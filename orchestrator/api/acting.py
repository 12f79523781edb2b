"""The routes that change something. They need a write token."""

from fastapi import Response

from orchestrator.api.wiring import ARM, Using, new_router
from orchestrator.schemas.bodies import (
    AdoptBody,
    AmendBody,
    CancelBody,
    ExportBody,
    ExportOptions,
    HandoffBody,
    ReclaimBody,
    RehearseBody,
    ReindexBody,
    ResealBody,
    RestartBody,
    SubmitBody,
    TickBody,
)
from orchestrator.schemas.views import Adopted, Change, Exported, HandedOff, Pass, Plan, Rehearsed, VerifiedCheckpoint

router = new_router("Acting")


@router.post("/campaigns", responses={201: {"model": Plan, "description": "At least one new arm was recorded."}})
def submit(body: SubmitBody, service: Using, response: Response) -> Plan:
    """Record and queue the arms of a campaign. Submitting the same arms again queues nothing."""
    plan = service.submit(body)
    if not plan.dry_run and any(arm.new for arm in plan.arms):
        response.status_code = 201
    return plan


@router.post(f"{ARM}/cancel")
def cancel(campaign: str, arm: str, service: Using, body: CancelBody | None = None) -> Change:
    """Save and stop, and remove the standby."""
    return service.cancel(campaign, arm, now=body is not None and body.now)


@router.post(f"{ARM}/resume")
def resume(campaign: str, arm: str, service: Using) -> Change:
    """Carry on a held, cancelled or failed arm."""
    return service.resume(campaign, arm)


@router.post(f"{ARM}/amend")
def amend(campaign: str, arm: str, body: AmendBody, service: Using) -> Change:
    """Change an arm, and keep its checkpoints."""
    return service.amend(campaign, arm, body)


@router.post(f"{ARM}/restart")
def restart(campaign: str, arm: str, service: Using, body: RestartBody | None = None) -> Change:
    """Begin a new attempt from zero, with today's code. The old one is stopped and kept."""
    return service.restart(campaign, arm, body or RestartBody())


@router.post(f"{ARM}/export")
def export(campaign: str, arm: str, body: ExportOptions, service: Using) -> Exported:
    """Write the arm's weights for serving, on the service's host."""
    name = f"{campaign}/{service.show(campaign, arm).name}"
    return service.export(ExportBody(**dict(body), names=[name]))[0]


@router.post(f"{ARM}/verify")
def verify(campaign: str, arm: str, service: Using, quick: bool = False) -> list[VerifiedCheckpoint]:
    """Judge the arm's checkpoints as they are now, oldest first. Unless `quick`, this reads every byte."""
    return service.verify(campaign, arm, quick)


@router.post(f"{ARM}/reseal")
def reseal(campaign: str, arm: str, body: ResealBody, service: Using) -> Change:
    """Accept a deliberate edit of a checkpoint's files, on record."""
    return service.reseal(campaign, arm, body)


@router.post(f"{ARM}/handoff")
def handoff(campaign: str, arm: str, body: HandoffBody, service: Using) -> HandedOff:
    """Stop the arm for good here, and write its bundle on the service's host. Sending it again finishes the job."""
    return service.handoff(campaign, arm, body)


@router.post(f"{ARM}/reclaim")
def reclaim(campaign: str, arm: str, body: ReclaimBody, service: Using) -> Change:
    """Take back an arm that was handed off, without a bundle and on record."""
    return service.reclaim(campaign, arm, body)


@router.post("/rehearsals")
def rehearse(body: RehearseBody, service: Using) -> list[Rehearsed]:
    """Train a few updates with and without a stop, in a scratch folder, and compare. It waits for the jobs."""
    return service.rehearse(body)


@router.post("/adoptions")
def adopt(body: AdoptBody, service: Using) -> Adopted:
    """Verify a bundle, and carry its arm on here. Adopting it again changes nothing."""
    return service.adopt(body)


@router.post("/exports")
def exports(body: ExportBody, service: Using) -> list[Exported]:
    """Export several arms. If their updates differ, that is a conflict unless `mixed` allows it."""
    return service.export(body)


@router.post("/reindex")
def reindex(body: ReindexBody, service: Using) -> Pass:
    """Take in every arm under a root that the database does not know."""
    return service.reindex(body.root)


@router.post("/tick")
def tick(service: Using, body: TickBody | None = None) -> Pass:
    """One pass of the reconciler, which asks the scheduler now, and sends any alerts."""
    return service.tick(body.names if body else ())
