"""Arms, events and the like, as text for people."""

import itertools
import json
import shlex
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from orchestrator.cli.output.text import aligned, number, print_table, printable, when
from orchestrator.clock import format_age
from orchestrator.model.fields import format_count, format_duration, format_size
from orchestrator.model.reasons import Reason
from orchestrator.model.records import Outcome, State
from orchestrator.schemas.views import (
    AllocationView,
    ArmDetail,
    ArmResult,
    ArmSummary,
    Change,
    EvaluationView,
    EventView,
    Expected,
    Exported,
    NamedUpdate,
    ShapeView,
    TokenView,
    UpdateView,
)

WATCH_INTERVAL = 2.0
_STATUS = ("ARM", "CLUSTER", "STATE", "UPDATE", "LOSS", "LEFT", "START", "FINISH", "TAGS", "REASON")
_UNLESS_EMPTY = ("CLUSTER", "START", "FINISH", "TAGS")


def progress_of(arm: ArmSummary) -> str:
    return f"{arm.update}/{arm.until}" if arm.until else str(arm.update)


def reason_of(arm: ArmSummary) -> str:
    after = f" Its `after` is {arm.after.state}. {arm.after.reason}" if arm.after else ""
    counts = arm.evaluations and ", ".join(f"{count} {state}" for state, count in sorted(arm.evaluations.items()))
    return f"{'Archived. ' * arm.archived}{arm.reason}{setback_of(arm)}{after}" + (
        f" Evaluations: {counts}." if counts else ""
    )


def cluster_of(arm: ArmSummary | ArmResult) -> str:
    return f"{arm.cluster} ({format_age(arm.as_of)} ago)" if arm.as_of else arm.cluster or ""


def setback_of(arm: ArmSummary) -> str:
    return f" {arm.setback}" if arm.setback else ""


def advice_while_moving(arm: ArmSummary) -> str:
    """Its reason tells nothing of that."""
    silence = f"Silent for {_roughly(arm.silent_for)}. " if arm.silent_for else ""
    return (
        f" NEEDS ATTENTION: {silence}{arm.next_step}"
        if arm.next_step and arm.state.moving
        else f" {arm.next_step}" * bool(arm.moving_to)
    )


def time_left(arm: ArmSummary) -> str:
    return "" if arm.seconds_left is None else _roughly(arm.seconds_left)


def expected_columns(arms: Sequence[Expected]) -> tuple[list[str], list[tuple[str, ...]]]:
    """The headings of those in which any of the arms has something, and each arm's cells."""
    times = {"START": [arm.expected_start for arm in arms], "FINISH": [arm.expected_finish for arm in arms]}
    columns = {name: [when(at) if at else "" for at in each] for name, each in times.items() if any(each)}
    return [*columns], [*zip(*columns.values(), strict=True)] or [()] * len(arms)


def _expectation(arm: Expected) -> str:
    by = "Slurm's estimate" if arm.expected_by == "scheduler" else "its own waits"
    parts = (
        f"to start at {when(arm.expected_start)}, by {by}" if arm.expected_start else "",
        f"to finish at {when(arm.expected_finish)}" if arm.expected_finish else "",
    )
    return ", and ".join(filter(None, parts))


def print_status(arms: Iterable[ArmSummary], *, filtered: bool = False) -> None:
    headings, rows = _status_table(arms)
    if rows:
        print_table(headings, rows)
    else:
        print(
            "No arm matches." if filtered else "No arms yet. Start with `trainonce submit FILE`, or `trainonce demo`."
        )


def watch_status(look: Callable[[], Sequence[ArmSummary]], *, filtered: bool) -> None:
    """A terminal is drawn anew, with as many arms as fit. Elsewhere the table is printed whenever it has changed."""
    shown = None
    with suppress(KeyboardInterrupt):
        while True:
            arms, (width, height) = look(), shutil.get_terminal_size()
            lines = aligned(*_status_table(arms)) if arms else ["No arm matches." if filtered else "No arms yet."]
            if sys.stdout.isatty():
                states = ", ".join(f"{count} {state}" for state, count in Counter(arm.state for arm in arms).items())
                if len(arms) > height - 3:
                    lines = aligned(
                        *_status_table(sorted(arms, key=lambda arm: (arm.state != "running", not arm.next_step)))
                    )
                lines = [line[:width] for line in (f"{time.strftime('%X')}  {states}", *lines[: height - 2])]
                print("\x1b[H\x1b[J" + "\n".join(lines), flush=True)
            elif lines != shown:
                print("\n".join(shown := lines), end="\n\n", flush=True)
            time.sleep(WATCH_INTERVAL)


