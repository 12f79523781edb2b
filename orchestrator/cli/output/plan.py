"""The plan of a submit, or the report of its rehearsal, as text for people."""

import shlex
from collections.abc import Iterable, Sequence

from orchestrator.cli.output.text import print_table, printable
from orchestrator.model.reasons import Reason
from orchestrator.model.records import State
from orchestrator.schemas.views import Plan, PlannedArm, Rehearsed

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
    rows = (
        (
            f"{arm.campaign}/{arm.name}",
            _action(arm, plan.dry_run),
            arm.digest[:12],
            arm.until,
            f"{arm.cluster}: {arm.resources}",
        )
        for arm in plan.arms
    )
    print_table(("ARM", "ACTION", "DIGEST", "UNTIL", "RESOURCES"), rows)
    remarks: dict[str, list[str]] = {}
    for arm in plan.arms:
        for remark in _remarks(arm):
            remarks.setdefault(remark, []).append(arm.name)
    print(end="\n" if remarks else "")
    for remark, names in remarks.items():
        print(printable(remark if len(names) == len(plan.arms) else f"{', '.join(names)}: {remark}"))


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


def _next_steps(plan: Plan, new: list[PlannedArm]) -> Iterable[str]:
    def names(arms: list[PlannedArm]) -> str:
        """The campaign's name only if it means just these: `resume` would wake the others too."""
        words = [plan.campaign] if len(arms) == plan.campaign_size else [f"{plan.campaign}/{arm.name}" for arm in arms]
        return shlex.join(words)

    if failed := [arm for arm in new if arm.state is State.FAILED and arm.action != "amend"]:
        yield f"amend {names(failed)} --set KEY=VALUE"
    if stopped := [arm for arm in new if arm.state in (State.FAILED, State.HELD, State.CANCELLED)]:
        yield f"resume {names(stopped)}"
    if queued := [arm for arm in new if arm.state and arm.state.moving]:
        yield f"wait {names(queued)}"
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
