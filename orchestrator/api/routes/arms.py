"""The routes of one arm, and the list of all."""

from functools import partial
from typing import Annotated

from fastapi.responses import StreamingResponse

from orchestrator.api.routing import ARM, Names, Paging, Using, as_attachment, in_query, new_routers
from orchestrator.schemas.bodies import (
    AmendBody,
    BranchBody,
    CancelBody,
    DeleteBody,
    ExportBody,
    ExportOptions,
    HandoffBody,
    LabelBody,
    MoveBody,
    ReclaimBody,
    RenameBody,
    ResealBody,
    RestartBody,
    RollbackBody,
)
from orchestrator.schemas.filters import CurveQuery, Selection, UpdateQuery
from orchestrator.schemas.paging import every
from orchestrator.schemas.spreadsheets import attempts_as_csv, updates_as_csv
from orchestrator.schemas.views import (
    ArmDetail,
    ArmSummary,
    Change,
    Curve,
    Deleted,
    Exported,
    HandedOff,
    Moved,
    Plan,
    Timeline,
    UpdateView,
    VerifiedCheckpoint,
)

reads, writes = new_routers()
Updates = Annotated[UpdateQuery, in_query(UpdateQuery)]


@reads.get("/arms")
def arms(
    service: Using, paging: Paging, which: Annotated[Selection, in_query(Selection)], name: Names = None
) -> list[ArmSummary]:
    """All arms, or those that each `name` means: CAMPAIGN/ARM, a campaign, a short name or a job id."""
    return paging.items(service.arms(name or (), paging.cursor, paging.limit, which))


@reads.get(ARM)
def show(campaign: str, arm: str, service: Using) -> ArmDetail:
    """An arm with its attempts, allocations and checkpoints."""
    return service.show(campaign, arm)


@reads.get(f"{ARM}/updates")
def updates(campaign: str, arm: str, service: Using, paging: Paging, which: Updates) -> list[UpdateView]:
    """Each update once. With `points`, a sample of them, in one page."""
    return paging.items(service.updates(campaign, arm, which, paging.cursor, paging.limit))


@reads.get(f"{ARM}/updates.csv", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}})
def updates_csv(
    campaign: str, arm: str, service: Using, which: Updates, all_attempts: bool = False
) -> StreamingResponse:
    """The same as a file, with a column for each metric. With `all_attempts`, the first column is the attempt."""
    numbers = [each.number for each in service.show(campaign, arm).attempts] if all_attempts else [which.attempt]
    queries = [which.model_copy(update={"attempt": number}) for number in numbers]
    names = [*dict.fromkeys(name for query in queries for name in service.metric_names(campaign, arm, query))]
    pages = (partial(service.updates, campaign, arm, query, limit=10_000) for query in queries)
    rows = map(every, pages)
    table = attempts_as_csv(names, rows) if all_attempts else updates_as_csv(names, next(rows))
    return StreamingResponse(table, headers=as_attachment(f"{campaign}-{arm}.csv"), media_type="text/csv")


@reads.get(f"{ARM}/curves")
def curves(campaign: str, arm: str, service: Using, query: Annotated[CurveQuery, in_query(CurveQuery)]) -> list[Curve]:
    """Metrics for drawing: one curve across resumes, with the redone updates apart."""
    return service.curves(campaign, arm, query)


@reads.get(f"{ARM}/timeline")
def timeline(campaign: str, arm: str, service: Using) -> Timeline:
    """What each allocation was doing when, and the goodput."""
    return service.timeline(campaign, arm)


@writes.post(f"{ARM}/cancel")
def cancel(campaign: str, arm: str, service: Using, body: CancelBody | None = None) -> Change:
    """Save and stop, and remove the standby."""
    return service.cancel(campaign, arm, now=body is not None and body.now)


@writes.post(f"{ARM}/resume")
def resume(campaign: str, arm: str, service: Using) -> Change:
    """Carry on a held, cancelled or failed arm."""
    return service.resume(campaign, arm)


@writes.post(f"{ARM}/amend")
def amend(campaign: str, arm: str, body: AmendBody, service: Using) -> Change:
    """Change an arm, and keep its checkpoints."""
    return service.amend(campaign, arm, body)


@writes.post(f"{ARM}/restart")
def restart(campaign: str, arm: str, service: Using, body: RestartBody | None = None) -> Change:
    """Begin a new attempt from zero, with today's code. The old one is stopped and kept."""
    return service.restart(campaign, arm, body or RestartBody())


@writes.post(f"{ARM}/rollback")
def rollback(campaign: str, arm: str, body: RollbackBody, service: Using) -> Change:
    """Go on from an earlier checkpoint. Later ones are set aside."""
    return service.rollback(campaign, arm, body)


@writes.post(f"{ARM}/branches")
def branch(campaign: str, arm: str, body: BranchBody, service: Using) -> Plan:
    """Begin a new arm at one of this arm's checkpoints, with its settings and today's code."""
    return service.branch(campaign, arm, body)


@writes.post(f"{ARM}/labels")
def label(campaign: str, arm: str, body: LabelBody, service: Using) -> Change:
    """Change an arm's tags or note, or archive it."""
    return service.label(campaign, arm, body)


@writes.post(f"{ARM}/rename")
def rename(campaign: str, arm: str, body: RenameBody, service: Using) -> Change:
    """Give an arm that has no job another name, and its directory with it."""
    return service.rename(campaign, arm, body)


@writes.delete(ARM)
def delete(campaign: str, arm: str, service: Using) -> Deleted:
    """Remove an arm that has no job, with its files and records."""
    return service.delete(DeleteBody(names=[f"{campaign}/{service.show(campaign, arm).name}"]))[0]


@writes.post(f"{ARM}/export")
def export(campaign: str, arm: str, body: ExportOptions, service: Using) -> Exported:
    """Write the arm's weights for serving, on the service's host."""
    name = f"{campaign}/{service.show(campaign, arm).name}"
    return service.export(ExportBody(**dict(body), names=[name]))[0]


@writes.post(f"{ARM}/verify")
def verify(campaign: str, arm: str, service: Using, quick: bool = False) -> list[VerifiedCheckpoint]:
    """Judge the arm's checkpoints as they are now, oldest first. Unless `quick`, this reads every byte."""
    return service.verify(campaign, arm, quick)


@writes.post(f"{ARM}/reseal")
def reseal(campaign: str, arm: str, body: ResealBody, service: Using) -> Change:
    """Accept a deliberate edit of a checkpoint's files, on record."""
    return service.reseal(campaign, arm, body)


@writes.post(f"{ARM}/handoff")
def handoff(campaign: str, arm: str, body: HandoffBody, service: Using) -> HandedOff:
    """Stop the arm for good here, and write its bundle on the service's host. Sending it again finishes the job."""
    return service.handoff(campaign, arm, body)


@writes.post(f"{ARM}/move")
def move(campaign: str, arm: str, body: MoveBody, service: Using) -> Moved:
    """Move the arm to another of the service's clusters. It waits for the copy. Sending it again finishes the job."""
    return service.move(campaign, arm, body)


@writes.post(f"{ARM}/reclaim")
def reclaim(campaign: str, arm: str, body: ReclaimBody, service: Using) -> Change:
    """Take back an arm that was handed off, without a bundle and on record."""
    return service.reclaim(campaign, arm, body)