def _status_table(arms: Iterable[ArmSummary]) -> tuple[Sequence[str], list[tuple[str, ...]]]:
    """It goes through the arms once and keeps none, as there may be very many."""
    columns = zip(_STATUS, *map(_status_row, arms), strict=True)
    shown = (column for column in columns if column[0] not in _UNLESS_EMPTY or any(column[1:]))
    headings, *rows = zip(*shown, strict=True)
    return headings, rows


def _status_row(arm: ArmSummary) -> tuple[str, ...]:
    return (
        arm.full_name,
        cluster_of(arm),
        str(arm.state),
        progress_of(arm),
        number(arm.metrics.get("loss")),
        time_left(arm),
        when(arm.expected_start) if arm.expected_start else "",
        when(arm.expected_finish) if arm.expected_finish else "",
        ",".join(arm.tags),
        reason_of(arm) + advice_while_moving(arm),
    )


def print_detail(arm: ArmDetail) -> None:
    own = ((key, value) for key, value in arm.resources.items() if key != "alternatives")
    resources = ", ".join(f"{key} {value}" for key, value in own if value and value is not True)
    ahead = f", {_roughly(arm.queued_ahead_seconds)} of it while a job ran" * (arm.queued_ahead_seconds >= 1)
    facts = {
        "Arm": arm.full_name,
        "State": f"{arm.state}. {arm.reason}{setback_of(arm)}{advice_while_moving(arm)}",
        "Archived": arm.archived and "Yes. `archive --undo` lists it again.",
        "Tags": ", ".join(arm.tags),
        "Note": arm.note and arm.note.replace("\n", "\n" + " " * 10),
        "From": arm.origin and arm.origin.arm + (f"@{arm.origin.update}" if arm.origin.update else ""),
        "After": arm.after and f"{arm.after.state}. {arm.after.reason}",
        "Update": progress_of(arm) + (f", about {time_left(arm)} left" if time_left(arm) else ""),
        "Expected": _expectation(arm),
        "Metrics": ", ".join(f"{name} {number(value)}" for name, value in arm.metrics.items()),
        "Params": ", ".join(f"{name}={value}" for name, value in {**arm.params, "seed": arm.seed}.items()),
        "Cluster": f"{arm.cluster}: {resources}",
        "Queued": arm.queued_seconds and _roughly(arm.queued_seconds) + ahead,
        "GPU hours": f"{arm.gpu_hours:.1f} of {arm.max_gpu_hours:g}"
        if arm.max_gpu_hours
        else arm.gpu_hours and f"{arm.gpu_hours:.1f}",
        "Digest": arm.digest[:12] + (f", code {arm.code_digest[:12]}" if arm.code_digest else ""),
        "Duplicate": arm.duplicate_reason,
        "Output": arm.output,
    }
    for name, fact in facts.items():
        if fact:
            print(printable(f"{name:<10}{fact}"))
    if arm.shapes:
        print()
        print_table(("SHAPE", "WON", "PACE", "DROPPED"), map(_shape_row, arm.shapes))
    for attempt in arm.attempts:
        if attempt.allocations:
            print(f"\nAttempt {attempt.number}")
            _print_allocations(attempt.allocations, races=bool(arm.shapes))
    _print_evaluations(arm)
    if arm.checkpoints:
        print()
        rows = (
            (
                each.update,
                each.status,
                format_size(each.size) if each.size else "",
                f"{each.path} ({'; '.join(each.problems)})" if each.problems else each.path,
            )
            for each in arm.checkpoints
        )
        print_table(("CHECKPOINT", "STATUS", "SIZE", "PATH"), rows)
    print(end="\n" if arm.warnings else "")
    for warning in arm.warnings:
        print(printable(f"WARNING: {warning}"))
    _print_last_failure(arm.attempts[-1].allocations)
    if arm.state is State.FAILED:
        print(printable("\n  trainonce ".join(["\nNext:", *_ways_on(arm)])))


