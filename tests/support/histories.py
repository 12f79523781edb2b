"""Histories written by hand, for the pure rules."""

from dataclasses import replace

from orchestrator.model.arm import ArmSpec
from orchestrator.model.history import Allocation, History
from orchestrator.model.observation import JobStatus, Phase
from orchestrator.model.records import (
    KINDS,
    SECOND_LEVEL,
    ArmRecord,
    Ending,
    Intent,
    Outcome,
    Runtime,
    Site,
    Start,
    Submission,
)
from orchestrator.model.resources import Resources

TTL = 60.0
SPEC = ArmSpec(campaign="c", name="a", cluster="slurm", root="/runs", command="train", until=100, science={})
SITE = Site(python="python", lease_ttl=TTL, host="login", uid=0, spool="/spool")


def history(*allocations, requests=(), held=False):
    """Allocation N has the token tN and, once submitted, the job id N."""
    numbered = (
        Allocation(
            number,
            Intent(
                token=f"t{number}", name=f"a.t{number}", time=0, **{"resources": Resources(), **parts.get("intent", {})}
            ),
            Submission(job_id=str(number)) if parts.get("submitted", True) else None,
            parts.get("start"),
            parts.get("ending"),
        )
        for number, parts in enumerate(allocations, 1)
    )
    arm = ArmRecord(id="arm", campaign_id="campaign", time=0, by="me", held=held, site=SITE, spec=SPEC)
    return History(arm, tuple(requests), tuple(numbered))


def of_today(past, **spec):
    """With all its jobs pinned to a release after the first, and those keys of the spec."""
    pin = {"runtime": Runtime(digest="0" * 64, level=SECOND_LEVEL)}
    pinned = tuple(replace(each, intent=each.intent.model_copy(update=pin)) for each in past.allocations)
    arm = past.arm.model_copy(update={**pin, "spec": SPEC.model_copy(update=spec)})
    return replace(past, arm=arm, allocations=pinned)


UNCONFIRMED = {"submitted": False}
PENDING = {}
RUNNING = {"start": Start(time=0)}


def ended(outcome, **fields):
    return {**RUNNING, "ending": Ending(outcome=Outcome(outcome), reason=f"It {outcome}.", time=0, **fields)}


def request(kind, **fields):
    return KINDS[kind](time=0, by="me", reason=kind, **fields)


def seen(phase, cause=None, **fields):
    return JobStatus(Phase[phase.upper()], cause=cause and Outcome(cause), **fields)
