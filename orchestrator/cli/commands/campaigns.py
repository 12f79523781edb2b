"""The verbs that take a campaign file, or help to write one."""

import json
import os
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.commands import installation
from orchestrator.cli.options import AsJson, Duplicate, Yes, asks_first, duration
from orchestrator.cli.output.text import print_json, printable
from orchestrator.errors import BadInputError, ConflictError
from orchestrator.sdk.connection import connect, connect_to_fleet
from trainonce.errors import TrainonceError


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
    from orchestrator.cli.output.plan import print_actions, print_plan, print_rehearsals
    from orchestrator.cli.output.progress import steps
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
    if (restart or accept is not None) and not dry_run and asks_first(yes):
        plan = connect().submit(body.model_copy(update={"dry_run": True}))
        if revised := [arm.name for arm in plan.arms if arm.action]:
            with redirect_stdout(sys.stderr):
                print_actions(plan)
            question = "Train {} again from zero?" if restart else "Go on with these changes in {}?"
            typer.confirm(printable(question.format(", ".join(revised))), abort=True, err=True)
        body.confirm = plan.fingerprint
    with steps(quietly=True) as progress:
        plan = connect(progress=progress).submit(body)
    (print_json if as_json else print_plan)(plan)
    offer = plan.wants_a_tick and not (dry_run or as_json or os.environ.get("TRAINONCE_URL")) and asks_first(yes)
    if offer and typer.confirm("Install the tick in your scrontab now?", default=True, err=True):
        try:
            installation.tick(install=True)
        except TrainonceError as error:  # the arms are queued all the same
            print(printable(str(error)), file=sys.stderr)
    if any(
        (arm.new or arm.action in ("accept", "restart")) and not dry_run and arm.state == "failed" for arm in plan.arms
    ):
        raise typer.Exit(1)


def init(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The campaign file to write.")] = Path("campaign.yaml"),
    script: Annotated[
        Path | None, typer.Option("--from-sbatch", metavar="SCRIPT", help="Convert this job script.")
    ] = None,
    launch_line: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The line of SCRIPT on which the training command starts.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the file's name and the findings.")] = False,
) -> None:
    """Write a campaign file to start from. It never overwrites one.

    With no job script, it is a short campaign for your train.py, or for a small script of its own if there is none.

    Example: trainonce init --from-sbatch job.sh
    """
    from orchestrator.importer.campaign_file import comment, start
    from orchestrator.importer.convert import convert

    if launch_line and not script:
        raise BadInputError("--launch-line names a line of a job script. Give the script with --from-sbatch.")
    if file.exists() or file.is_symlink():
        raise ConflictError(f"{file} exists already. Name another file, as in `trainonce init other.yaml`.")
    folder = file.resolve().parent
    if not folder.is_dir():
        raise BadInputError(f"There is no folder {file.parent} to write {file.name} in. Make it first.")
    others: dict[str, str] = {}
    if script:
        text, findings = convert(script, folder, launch_line)
    else:
        text, others, findings = start(folder)
        text = "".join(f"{line}\n" for finding in findings for line in comment(str(finding), "    ")) + text
    written = {**{file.parent / name: content for name, content in others.items()}, file: text}
    for path, content in written.items():
        with path.open("x", encoding="utf-8") as stream:
            stream.write(content)

    if as_json:
        report = {"file": str(file), "written": list(map(str, written)), "findings": list(map(asdict, findings))}
        print(json.dumps(report, indent=2))
        return
    name = shlex.quote(str(file))
    steps = {
        f"trainonce submit {name} --dry-run": "the plan and the job script",
        f"trainonce doctor {name}": "whether the cluster will run it",
        f"trainonce submit {name} --rehearse": "whether it resumes exactly",
        f"trainonce submit {name}": "train",
    }
    lines = [f"Wrote {' and '.join(map(str, written))}.", *([""] if findings else []), *map(str, findings), "", "Next:"]
    lines += [f"  {step:{max(map(len, steps))}}  # {why}" for step, why in steps.items()]
    print(printable("\n".join(lines)))


def schema() -> None:
    """Print the campaign file's JSON Schema, for an editor.

    Example: trainonce schema > campaign.schema.json
    """
    from orchestrator.spec.schema import campaign_schema

    print(json.dumps(campaign_schema(), indent=1))


def doctor(
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="A campaign file. By default campaign.yaml, if there is one.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Such as cluster=NAME.")
    ] = None,
    probe: Annotated[bool, typer.Option("--probe", help="Also run a short job, to see what the nodes see.")] = False,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long to wait for that job.")] = "15m",
    as_json: AsJson = False,
) -> None:
    """Check that a cluster can run a campaign's arms. Exit 1 if there is a problem.

    Example: trainonce doctor campaign.yaml --probe
    """
    from orchestrator.cli.output.plan import print_findings
    from orchestrator.cli.output.progress import steps
    from orchestrator.doctor.examination import examine
    from orchestrator.sdk.fleet.checking import examine_fleet
    from orchestrator.service.settings import InstallationSettings

    usual = Path("campaign.yaml")
    path = file or (usual if usual.exists() else None)
    settings, within = InstallationSettings.load(), max(duration("--timeout", timeout), 1.0) if probe else None
    with steps() as progress:
        if fleet := connect_to_fleet(settings):
            findings = examine_fleet(fleet.roster, path and path.absolute(), overrides or [], within, progress)
        else:
            findings = examine(settings, path and path.absolute(), overrides or [], within, progress)
    (print_json if as_json else print_findings)(findings)
    raise typer.Exit(any(each.status == "problem" for each in findings))
