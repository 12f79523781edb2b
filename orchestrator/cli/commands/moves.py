"""The verbs that move an arm: into an interactive job, or to another installation."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.commands.clusters import run_on
from orchestrator.cli.options import Arms, AsJson, Duplicate, OneArm
from orchestrator.cli.output.text import print_json, printable
from orchestrator.errors import BadInputError
from orchestrator.sdk.connection import connect, find_one, find_to_move, fleet_of, mover_of, user_name

if TYPE_CHECKING:
    from orchestrator.schemas.views import Moved

Now = Annotated[bool, typer.Option("--now", help="Do not wait for a save.")]
NotSecret = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Do not withhold this variable.")]
Prefixes = Annotated[
    list[str] | None, typer.Option("--map", metavar="OLD=NEW", help="Rewrite a path prefix, also inside text inputs.")
]
CheckPaths = Annotated[
    bool, typer.Option("--check-paths", help="Refuse unless each path rewritten in an input exists.")
]
Hold = Annotated[bool, typer.Option("--hold", help="Record the arm, and queue it at `resume`.")]
OtherRanks = Annotated[
    str | None, typer.Option(metavar="REASON", help="Go on with another number of ranks, at the same global batch.")
]


def join(
    name: OneArm,
    gpus: Annotated[
        str | None, typer.Option(metavar="LIST", help="Which of the job's GPUs, on each node: 0,1.")
    ] = None,
    job: Annotated[
        str | None, typer.Option(metavar="ID", help="The interactive job. By default, the one that this shell is in.")
    ] = None,
) -> None:
    """Train inside an interactive Slurm job that you hold. Ctrl-C saves, and batch jobs take over.

    Example: trainonce join ablation/M1 --gpus 2,3
    """
    from orchestrator.cli.terminal import run_join

    backend = connect()
    arm = find_one(backend, name)
    if arm.cluster not in (None, "local"):
        if job is None:
            raise BadInputError(f"{arm.full_name} is on {arm.cluster}. Name your interactive job there with --job ID.")
        words = ["join", f"--job={job}", *([f"--gpus={gpus}"] if gpus else []), "--", arm.full_name]
        raise typer.Exit(run_on(fleet_of(backend).roster.named(arm.cluster), words))
    raise typer.Exit(run_join(backend, arm, job, gpus, user_name()))


def move(
    names: Arms,
    to: Annotated[str, typer.Option(metavar="CLUSTER", help="Where it goes on. Its old cluster calls a cut move off.")],
    now: Now = False,
    prefixes: Prefixes = None,
    check_paths: CheckPaths = False,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as resources, for that cluster.")
    ] = None,
    inputs_up_to: Annotated[
        str, typer.Option(metavar="SIZE", help="A larger input is not copied, and must be there already.")
    ] = "512M",
    not_secret: NotSecret = None,
    hold: Hold = False,
    accept: OtherRanks = None,
    duplicate: Duplicate = None,
    as_json: AsJson = False,
) -> None:
    """Carry arms on to another cluster, in mid-training. They pause only for their newest checkpoint.

    If it is interrupted, run it again.

    Example: trainonce move ablation/M1 --to leo
    """
    from orchestrator.cli.output.progress import steps
    from orchestrator.schemas.bodies import MoveBody

    fleet, moved = mover_of(connect()), []
    paths = {"map": prefixes or [], "check_paths": check_paths, "inputs_up_to": inputs_up_to[:20]}
    reasons = {"accept": accept, "duplicate": duplicate, "not_secret": not_secret or []}
    body = MoveBody.model_validate(
        {"to": to[:100], "now": now, "set": assignments or [], "hold": hold, **paths, **reasons}
    )
    for arm in find_to_move(fleet, names):
        with steps() as progress:
            moved.append(done := fleet.move(arm.campaign, arm.name, body, progress))
        if not as_json:
            _say(_describe(done, to), *done.notes, f"It is {done.arm.state}. {done.arm.reason}")
    if as_json:
        print_json(moved)
    if any(each.changed and each.arm.state == "failed" for each in moved):
        raise typer.Exit(1)


def _describe(done: "Moved", to: str) -> str:
    from orchestrator.model.fields import format_duration, format_size

    if not done.pause:
        return f"{done.arm.full_name} {'stays' if done.changed else 'is'} on {to}{'' if done.changed else ' already'}."
    at = f" at update {done.checkpoints[0]}" if done.checkpoints else ""
    return (
        f"{done.arm.full_name} was moved from {done.source} to {to}{at}. {format_size(done.copied_ahead)} went ahead, "
        f"and {format_size(done.copied_in_the_pause)} in a pause of {format_duration(max(1, round(done.pause)))}."
    )


def handoff(
    name: OneArm,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the bundle.")],
    to: Annotated[
        str | None,
        typer.Option(metavar="INSTALLATION", help="Required: what `installation` prints there, or `anyone`."),
    ] = None,
    now: Now = False,
    inputs_up_to: Annotated[
        str, typer.Option(metavar="SIZE", help="A larger input goes by its digest alone.")
    ] = "512M",
    not_secret: NotSecret = None,
    as_json: AsJson = False,
) -> None:
    """Stop an arm for good here, and write a folder from which another installation carries it on.

    If it is interrupted, run it again.

    Example: trainonce handoff ablation/M1 --out /scratch/me/M1-bundle --to anyone
    """
    from orchestrator.cli.output.progress import steps
    from orchestrator.model.fields import format_size
    from orchestrator.schemas.bodies import HandoffBody

    backend = connect()
    arm = find_one(backend, name)
    body = HandoffBody(
        out=os.path.abspath(out), to=to, now=now, inputs_up_to=inputs_up_to[:20], not_secret=not_secret or []
    )
    with steps() as progress:
        done = backend.handoff(arm.campaign, arm.name, body, progress)
    if as_json:
        print_json(done)
        return
    holds = (
        f"checkpoint{'s' * (len(done.checkpoints) > 1)} {' and '.join(map(str, done.checkpoints))}"
        if done.checkpoints
        else "no checkpoint yet"
    )
    withheld = (
        [f"Withheld as secrets, to be exported again there: {', '.join(done.withheld)}."] if done.withheld else []
    )
    _say(
        f"{arm.full_name} is handed off{'' if done.changed else ' already'}. {done.out} has {holds}, "
        f"in {format_size(done.size)}.",
        *done.notes,
        *withheld,
    )
    _say(f"\nCopy the folder to {done.to or 'the other cluster'}, and run there:", done.next_command)


def adopt(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A bundle that `handoff` made.")],
    prefixes: Prefixes = None,
    check_paths: CheckPaths = False,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as cluster, root or resources.")
    ] = None,
    hold: Hold = False,
    accept: OtherRanks = None,
    duplicate: Duplicate = None,
    as_json: AsJson = False,
) -> None:
    """Verify a bundle, and carry its arm on here with its whole history.

    Example: trainonce adopt M1-bundle --map /old/images=/data/images --check-paths --set root=/scratch/me/runs
    """
    from orchestrator.cli.output.progress import steps
    from orchestrator.schemas.bodies import AdoptBody

    here = Path.cwd()
    body = AdoptBody(
        bundle=os.path.abspath(folder),
        map=prefixes or [],
        check_paths=check_paths,
        set=assignments or [],
        set_dir=str(here),
        hold=hold,
        accept=accept,
        duplicate=duplicate,
    )
    with steps() as progress:
        done = connect().adopt(body, progress)
    arm, quoted = done.arm, shlex.quote(done.arm.full_name)
    if as_json:
        print_json(done)
    elif done.changed:
        at = f" at update {done.checkpoints[0]}" if done.checkpoints else ""
        _say(f"{arm.full_name} was adopted{at}, in {done.directory}.", *done.notes, f"It is {arm.state}. {arm.reason}")
        verbs = {
            "held": [f"resume {quoted}"],
            "failed": [f"amend {quoted} --set KEY=VALUE", f"resume {quoted}"],
            "completed": [f"show {quoted}"],
        }
        _say("\nNext:", *(f"trainonce {step}" for step in verbs.get(arm.state, [f"wait {quoted}"])))
    else:
        _say(
            f"{arm.full_name} has been adopted here already, so nothing was changed.",
            *done.notes,
            f"It is {arm.state}. {arm.reason}",
        )
    if done.changed and arm.state == "failed":
        raise typer.Exit(1)


def reclaim(
    name: OneArm,
    force: Annotated[str, typer.Option(metavar="REASON", help="Why no other side will train it. It goes on record.")],
    as_json: AsJson = False,
) -> None:
    """Take back an arm that was handed off, when its bundle is lost or unused. It goes on as before.

    Example: trainonce reclaim ablation/M1 --force "the bundle was never copied"
    """
    from orchestrator.cli.output.arms import print_change
    from orchestrator.schemas.bodies import ReclaimBody

    backend = connect()
    arm = find_one(backend, name)
    (print_json if as_json else print_change)(backend.reclaim(arm.campaign, arm.name, ReclaimBody(force=force)))


def installation(as_json: AsJson = False) -> None:
    """Print this installation's name, for `handoff --to` on the other side.

    Example: trainonce installation
    """
    view = connect().installation()
    print_json(view) if as_json else print(view.name)


def _say(first: str, *more: str) -> None:
    print(printable("\n  ".join([first, *more])))
