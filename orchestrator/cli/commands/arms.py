"""The verbs that look at arms."""

import sys
from functools import partial
from typing import Annotated, Any

import typer

from orchestrator.cli.options import (
    AnyArms,
    Archived,
    Arms,
    AsCsv,
    AsJson,
    OneArm,
    States,
    Tags,
    Where,
    duration,
    selection,
)
from orchestrator.cli.output.text import log_text, print_json
from orchestrator.errors import BadInputError
from orchestrator.sdk.connection import connect, connect_to_look, find, find_each, find_one, read_log, updates_of

Attempt = Annotated[int | None, typer.Option(min=1, max=10**9, help="An earlier attempt. By default, the newest.")]


def status(
    names: AnyArms = None,
    states: States = None,
    tags: Tags = None,
    where: Where = None,
    archived: Archived = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep the list up to date, until Ctrl-C.")] = False,
    as_json: AsJson = False,
) -> None:
    """List arms with their state and progress.

    Example: trainonce status wsd --state failed --where lr=3e-4
    """
    from orchestrator.cli.output.arms import print_status, watch_status
    from orchestrator.schemas.filters import Selection

    if watch and as_json:
        raise BadInputError("--watch is for people, and --json for programs. Choose one.")
    which = Selection(**selection(states, tags, where, archived))
    look, filtered = partial(find_each, connect_to_look(), names or [], which), bool(states or tags or where)
    if watch:
        watch_status(lambda: [*look()], filtered=filtered)
    else:
        print_json([*look()]) if as_json else print_status(look(), filtered=filtered)


def results(
    names: AnyArms = None,
    group: Annotated[bool, typer.Option("--group", help="Mean and spread over seeds, and which setting wins.")] = False,
    sort: Annotated[str | None, typer.Option(metavar="METRIC", help="The best values of this metric first.")] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Take that metric's other end for the best.")] = False,
    metrics: Annotated[
        list[str] | None, typer.Option("--metric", metavar="METRIC", help="A column of the table that is printed.")
    ] = None,
    states: States = None,
    tags: Tags = None,
    where: Where = None,
    archived: Archived = False,
    as_csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """Compare arms: one row for each, with its params and each metric's last value.

    Example: trainonce results wsd --group --sort accuracy
    """
    from orchestrator.cli.output.results import print_groups, print_results
    from orchestrator.schemas.filters import ResultQuery
    from orchestrator.schemas.spreadsheets import groups_as_csv, results_as_csv

    query = ResultQuery(**selection(states, tags, where, archived), sort=sort and sort[:500], reverse=reverse)
    backend = connect_to_look()
    rows: list[Any] = backend.result_groups(names or [], query) if group else backend.results(names or [], query)
    if as_json:
        print_json(rows)
    elif as_csv:
        sys.stdout.writelines((groups_as_csv if group else results_as_csv)(rows))
    else:
        (print_groups if group else print_results)(rows, metrics or [])


def show(name: OneArm, as_json: AsJson = False) -> None:
    """Show an arm's attempts, allocations, checkpoints and warnings, and the cause of a failure.

    Example: trainonce show ablation/M1
    """
    from orchestrator.cli.output.arms import print_detail

    backend = connect_to_look()
    details = [backend.show(arm.campaign, arm.name) for arm in find(backend, [name])]
    if as_json:
        print_json(details[0] if len(details) == 1 else details)
        return
    for index, detail in enumerate(details):
        print(end="\n" if index else "")
        print_detail(detail)


def events(name: OneArm, as_json: AsJson = False) -> None:
    """Tell what happened to an arm, in order.

    Example: trainonce events ablation/M1
    """
    from orchestrator.cli.output.arms import print_events
    from orchestrator.schemas.paging import every

    backend = connect()
    found = [event for arm in find(backend, [name]) for event in every(partial(backend.events, arm.campaign, arm.name))]
    (print_json if as_json else print_events)(sorted(found, key=lambda event: event.time))


def updates(
    names: Arms,
    redone: Annotated[bool, typer.Option("--redone", help="Also those that were lost or trained again.")] = False,
    attempt: Attempt = None,
    points: Annotated[
        int | None, typer.Option(min=2, max=10_000, help="Only about this many for each metric, spikes kept.")
    ] = None,
    as_csv: AsCsv = False,
    as_json: AsJson = False,
) -> None:
    """List arms' updates with their metrics, each update once. With several arms, each row names its own.

    Example: trainonce updates ablation/M1 --json
    """
    from orchestrator.cli.output.arms import print_updates
    from orchestrator.schemas.filters import UpdateQuery
    from orchestrator.schemas.spreadsheets import updates_as_csv

    backend = connect()
    arms, which = find(backend, names), UpdateQuery(redone=redone, attempt=attempt, points=points)
    several = len(names) > 1 or len(arms) > 1
    rows = updates_of(backend, arms, which, with_arm=several)
    if as_csv:
        metrics = sorted({name for row in rows for name in row.metrics})
        sys.stdout.writelines(updates_as_csv(metrics, rows, with_arm=several))
    else:
        (print_json if as_json else print_updates)(rows)


def logs(
    name: OneArm,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the arm ends.")] = False,
    tail: Annotated[int | None, typer.Option(min=0, max=10**9, help="Start this many lines from the end.")] = None,
    rank: Annotated[int, typer.Option(min=0, max=10**6, help="The node, or with `launch: rank` the rank.")] = 0,
    attempt: Attempt = None,
    allocation: Annotated[int | None, typer.Option(min=1, max=10**9, help="Only this allocation.")] = None,
    evaluation: Annotated[
        int | None, typer.Option(metavar="UPDATE", min=1, max=10**15, help="That of this update's evaluation.")
    ] = None,
    supervisor: Annotated[bool, typer.Option("--supervisor", help="The supervisor's and Slurm's own log.")] = False,
    gate: Annotated[bool, typer.Option("--gate", help="The gate's report. --rank is then a node.")] = False,
) -> None:
    """Print an arm's output across all its jobs, without control sequences other than colours.

    Example: trainonce logs ablation/M1 -f --tail 20
    """
    from orchestrator.schemas.filters import LogQuery

    backend = connect()
    arm = find_one(backend, name)
    query = LogQuery(tail=tail, rank=rank, attempt=attempt, allocation=allocation, supervisor=supervisor, gate=gate)
    query.evaluation, shown = evaluation, None
    for piece in read_log(backend, arm, query, follow=follow):
        if piece.text and piece.allocation != shown:
            shown = piece.allocation
            print(f"--- allocation {shown}, job {piece.job_id} ---", file=sys.stderr, flush=True)
        print(log_text(piece.text, colours=sys.stdout.isatty()), end="", flush=True)
    if shown is None and tail != 0:
        print(f"{arm.full_name} has no output here. See `trainonce show`, or add --supervisor.", file=sys.stderr)


def wait(
    names: Arms,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="Give up after this long.")] = None,
    as_json: AsJson = False,
) -> None:
    """Wait until arms and their evaluations have ended. Exit 0 if all are completed, and 1 otherwise.

    Example: trainonce wait ablation --timeout 2h
    """
    from orchestrator.cli.output.arms import print_status
    from orchestrator.cli.output.progress import wait_for

    seconds = float("inf") if timeout is None else duration("--timeout", timeout)
    arms = wait_for(connect(), names, seconds)
    (print_json if as_json else print_status)(arms)
    if any(arm.state != "completed" for arm in arms):
        raise typer.Exit(1)
