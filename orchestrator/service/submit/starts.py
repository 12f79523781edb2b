"""When the scheduler would start the jobs of new arms."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.chain.advance import job_request
from orchestrator.model.arm import ArmSpec
from orchestrator.service.context import Context

_PATIENCE = 3.0  # seconds, after which no more is asked


def trial_starts(context: Context, specs: Sequence[ArmSpec]) -> dict[str, float]:
    """By name, of the first arm that asks for the same resources. The others may have to wait for that one.

    For before they are queued, or the answer would be of a job behind theirs.
    """
    site, clock, began = context.settings.site(), context.clock, context.clock.monotonic()
    firsts: dict[tuple[str, str], ArmSpec] = {}
    for spec in (each for each in specs if each.scheduler == "slurm" and not each.branch):
        firsts.setdefault((spec.cluster, spec.resources.model_dump_json()), spec)
    starts, asked = dict[str, float](), set[tuple[str, str]]()
    for spec in firsts.values():
        scheduler, job = context.schedulers(spec.scheduler, site), job_request(spec, site, None, 1, 1, "trial")
        for shape in spec.resources.shapes:
            if (key := (spec.cluster, shape.model_dump_json())) in asked or clock.monotonic() - began > _PATIENCE:
                continue
            asked.add(key)
            if (seconds := scheduler.would_start_in(replace(job, resources=shape))) is not None:
                starts[spec.name] = min(starts.get(spec.name, float("inf")), clock.now() + seconds)
    return starts
