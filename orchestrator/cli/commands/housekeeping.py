"""The verbs that label arms, tidy them away, and find and free space."""

import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.commands.control import change_each
from orchestrator.cli.options import AnyArms, Arms, AsJson, OneArm, SomeArms
from orchestrator.cli.output.text import print_json, printable
from orchestrator.errors import BadInputError
from orchestrator.sdk.connection import connect, find_one

if TYPE_CHECKING:
    from orchestrator.schemas.bodies import LabelBody

Sure = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")]


def tag(
    name: SomeArms,
    tags: Annotated[list[str], typer.Argument(metavar="TAG", help="Words with no space or comma.")],
    remove: Annotated[bool, typer.Option("--remove", help="Take these tags off.")] = False,
    as_json: AsJson = False,
) -> None:
    """Label arms, for `status --tag` and `results --tag`.

    Example: trainonce tag wsd/cooldown paper
    """
    from orchestrator.schemas.bodies import LabelBody

    _label([name], LabelBody(remove=tags) if remove else LabelBody(add=tags), as_json)


def note(
    name: SomeArms,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="It replaces the note. An empty one removes it.")],
    as_json: AsJson = False,
) -> None:
    """Write a remark that `show` prints.

    Example: trainonce note wsd/trunk-lr=3e-4-s1 "diverges without warm-up"
    """
    from orchestrator.schemas.bodies import LabelBody

    _label([name], LabelBody(note=text), as_json)


def archive(
    names: Arms, undo: Annotated[bool, typer.Option("--undo", help="Put them back.")] = False, as_json: AsJson = False
) -> None:
    """Take arms that have ended out of lists and of what needs attention. They keep their files, and count as twins.

    Example: trainonce archive wsd/trunk-lr=3e-4-s1
    """
    from orchestrator.schemas.bodies import LabelBody

    _label(names, LabelBody(archived=not undo), as_json)


def rename(
    name: OneArm,
    new_name: Annotated[str, typer.Argument(metavar="NAME", help="Its new name, in the same campaign.")],
    as_json: AsJson = False,
) -> None:
    """Give an arm that has no job another name, and its directory with it.

    Example: trainonce rename wsd/test2 baseline
    """
    from orchestrator.cli.output.arms import print_change
    from orchestrator.schemas.bodies import RenameBody

    backend = connect()
    arm = find_one(backend, name)
    (print_json if as_json else print_change)(backend.rename(arm.campaign, arm.name, RenameBody(name=new_name)))


def delete(names: Arms, yes: Sure = False, dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Remove arms that have no job, with their files and records, and free their names and their science.

    If it is interrupted, run it again.

    Example: trainonce delete wsd/mistake
    """
    from orchestrator.cli.output.space import print_deletions
    from orchestrator.schemas.bodies import DeleteBody

    backend = connect()
    if dry_run or not yes:
        planned = backend.delete(DeleteBody(names=names, dry_run=True))
        with redirect_stdout(sys.stdout if dry_run else sys.stderr):
            print_json(planned) if as_json and dry_run else print_deletions(planned, done=False)
        if dry_run:
            return
        _confirm("Delete them for good?")
        names = [f"{each.campaign}/{each.name}" for each in planned]
    deleted = backend.delete(DeleteBody(names=names))
    print_json(deleted) if as_json else print_deletions(deleted, done=True)


def du(names: AnyArms = None, as_json: AsJson = False) -> None:
    """Show the space that arms take, by kind, the largest first.

    Example: trainonce du wsd
    """
    from orchestrator.cli.output.space import print_usage

    (print_json if as_json else print_usage)(connect().disk_usage(names or []))


def clean(names: AnyArms = None, yes: Sure = False, dry_run: DryRun = False, as_json: AsJson = False) -> None:
    """Free what nothing needs: what was set aside or cut short, and the spare checkpoints of finished attempts.

    If it is interrupted, run it again.

    Example: trainonce clean wsd
    """
    from orchestrator.cli.output.space import print_freed
    from orchestrator.schemas.bodies import CleanBody

    backend, body = connect(), CleanBody(names=names or [])
    if dry_run or not yes:
        planned = backend.clean(body.model_copy(update={"dry_run": True}))
        over = dry_run or not planned
        with redirect_stdout(sys.stdout if over else sys.stderr):
            print_json(planned) if as_json and over else print_freed(planned, done=False)
        if over:
            return
        _confirm("Delete that for good?")
        body.only = [each.path for each in planned]
    freed = backend.clean(body)
    print_json(freed) if as_json else print_freed(freed, done=True, in_full=yes)


def _confirm(question: str) -> None:
    """Also where there is no terminal: a script that has not said --yes deletes nothing."""
    try:
        agreed = typer.confirm(printable(question), err=True)
    except typer.Abort:
        raise BadInputError("\nNo answer came, so nothing was deleted. To go ahead unasked, add --yes.") from None
    if not agreed:
        raise typer.Abort


def _label(names: list[str], body: "LabelBody", as_json: bool) -> None:
    change_each(
        names,
        as_json,
        lambda backend, arm: backend.label(arm.campaign, arm.name, body),
        archived=body.archived is False,
        briefly=True,
    )
