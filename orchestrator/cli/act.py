"""The verbs that change something."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.common import Arms, AsJson, OneArm, connect, find, find_one, print_json
from orchestrator.cli.text import printable
from orchestrator.errors import BadInputError

if TYPE_CHECKING:
    from orchestrator.schemas.backend import Backend
    from orchestrator.schemas.views import ArmSummary, Change

Duplicate = Annotated[str | None, typer.Option(metavar="REASON", help="Allow a twin of an existing arm, on record.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="On a terminal, do not ask first.")]


def submit(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The campaign file.")],
    arms: Annotated[list[str] | None, typer.Argument(metavar="ARM", help="Only these arms.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a key in every arm.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan and the job script only.")] = False,
    hold: Annotated[bool, typer.Option("--hold", help="Record the arms, and queue them at `resume`.")] = False,
    start_from: Annotated[
        str | None,
        typer.Option("--from", metavar="DIR", help="Continue the checkpoints there. It may hold placeholders."),
    ] = None,
    duplicate: Duplicate = None,
    amend: Annotated[bool, typer.Option("--amend", help="Apply the settings that differ from the record.")] = False,
    accept: Annotated[
        str | None,
        typer.Option(metavar="REASON", help="Take today's file and code, and go on from the checkpoint, on record."),
    ] = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Begin from zero where the code or the science differs.")
    ] = False,
    yes: Yes = False,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Only try, in a scratch folder, whether the script resumes exactly.")
    ] = False,
    updates: Annotated[
        int, typer.Option("--rehearse-updates", min=2, max=10**6, help="How many before the stop, and again after it.")
    ] = 4,
    as_json: AsJson = False,
) -> None:
    """Record a campaign's arms and queue those that are new. After an edit, submit it again.

    Example: trainonce submit campaign.yaml --set resources.time=12h
    """
    from orchestrator.cli.progress import steps
    from orchestrator.cli.render_plan import print_actions, print_plan, print_rehearsals
    from orchestrator.schemas.bodies import CampaignBody, RehearseBody, SubmitBody
    from orchestrator.spec.parsing.documents import read_text

    path = file.absolute()
    body = SubmitBody(
        spec=read_text(path),
        base_dir=str(path.parent),
        file=str(path),
        arms=arms or [],
        set=overrides or [],
        set_dir=str(Path.cwd()),
        hold=hold,
        start_from=start_from,
        duplicate=duplicate,
        amend=amend,
        accept=accept,
        restart=restart,
        dry_run=dry_run,
    )
    if rehearse:
        if dry_run or hold or amend or restart or (start_from, accept) != (None, None):
            raise BadInputError(
                "--rehearse goes with none of --dry-run, --hold, --from, --amend, --accept and --restart. "
                "Leave them out."
            )
        with steps() as progress:
            reports = connect().rehearse(
                RehearseBody(**body.model_dump(include=set(CampaignBody.model_fields)), updates=updates), progress
            )
        (print_json if as_json else print_rehearsals)(reports)
        raise typer.Exit(any(report.verdict != "exact" for report in reports))
    if (restart or accept is not None) and not dry_run and _asks(yes):
        plan = connect().submit(body.model_copy(update={"dry_run": True}))
        if revised := [arm.name for arm in plan.arms if arm.action]:
            with redirect_stdout(sys.stderr):
                print_actions(plan)
            question = "Train {} again from zero?" if restart else "Go on with these changes in {}?"
            typer.confirm(printable(question.format(", ".join(revised))), abort=True, err=True)
        body.confirm = plan.fingerprint
    plan = connect().submit(body)
    (print_json if as_json else print_plan)(plan)
    if any(
        (arm.new or arm.action in ("accept", "restart")) and not dry_run and arm.state == "failed" for arm in plan.arms
    ):
        raise typer.Exit(1)


def cancel(
    names: Arms,
    now: Annotated[bool, typer.Option("--now", help="Do not wait for a save.")] = False,
    as_json: AsJson = False,
) -> None:
    """Save and stop, and remove the standby.

    Example: trainonce cancel ablation/M1
    """
    _change(names, as_json, lambda backend, arm: backend.cancel(arm.campaign, arm.name, now))


def resume(names: Arms, as_json: AsJson = False) -> None:
    """Carry on a held, cancelled or failed arm from its newest valid checkpoint.

    Example: trainonce resume ablation/M1
    """
    changes = _change(names, as_json, lambda backend, arm: backend.resume(arm.campaign, arm.name))
    if any(change.arm.state == "failed" for change in changes):
        raise typer.Exit(1)


def amend(
    names: Arms,
    assignments: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="What to change.")] = None,
    accept: Annotated[
        str | None, typer.Option(metavar="REASON", help="Take today's code, and allow a change of science, on record.")
    ] = None,
    duplicate: Duplicate = None,
    yes: Yes = False,
    as_json: AsJson = False,
) -> None:
    """Change an arm, and keep its checkpoints. A completed arm goes on if `until` rises.

    Example: trainonce amend ablation/M1 --set resources.memory=768G --set until=7704
    """
    from orchestrator.schemas.bodies import AmendBody

    body = AmendBody(set=assignments or [], set_dir=str(Path.cwd()), accept=accept, duplicate=duplicate)
    if accept is not None and _asks(yes):
        dry = body.model_copy(update={"dry_run": True})
        _confirm(
            names, "Go on with these changes in {}?", lambda backend, arm: backend.amend(arm.campaign, arm.name, dry)
        )
    _change(names, as_json, lambda backend, arm: backend.amend(arm.campaign, arm.name, body))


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
    if _asks(yes):
        dry = body.model_copy(update={"dry_run": True})
        _confirm(names, "Train {} again from zero?", lambda backend, arm: backend.restart(arm.campaign, arm.name, dry))
    _change(names, as_json, lambda backend, arm: backend.restart(arm.campaign, arm.name, body))


def reseal(
    name: OneArm,
    accept: Annotated[str, typer.Option(metavar="REASON", help="Why the checkpoint was edited. It goes on record.")],
    update: Annotated[
        int | None, typer.Option(min=1, max=10**15, help="This checkpoint. By default, the newest.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Accept a deliberate edit of the files in a checkpoint, and seal it again.

    Example: trainonce reseal ablation/M1 --accept "the manifest has new paths"
    """
    from orchestrator.cli.render import print_change
    from orchestrator.schemas.bodies import ResealBody

    backend = connect()
    arm = find_one(backend, name)
    change = backend.reseal(arm.campaign, arm.name, ResealBody(accept=accept, update=update))
    (print_json if as_json else print_change)(change)


