"""The verbs for checkpoints. `verify` needs no database."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli.options import Arms, AsJson, OneArm
from orchestrator.cli.output.text import print_json, printable
from orchestrator.errors import BadInputError
from orchestrator.sdk.connection import connect, find_one

if TYPE_CHECKING:
    from orchestrator.checkpoints.inspection import Report


_FIELDS = ("update", "layout", "status", "problems", "warnings")


def verify(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A checkpoint, or a folder that holds some.")],
    quick: Annotated[bool, typer.Option("--quick", help="Read only headers and directories.")] = False,
    world_size: Annotated[int | None, typer.Option(min=1, max=10**6, help="How many ranks trained.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdicts as JSON.")] = False,
) -> None:
    """Tell whole checkpoints from torn ones. Exit 0 if one is valid, and 1 otherwise.

    Example: trainonce verify runs/M1/output
    """
    from orchestrator.checkpoints.discovery import age, find_checkpoints

    if not (path.is_dir() or path.is_file()):
        raise BadInputError(f"{path} is not a file or a folder. Name a checkpoint, or a folder that holds some.")
    reports = _judge_all(find_checkpoints(path.absolute()), world_size, quick)
    reports.sort(key=lambda report: age(report.path, report.update))
    latest = next((str(report.path) for report in reversed(reports) if report.status == "valid"), None)
    if as_json:
        listed = [{"path": str(each.path), **{name: getattr(each, name) for name in _FIELDS}} for each in reports]
        print(json.dumps({"latest": latest, "checkpoints": listed}, indent=2))
    else:
        _print_reports(path.absolute(), reports, latest, quick)
    if latest is None:
        raise typer.Exit(1)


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
    from orchestrator.cli.output.arms import print_change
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
    best: Annotated[bool, typer.Option("--best", help="The best checkpoint, by checkpoints.best.")] = False,
    item: Annotated[
        str | None, typer.Option(metavar="NAME", help="The part of the checkpoint that holds the weights.")
    ] = None,
    mixed: Annotated[bool, typer.Option("--mixed", help="Allow the arms to be at different updates.")] = False,
    on_cluster: Annotated[
        bool,
        typer.Option("--on-cluster", help="For an arm on a cluster with `ssh`: DIR is there, from / or a quoted ~."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Write weights for serving, with a record of where they came from.

    Example: trainonce export ablation/M1 --out models/M1
    """
    from orchestrator.cli.output.arms import print_exports
    from orchestrator.cli.output.progress import working
    from orchestrator.schemas.bodies import ExportBody

    folder = str(out) if on_cluster else os.path.abspath(out)
    body = ExportBody(names=names, out=folder, update=update, best=best, item=item, mixed=mixed, on_cluster=on_cluster)
    with working("Verifying and exporting") as progress:
        exported = connect(progress=progress).export(body)
    (print_json if as_json else print_exports)(exported)


def _judge_all(paths: Sequence[Path], world_size: int | None, quick: bool) -> list["Report"]:
    from orchestrator.checkpoints.inspection import judge

    if not sys.stderr.isatty():
        return [judge(path, world_size=world_size, quick=quick) for path in paths]
    from orchestrator.cli.output.progress import steps

    sizes, done, reports = [*map(_size, paths)], 0, list["Report"]()

    def advance(size: int) -> None:
        nonlocal done
        done += size
        show(paths[len(reports)].name, done, sum(sizes))

    with steps() as show:
        for index, path in enumerate(paths):
            done = sum(sizes[:index])
            advance(0)
            reports.append(judge(path, world_size=world_size, quick=quick, progress=advance))
    return reports


def _size(path: Path) -> int:
    from orchestrator.checkpoints.inspection import list_files

    with suppress(FileNotFoundError):  # which the verdict will tell
        return sum(list_files(path).values())
    return 0


def _print_reports(root: Path, reports: Sequence["Report"], latest: str | None, quick: bool) -> None:
    from orchestrator.cli.output.text import aligned

    if not reports:
        print(printable(f"No checkpoint was found in {root}. Name the checkpoint itself, or the folder around it."))
        return
    top = root.parent if reports[0].path == root else root
    rows = [(each.status, each.update, each.layout, os.path.relpath(each.path, top)) for each in reports]
    heading, *lines = aligned(("STATUS", "UPDATE", "LAYOUT", "PATH"), rows)
    print(heading)
    for row, report in zip(lines, reports, strict=True):
        print(row)
        for line in (*report.problems, *(f"warning: {each}" for each in report.warnings)):
            print(printable(f"  - {line}"))
    print(printable(f"\nLatest: {latest}" if latest else "\nNo checkpoint is valid."))
    if quick:
        print("Only headers and directories were read. Leave out --quick to read every byte.")
