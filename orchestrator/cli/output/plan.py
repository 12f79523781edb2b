"""The plan of a submit, and the reports of a rehearsal and of the doctor, as text for people."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Sequence

from orchestrator.cli.output.arms import expected_columns
from orchestrator.cli.output.text import print_table, printable, when
from orchestrator.doctor.findings import CheckResult
from orchestrator.errors import listed
from orchestrator.model.reasons import Reason
from orchestrator.model.records import State
from orchestrator.schemas.views import LARGE_PLAN, Plan, PlannedArm, Rehearsed

_REMARKS = 12
_NOT_TAKEN = (Reason.JOB_REFUSED, Reason.JOB_PUT_OFF, Reason.JOB_UNCONFIRMED)


def print_plan(plan: Plan) -> None:
    print_actions(plan)
    new = [arm for arm in plan.arms if arm.new or arm.action]
    for arm in new:
        if arm.script:
            print(f"\n--- job script of {arm.name} ---\n{arm.script.rstrip()}")
    if plan.dry_run:
        print("\nThis was a dry run: nothing was recorded or queued.")
    elif not new:
        print("\nNothing is new, so nothing was queued.")
    elif steps := list(_next_steps(plan, new)):
        print("\nNext:", *steps, sep="\n  trainonce ")


def print_actions(plan: Plan) -> None:
    large = len(plan.arms) > LARGE_PLAN
    _print_families(plan) if large else _print_arms(plan)
    remarks: dict[str, list[str]] = {}
    for arm in plan.arms:
        for remark in _remarks(arm):
            remarks.setdefault(remark, []).append(arm.name)
    everyone = (len(plan.arms), sum(arm.new for arm in plan.arms)) if large else (len(plan.arms),)
    lines = [
        remark
        if len(names) in everyone and len(names) > large
        else f"{listed(names, 3 if large else LARGE_PLAN)}: {remark}"
        for remark, names in remarks.items()
    ]
    more = [f"... and {len(lines) - _REMARKS} more remarks, which --json has."] if large and lines[_REMARKS:] else []
    if lines := [*_outlay(plan, large=large), *(lines[:_REMARKS] if large else lines), *more]:
        print(printable("\n".join(["", *lines])))


def _print_arms(plan: Plan) -> None:
    expected, cells = expected_columns(plan.arms)
    rows = (
        (
            f"{arm.campaign}/{arm.name}",
            _action(arm, plan.dry_run),
            arm.digest[:12],
            arm.until,
            *times,
            f"{arm.cluster}: {arm.resources}",
        )
        for arm, times in zip(plan.arms, cells, strict=True)
    )
    print_table(("ARM", "ACTION", "DIGEST", "UNTIL", *expected, "RESOURCES"), rows)


def _print_families(plan: Plan) -> None:
    """Arms that have only a name of their own share a row too."""
    names = defaultdict(list)
    by_family = len({arm.family for arm in plan.arms}) <= LARGE_PLAN
    for arm in plan.arms:
        names[arm.family * by_family, _action(arm, plan.dry_run), arm.until, f"{arm.cluster}: {arm.resources}"].append(
            arm.name
        )
    rows = (
        (f"{plan.campaign}/{each[0]}" + (" and others" if each[1:] else ""), len(each), *facts)
        for (_, *facts), each in names.items()
    )
    print_table(("ARM", "COUNT", "ACTION", "UNTIL", "RESOURCES"), rows)


def _outlay(plan: Plan, *, large: bool) -> Iterable[str]:
    if large and plan.varies:
        yield "Varies: " + "; ".join(f"{key} ({listed(values)})" for key, values in plan.varies.items()) + "."
    if large and (starts := [arm.expected_start for arm in plan.arms if arm.expected_start]):
        yield f"The first job that waits is expected to start at {when(min(starts))}."
    if plan.gpu_hours:
        budget = f" Their budgets come to {plan.max_gpu_hours:,g}." if plan.max_gpu_hours else ""
        yield f"One job of each new arm asks for {plan.gpu_hours:,g} GPU-hours in all.{budget}"
    yield from plan.notes


def print_rehearsals(reports: Sequence[Rehearsed]) -> None:
    for each in reports:
        times = {
            "start-up": each.startup_seconds,
            "start-up with a resume": each.resume_seconds,
            "an update": each.update_seconds,
            "a save": each.save_seconds,
        }
        measured = ", ".join(f"{name} {seconds:.3g} s" for name, seconds in times.items() if seconds is not None)
        lines = [
            f"{each.campaign}/{each.name}: {each.verdict.replace('_', ' ').upper()}. {each.summary}",
            *(f"Missing: {what}" for what in each.missing),
            *each.notes,
            measured and f"Measured: {measured}.",
            each.folder and f"Its logs and checkpoints are in {each.folder}. Delete that when you are done.",
        ]
        print(printable("\n  ".join(filter(None, lines))))
    print("\nThis was a rehearsal: nothing was recorded.")


def print_findings(findings: Sequence[CheckResult]) -> None:
    for each in findings:
        status = each.status if each.status == "ok" else each.status.upper()
        print(printable(f"{status:<8} {each.check}: {each.message}"))
        if each.fix and each.arms:
            print(printable(f"{'':<8} Arms: {', '.join(each.arms[:10])}{', ...' * bool(each.arms[10:])}"))
        if each.fix:
            print(printable(f"{'':<8} Fix: {each.fix}"))


def _next_steps(plan: Plan, new: list[PlannedArm]) -> Iterable[str]:
    def names(arms: list[PlannedArm], *, harmless: bool = False) -> str:
        """The campaign's name only if it means just these: `resume` would wake the others too."""
        whole = len(arms) == plan.campaign_size or (len(arms) > LARGE_PLAN and harmless)
        return shlex.join([plan.campaign] if whole else [f"{plan.campaign}/{arm.name}" for arm in arms])

    if failed := [arm for arm in new if arm.state is State.FAILED and arm.action != "amend"]:
        yield f"amend {names(failed)} --set KEY=VALUE"
    if stopped := [arm for arm in new if arm.state in (State.FAILED, State.HELD, State.CANCELLED)]:
        yield f"resume {names(stopped)}"
    if queued := [arm for arm in new if arm.state and arm.state.moving]:
        yield f"wait {names(queued, harmless=True)}"
        yield f"logs -f {names(queued[:1])}"


def _action(arm: PlannedArm, dry_run: bool) -> str:
    if arm.action:
        return f"would {arm.action}" if dry_run else f"{arm.action}ed: {arm.state}"
    if not arm.new:
        return f"none: already {arm.state}"
    return f"new: {arm.state}" if arm.state else "would be queued"


def _remarks(arm: PlannedArm) -> list[str]:
    if not arm.new:
        return arm.notes
    lacking: dict[str | None, list[str]] = {}
    for promise in arm.promises:
        if not promise.holds:
            lacking.setdefault(promise.note, []).append(promise.name)
    return [
        f"Promised: {'; '.join(promise.name for promise in arm.promises if promise.holds)}.",
        *(f"Not promised: {'; '.join(names)} ({note})." for note, names in lacking.items()),
        *arm.notes,
        *([arm.reason] if arm.reason and arm.code in _NOT_TAKEN else []),
    ]
