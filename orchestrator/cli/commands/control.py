"""The verbs that stop an arm, carry it on, or change it."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import Arms, AsJson, Duplicate, OneArm, Yes, asks_first
from orchestrator.cli.output.text import print_json, printable
from orchestrator.sdk.connection import connect, find, find_one

if TYPE_CHECKING:
    from orchestrator.schemas.backend import Backend
    from orchestrator.schemas.views import ArmSummary, Change


def cancel(
    names: Arms,
    now: Annotated[bool, typer.Option("--now", help="Do not wait for a save.")] = False,
    as_json: AsJson = False,
) -> None:
    """Save and stop, and remove the standby.

    Example: trainonce cancel ablation/M1
    """
    change_each(names, as_json, lambda backend, arm: backend.cancel(arm.campaign, arm.name, now))


def resume(names: Arms, as_json: AsJson = False) -> None:
    """Carry on a held, cancelled or failed arm from its newest valid checkpoint, and run failed evaluations again.

    Example: trainonce resume ablation/M1
    """
    changes = change_each(names, as_json, lambda backend, arm: backend.resume(arm.campaign, arm.name))
    if any(change.arm.state == "failed" for change in changes):
        raise typer.Exit(1)


def amend(
    names: Arms,
    assignments: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="What to change.")] = None,
    accept: Annotated[
        str | None, typer.Option(metavar="REASON", help="Take today's code, and allow a change of science, on record.")
    ] = None,
    environment: Annotated[
        bool, typer.Option("--environment", help="Record this shell's variables and umask for its next jobs.")
    ] = False,
    duplicate: Duplicate = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Change an arm, and keep its checkpoints. A completed arm goes on if `until` rises.

    Example: trainonce amend ablation/M1 --set resources.memory=768G --set until=7704
    """
    from orchestrator.schemas.bodies import AmendBody

    body = AmendBody(
        set=assignments or [], set_dir=str(Path.cwd()), accept=accept, environment=environment, duplicate=duplicate
    )
    if accept is not None and asks_first(yes):
        dry = body.model_copy(update={"dry_run": True})
        _confirm(
            names, "Go on with these changes in {}?", lambda backend, arm: backend.amend(arm.campaign, arm.name, dry)
        )
    change_each(names, as_json, lambda backend, arm: backend.amend(arm.campaign, arm.name, body))


def restart(
    names: Arms,
    overrides: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="What to change.")] = None,
    duplicate: Duplicate = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Begin a new attempt from zero, with today's code and inputs. The old attempt is stopped and kept.

    Example: trainonce restart ablation/M1 --set params.lr=1e-4
    """
    from orchestrator.schemas.bodies import RestartBody

    body = RestartBody(set=overrides or [], set_dir=str(Path.cwd()), duplicate=duplicate)
    if asks_first(yes):
        dry = body.model_copy(update={"dry_run": True})
        _confirm(names, "Train {} again from zero?", lambda backend, arm: backend.restart(arm.campaign, arm.name, dry))
    change_each(names, as_json, lambda backend, arm: backend.restart(arm.campaign, arm.name, body))


def rollback(
    name: OneArm,
    to: Annotated[int, typer.Option(metavar="UPDATE", min=1, max=10**15, help="The checkpoint to go on from.")],
    assignments: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="What to change.")] = None,
    accept: Annotated[
        str | None, typer.Option(metavar="REASON", help="Take today's code, and allow a change of science, on record.")
    ] = None,
    skip: Annotated[
        str | None,
        typer.Option(metavar="FIRST-LAST", help="With the built-in trainer, leave out those updates' batches."),
    ] = None,
    duplicate: Duplicate = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Stop an arm, and go on from an earlier checkpoint. Later checkpoints and updates are set aside, not deleted.

    Example: trainonce rollback wsd/trunk-lr=3e-4-s1 --to 6000 --set params.lr=1e-4 --accept "loss spike"
    """
    from orchestrator.cli.output.arms import print_change
    from orchestrator.schemas.bodies import RollbackBody

    backend, changes = connect(), assignments or []
    arm, span = find_one(backend, name), skip and skip[:40]
    body = RollbackBody(to=to, set=changes, set_dir=str(Path.cwd()), accept=accept, skip=span, duplicate=duplicate)
    if asks_first(yes):
        dry = body.model_copy(update={"dry_run": True})
        _confirm([arm.full_name], "Roll {} back?", lambda backend, arm: backend.rollback(arm.campaign, arm.name, dry))
    (print_json if as_json else print_change)(backend.rollback(arm.campaign, arm.name, body))


def _confirm(names: list[str], question: str, try_out: Callable[["Backend", "ArmSummary"], "Change"]) -> None:
    """Show what would change, and end the command unless the user agrees."""
    backend = connect()
    changes = [change for arm in find(backend, names) if (change := try_out(backend, arm)).changed]
    for change in changes:
        lines = [f"{change.arm.full_name} would be: {change.message}", *change.notes]
        print(printable("\n  ".join(lines)), file=sys.stderr)
    if listed := ", ".join(f"{change.arm.full_name} (at update {change.arm.update})" for change in changes):
        typer.confirm(printable(question.format(listed)), abort=True, err=True)


def change_each(
    names: list[str],
    as_json: bool,
    act: Callable[["Backend", "ArmSummary"], "Change"],
    *,
    archived: bool = False,
    briefly: bool = False,
) -> list["Change"]:
    from orchestrator.cli.output.arms import print_change
    from orchestrator.schemas.filters import Selection

    backend = connect()
    changes = []
    for arm in find(backend, names, Selection(archived=archived)):
        changes.append(act(backend, arm))
        if not as_json:
            print_change(changes[-1], briefly=briefly)
    if as_json:
        print_json(changes)
    return changes