def _print_allocations(allocations: Sequence[AllocationView], *, races: bool) -> None:
    shaped = races or any(each.differs for each in allocations)
    every = _worth_showing(allocations)
    shown = [each for each in every if not (shaped and each.outcome is Outcome.UNUSED and each.started_at is None)]
    headings = ("ALLOCATION", "JOB", *(["SHAPE"] * shaped), "OUTCOME", "UPDATES", "WAITED", "RAN", "PACE", "REASON")
    print_table(headings, (_allocation_row(each, shaped) for each in shown))
    if left_out := len(every) - len(shown):
        print(f"Not shown: {format_count(left_out, 'job')} that never started. --json has all.")


def _print_evaluations(arm: ArmDetail) -> None:
    def said(each: EvaluationView) -> str:
        figures = ", ".join(f"{name} {number(value)}" for name, value in itertools.islice(each.metrics.items(), 8))
        return (figures or each.reason) + ("" if each.counts else " (does not count)")

    if evaluations := arm.attempts[-1].evaluations:
        print()
        print_table(
            ("EVALUATION", "JOB", "STATE", "RESULT"), ((e.update, e.job_id, e.state, said(e)) for e in evaluations)
        )
    if failed := next((each for each in evaluations if each.counts and each.state is State.FAILED), None):
        name = shlex.quote(arm.full_name)
        print(printable(f"See `trainonce logs {name} --evaluation {failed.update}`. `resume` runs it again."))


def _ways_on(arm: ArmDetail) -> Iterator[str]:
    """For one that has failed."""
    name, saved = shlex.quote(arm.full_name), any(each.status == "valid" for each in arm.checkpoints)
    if arm.code is Reason.NO_ORIGIN and arm.origin:
        yield f"show {shlex.quote(arm.origin.arm)}  (the arm that it branches from)"
        yield f"resume {name}  (once its origin can be had)"
        return
    if arm.code in (Reason.DIRECTORY_GONE, Reason.NO_CHECKPOINT):
        yield f"resume {name}  (once you have restored what is gone)"
        yield f"restart {name}  (from zero, with today's code)"
        yield f"delete {name}  (to be rid of it)"
        return
    if any(allocation.started_at for allocation in arm.attempts[-1].allocations):
        yield f"logs {name} --tail 50"
    if arm.code and arm.code.setting:
        yield f"amend {name} --set {arm.code.setting}"
    if arm.submit is None:
        yield f"amend {name} --accept REASON  (to take today's code, before you resume)"
    yield f"resume {name}  (as it is on record, from {'the newest valid checkpoint' if saved else 'the start'})"
    submit = (arm.submit or "").removeprefix("trainonce ")
    if arm.submit is None:
        yield f"restart {name}  (from zero, with today's code)"
    elif arm.checkpoints:
        yield f"{submit} --accept REASON  (with the mended file or code, from the checkpoint)"
        yield f"{submit} --restart  (with the mended file or code, from zero)"
    else:
        yield f"{submit}  (with the mended file or code)"
    if saved:
        yield f"rollback {name} --to UPDATE  (from an earlier checkpoint, with any --set)"
    yield f"archive {name}  (to leave it as it is)"


def _worth_showing(allocations: Sequence[AllocationView]) -> list[AllocationView]:
    """Of a run of tries that the scheduler turned away, only the last."""
    runs = itertools.groupby(allocations, key=lambda each: each.job_id and each.number)
    return [list(run)[-1] for _, run in runs]


def _print_last_failure(allocations: Sequence[AllocationView]) -> None:
    """Unless a later allocation has got past it."""
    last = next((each for each in reversed(allocations) if each.log or each.first_update), None)
    if last and last.log:
        rank = "" if last.failed_rank is None else f", rank {last.failed_rank}"
        node = f" on {last.failed_node}" if last.failed_node else ""
        print(printable(f"\nFrom the log of allocation {last.number}{rank}{node}:"))
        print("\n".join(f"  {printable(line)}" for line in last.log))