def export(
    names: Arms,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder. Several arms each get one in it.")],
    update: Annotated[
        int | None, typer.Option(min=1, max=10**15, help="This checkpoint. By default, the newest valid one.")
    ] = None,
    item: Annotated[
        str | None, typer.Option(metavar="NAME", help="The part of the checkpoint that holds the weights.")
    ] = None,
    mixed: Annotated[bool, typer.Option("--mixed", help="Allow the arms to be at different updates.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write weights for serving, with a record of where they came from.

    Example: trainonce export ablation/M1 --out models/M1
    """
    from orchestrator.cli.progress import working
    from orchestrator.cli.render import print_exports
    from orchestrator.schemas.bodies import ExportBody

    body = ExportBody(names=names, out=os.path.abspath(out), update=update, item=item, mixed=mixed)
    with working("Verifying and exporting"):
        exported = connect().export(body)
    (print_json if as_json else print_exports)(exported)


def _asks(yes: bool) -> bool:
    return not yes and sys.stdin.isatty()


def _confirm(names: list[str], question: str, try_out: Callable[["Backend", "ArmSummary"], "Change"]) -> None:
    """Show what would change, and end the command unless the user agrees."""
    backend = connect()
    changes = [change for arm in find(backend, names) if (change := try_out(backend, arm)).changed]
    for change in changes:
        lines = [f"{change.arm.full_name} would be: {change.message}", *change.notes]
        print(printable("\n  ".join(lines)), file=sys.stderr)
    if listed := ", ".join(f"{change.arm.full_name} (at update {change.arm.update})" for change in changes):
        typer.confirm(printable(question.format(listed)), abort=True, err=True)


def _change(names: list[str], as_json: bool, act: Callable[["Backend", "ArmSummary"], "Change"]) -> list["Change"]:
    from orchestrator.cli.render import print_change

    backend = connect()
    changes = []
    for arm in find(backend, names):
        changes.append(act(backend, arm))
        if not as_json:
            print_change(changes[-1])
    if as_json:
        print_json(changes)
    return changes
