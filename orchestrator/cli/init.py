"""The verbs that help to write a campaign file."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.text import printable
from orchestrator.errors import BadInputError, ConflictError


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