def print_events(events: Sequence[EventView]) -> None:
    several = len({event.arm for event in events}) > 1
    rows = (
        (
            f"{event.time.astimezone():%Y-%m-%d %H:%M:%S}",
            *([event.arm] if several else []),
            event.allocation,
            event.message,
        )
        for event in events
    )
    print_table(("TIME", *(["ARM"] if several else []), "ALLOCATION", "EVENT"), rows)


def print_updates(updates: Sequence[UpdateView]) -> None:
    """Written line by line, as there may be millions."""
    names = list(dict.fromkeys(name for update in updates for name in update.metrics))
    named = {update.arm for update in updates if isinstance(update, NamedUpdate)}
    arms = [max(map(len, named))] if named else []
    widths = [*arms, 10, 10, *(max(12, len(name)) for name in names)]

    def line(cells: Iterable[object]) -> str:
        return printable("  ".join(f"{cell!s:<{width}}" for cell, width in zip(cells, widths, strict=True)))

    print(line((*(["ARM"] * len(arms)), "UPDATE", "ALLOCATION", *(name.upper() for name in names))).rstrip())
    for update in updates:
        cells = (
            *([update.arm] if isinstance(update, NamedUpdate) else []),
            update.update,
            update.allocation,
            *(number(update.metrics.get(name)) for name in names),
        )
        print(line(cells).rstrip() if update.counts else f"{line(cells)}  (does not count)")


def print_change(change: Change, *, briefly: bool = False) -> None:
    arm = change.arm
    print(printable(f"{arm.full_name}: {change.message if change.changed or not briefly else 'Nothing to change.'}"))
    if briefly:
        return
    if change.changed:
        print(printable(f"  It is {arm.state}. {'' if arm.reason == change.message else reason_of(arm)}".rstrip()))
    for note in change.notes:
        print(printable(f"  {note}"))
    if change.changed and arm.state in (State.FAILED, State.HELD):
        print(f"  Carry it on with: trainonce resume {shlex.quote(arm.full_name)}")


def print_tokens(tokens: Sequence[TokenView]) -> None:
    if not tokens:
        print("No named tokens yet. Make one with `trainonce token create NAME`.")
        return
    rows = (
        (
            each.name,
            each.scope,
            f"{each.created_at.astimezone():%Y-%m-%d} by {each.created_by}",
            each.revoked_at and f"{each.revoked_at.astimezone():%Y-%m-%d} by {each.revoked_by}",
        )
        for each in tokens
    )
    print_table(("NAME", "SCOPE", "CREATED", "REVOKED"), rows)


def print_exports(exports: Sequence[Exported]) -> None:
    for each in exports:
        print(printable(f"{each.campaign}/{each.name}: wrote update {each.update} to {each.out}, from {each.source}."))
        for remark in filter(None, (each.fell_back, *each.notes)):
            print(printable(f"  {remark}"))


def _shape_row(shape: ShapeView) -> tuple[object, ...]:
    return _shape(shape.differs), shape.won, _pace(shape.pace), shape.dropped


def _shape(differs: Mapping[str, object]) -> str:
    said = (f"{key} {value if isinstance(value, str) else json.dumps(value)}" for key, value in differs.items())
    return ", ".join(said) or "its own"


def _pace(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds:.3g}s" if seconds < 100 else _roughly(seconds)


def _allocation_row(row: AllocationView, shaped: bool) -> tuple[object, ...]:
    span = f"{row.first_update}-{row.last_update}" if row.first_update else "(after)" if row.purpose == "after" else ""
    return (
        row.number,
        f"{row.job_id} (in place)" if row.in_place else row.job_id,
        *([_shape(row.differs) if row.purpose == "train" else ""] * shaped),
        row.outcome or ("running" if row.started_at else "queued"),
        span + (f" ({row.redone} not kept)" if row.redone else ""),
        None if row.waited is None else _roughly(row.waited),
        None if row.ran is None else _roughly(row.ran),
        _pace(row.pace),
        row.reason or row.scheduler_reason,
    )


def _roughly(seconds: float) -> str:
    return format_duration(round(max(0.0, seconds)) if seconds < 600 else round(seconds / 60) * 60)
