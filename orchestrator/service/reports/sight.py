"""Arms for a caller that asks several installations, to which a name that is unknown here is no error."""

from collections.abc import Sequence

from orchestrator.errors import BadInputError, NotFoundError
from orchestrator.schemas.filters import Selection
from orchestrator.schemas.station import Sight
from orchestrator.service.context import Context
from orchestrator.service.reconciler import reconcile_active
from orchestrator.service.reports.arms import select_arms
from orchestrator.service.reports.results import result_rows
from orchestrator.store.selection import named


def look(context: Context, names: Sequence[str], which: Selection, results_up_to: int) -> Sight:
    """Their results come along unless there are more arms than that."""
    sight = Sight()
    if any(name.removeprefix("local-").isdigit() for name in names):
        reconcile_active(context, ask=False)  # a job that a job has queued is not in the database until someone looks
    with context.database.read() as session:
        for name in names:
            try:
                sight.meanings[name] = {
                    arm.full_name: arm.archived for arm in named(session, [name], archived=which.archived)
                }
            except NotFoundError as error:
                sight.unknown[name] = str(error)
    if names and not sight.meanings:
        return sight
    try:
        ids = select_arms(context, [*sight.meanings], which)
    except BadInputError as error:
        sight.objection = str(error)
        return sight
    unfiltered = Selection(archived=which.archived)
    sight.knows_the_params = bool(which.where and select_arms(context, [*sight.meanings], unfiltered, fresh=False))
    sight.arms = [*context.summaries(ids).values()]
    sight.results = result_rows(context, ids) if len(ids) <= results_up_to else None
    return sight
