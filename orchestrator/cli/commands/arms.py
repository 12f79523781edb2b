"""The verbs that look at arms."""

import sys
import time
from functools import partial
from typing import Annotated

import typer

from orchestrator.cli.connection import connect, connect_to_look, find, find_one
from orchestrator.cli.options import AnyArms, Arms, AsJson, OneArm, duration
from orchestrator.cli.output.text import log_text, print_json

FOLLOW_INTERVAL = 0.5
Attempt = Annotated[int | None, typer.Option(min=1, max=10**9, help="An earlier attempt. By default, the newest.")]


def status(names: AnyArms = None, as_json: AsJson = False) -> None:
    """List arms with their state and progress.

    Example: trainonce status ablation
    """
    from orchestrator.cli.output.arms import print_status

    (print_json if as_json else print_status)(find(connect_to_look(), names or []))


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
    from orchestrator.schemas.backend import every

    backend = connect()
    found = [event for arm in find(backend, [name]) for event in every(partial(backend.events, arm.campaign, arm.name))]
    (print_json if as_json else print_events)(sorted(found, key=lambda event: event.time))


def updates(
    name: OneArm,
    redone: Annotated[bool, typer.Option("--redone", help="Also those that were lost or trained again.")] = False,
    attempt: Attempt = None,
    points: Annotated[
        int | None, typer.Option(min=2, max=10_000, help="Only about this many for each metric, spikes kept.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: AsJson = False,
) -> None:
    """List an arm's updates with their metrics, each update once.

    Example: trainonce updates ablation/M1 --json
    """
    from orchestrator.cli.output.arms import print_updates
    from orchestrator.schemas.backend import every
    from orchestrator.schemas.bodies import UpdateQuery
    from orchestrator.schemas.views import updates_as_csv

    backend = connect()
    arm, which = find_one(backend, name), UpdateQuery(redone=redone, attempt=attempt, points=points)
    rows = list(every(partial(backend.updates, arm.campaign, arm.name, which)))
    if as_csv:
        sys.stdout.writelines(updates_as_csv(sorted({name for row in rows for name in row.metrics}), rows))
    else:
        (print_json if as_json else print_updates)(rows)


def logs(
    name: OneArm,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the arm ends.")] = False,
    tail: Annotated[int | None, typer.Option(min=0, max=10**9, help="Start this many lines from the end.")] = None,
    rank: Annotated[int, typer.Option(min=0, max=10**6, help="The node, or with `launch: rank` the rank.")] = 0,
    attempt: Attempt = None,
    allocation: Annotated[int | None, typer.Option(min=1, max=10**9, help="Only this allocation.")] = None,
    supervisor: Annotated[bool, typer.Option("--supervisor", help="The supervisor's and Slurm's own log.")] = False,
    gate: Annotated[bool, typer.Option("--gate", help="The gate's report. --rank is then a node.")] = False,
) -> None:
    """Print an arm's output across all its jobs, without control sequences other than colours.

    Example: trainonce logs ablation/M1 -f --tail 20
    """
    from orchestrator.schemas.bodies import LogQuery

    backend = connect()
    arm = find_one(backend, name)
    query = LogQuery(tail=tail, rank=rank, attempt=attempt, allocation=allocation, supervisor=supervisor, gate=gate)
    shown = None
    while True:
        piece = backend.logs(arm.campaign, arm.name, query)
        query.cursor = piece.cursor
        if piece.text and piece.allocation != shown:
            shown = piece.allocation
            print(f"--- allocation {shown}, job {piece.job_id} ---", file=sys.stderr, flush=True)
        print(log_text(piece.text, colours=sys.stdout.isatty()), end="", flush=True)
        if piece.ended or not (piece.more or follow):
            break
        if not piece.more:
            time.sleep(FOLLOW_INTERVAL)
    if shown is None and tail != 0:
        print(f"{arm.full_name} has no output here. See `trainonce show`, or add --supervisor.", file=sys.stderr)


def wait(
    names: Arms,
    timeout: Annotated[str | None, typer.Option(metavar="DURATION", help="Give up after this long.")] = None,
    as_json: AsJson = False,
) -> None:
    """Wait until arms have ended. Exit 0 if all are completed, and 1 otherwise.

    Example: trainonce wait ablation --timeout 2h
    """
    from orchestrator.cli.output.arms import print_status
    from orchestrator.cli.output.progress import wait_for

    seconds = float("inf") if timeout is None else duration("--timeout", timeout)
    arms = wait_for(connect(), names, seconds)
    (print_json if as_json else print_status)(arms)
    if any(arm.state != "completed" for arm in arms):
        raise typer.Exit(1)
