"""From a job script to a campaign file."""

import os
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.importer import environment, flags, setup_lines
from orchestrator.importer.campaign_file import campaign_name, comment, shows_a_hook, write_yaml
from orchestrator.importer.findings import ImportFinding, ImportFindings
from orchestrator.importer.folders import Route, follow
from orchestrator.importer.header import Header, read_header
from orchestrator.importer.launch import LaunchLine, carry_inside, choose_launch, take_apart
from orchestrator.importer.pinning import pin
from orchestrator.importer.resources import JobShape, check_values, map_resources, read_shape
from orchestrator.importer.script import Script, Variables
from orchestrator.importer.shell import scan
from orchestrator.importer.sweep import INDEX, read_sweep
from orchestrator.model.resources import Resources
from orchestrator.spec.parsing.documents import read_utf8

_SHOWN = 8  # of a sweep's values, which are alike
_REMARKS = {
    "resources": "For each node, and `time` for each job. The jobs follow one another until the training ends.",
    "exports": "Set before `setup`, as the original job had them.",
    "setup": "The lines before the launch line. They run on every node, in every job.",
    "command": "{{output}} is the arm's own folder. Write {{params.NAME}} for what differs between arms.",
    "env": "Set after `setup`.",
    "grid": "One arm for each combination. Add a value and submit again, and only the new arms are queued.",
    "arms": "Each arm is trained once, and may override any key: `high: {params: {lr: 3e-4}}`.",
}


def convert(script: Path, folder: Path, launch_line: int | None = None) -> tuple[str, list[ImportFinding]]:
    """The text of a campaign file in `folder`. The script is taken to be submitted from the current folder."""
    findings = ImportFindings(str(script))
    text = _read(script, findings)
    header = read_header(text, findings)
    check_values(header, findings)
    shape = read_shape(header, findings)
    document: dict[str, Any] = {
        "campaign": campaign_name(header.value("job-name") or script.stem),
        "cluster": "slurm",
        "root": None,
        "code": None,
        "resources": map_resources(header, shape, findings),
    }
    start = setup_lines.shell_start(text.partition("\n")[0], findings)
    _convert_body(document, _read_body(text, header, shape, launch_line, findings), start, header, shape, folder)
    try:
        Resources.model_validate(document["resources"])
    except ValidationError as error:
        why = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise findings.refusal(None, f"Its options cannot be used: {why}.") from None
    found = findings.in_order()
    heading = comment(
        f"Imported from {script.name}, whose lines are meant below. Settle each `check` before you submit."
    )
    heading += ["#", *(line for finding in found for line in comment(str(finding), "    ")), ""]
    return write_yaml(heading, {key: value for key, value in document.items() if value}, _REMARKS), found


def _read(script: Path, findings: ImportFindings) -> str:
    text = read_utf8(script)
    if "\0" in text:
        raise findings.refusal(None, "This is not a text file in UTF-8. Name the job script, or save it as UTF-8.")
    if script.is_file() and script.read_bytes() != text.encode():
        findings.note(None, "The script has CRLF line ends or a byte order mark, which sbatch rejects. They are gone.")
    return text


def _read_body(text: str, header: Header, shape: JobShape, launch_line: int | None, findings: ImportFindings) -> Script:
    body = "\n".join([*text.split("\n")[header.length :], ""])  # so that a backslash at the very end is no word
    commands = scan(body, findings, header.length + 1)
    given = {
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), str(shape.nodes)),
        **{name: os.environ[name] for name in ("HOME", "USER") if name in os.environ},
        "SLURM_NTASKS": str(shape.nodes * shape.tasks),
        "SLURM_GPUS_ON_NODE": str(shape.gpus),
        "SLURM_SUBMIT_DIR": str(Path.cwd()),
        **_job_variables(header, shape, findings),
    }
    chosen = choose_launch(commands, Variables(commands, given, findings), launch_line, findings)
    return Script(body, header.length + 1, commands, chosen, given, findings)


def _job_variables(header: Header, shape: JobShape, findings: ImportFindings) -> dict[str, str]:
    return {"SLURM_JOB_NAME": Path(findings.file).name, **environment.slurm_variables(header, shape)}


def _route(script: Script, header: Header, shape: JobShape) -> Route:
    # Its findings are dropped: the line is taken apart again when its paths have been mended.
    launch = take_apart(script.launch, shape, script.variables, ImportFindings(script.findings.file))
    program = next((word for word in launch.words if re.search(r"\.(py|sh)\b", script.variables.in_full(word))), None)
    return follow(script, header.last("chdir"), launch.folder, program)


def _convert_body(
    document: dict[str, Any], original: Script, start: list[str], header: Header, shape: JobShape, folder: Path
) -> None:
    findings, route = original.findings, _route(original, header, shape)
    script, code = route.script, route.code
    files = environment.named_files(script, route.folder)
    sweep = read_sweep(header, "\n".join([script.body, *files.values()]), findings)
    launch = take_apart(script.launch, shape, script.variables, findings)
    text = sweep.lift(flags.literally(" ".join(launch.words)), script)
    rewritten = flags.rewrite(text, launch, shape.nodes, script.variables, findings)
    for value in sweep.values[:_SHOWN]:
        flags.report_hidden(value, "`params`", launch.line, findings)
    passed = environment.exported(list(filter(None, [header.last("export")])), findings)
    stepped = environment.exported(launch.exported, findings)

    # The container is started in the command's folder, as it was: it binds that, and may name its image from there.
    wrap = launch.wrap and route.cds + launch.wrap
    command = rewritten.command if wrap else flags.literally(route.cds) + rewritten.command
    sweep_env, arms = sweep.keys(command, script, "\n".join([wrap or "", *files.values()]))
    provided = {*passed, *stepped, *sweep_env, *sweep.variables, *([INDEX] if sweep.indices else []), "LAUNCH_FOLDER"}
    environment.report_unset(f"{wrap or ''} {command}", script, header, {*provided, "CODE_COPY"})
    environment.report_variables(command, script)
    environment.report_files(files, code, route.folder, launch.line, findings)
    setup_lines.report_ending(script.commands, script.launch, findings)

    pinned = pin(script, [command, wrap or ""], launch.spelled, shape.nodes, launch.tasks)
    (command, wrap), carried = pinned.texts, list[str]()
    if wrap:
        command, carried = carry_inside(command, wrap, launch.line, script.variables, findings)
    kept = setup_lines.keep_setup(pinned.script, shape.nodes)
    before, after = [*pinned.before_setup, *route.before_setup], [*route.after_setup, *pinned.after_setup, *carried]

    _add_step(document["resources"], launch, rewritten.ranks, header, shape, findings)
    # Ours say one task for each node, which would spoil a sum such as a batch size for each rank.
    slurm = _job_variables(header, shape, findings) | sweep.variables | {"SLURM_SUBMIT_DIR": route.submit_folder}
    readers = "\n".join([script.body, *files.values()])
    exports = {name: value for name, value in slurm.items() if re.search(rf"\b{name}\b", readers)}
    if sweep.is_a_grid:  # the lines of `setup` that worked out the values still read it
        exports[INDEX] = str(sweep.indices[0])
        findings.changed(
            sweep.line, f"The array is a grid, so its index became `{INDEX}={sweep.indices[0]}` in every arm."
        )
    if not any(map(shows_a_hook, files.values())):
        findings.check(
            launch.line,
            "Unless the program uses torch or trainonce.attach(), say where it saves and how it "
            "resumes, with `checkpoints.path` and `resume_args`. Otherwise each job starts from the beginning.",
        )
    nearby = Path.cwd().is_relative_to(code)
    document |= {
        "root": _other_root(folder, code, f"{kept} {command}", findings),
        "code": None if code == folder else os.path.relpath(code, folder) if nearby else str(code),
        "exports": exports | passed,
        "setup": "\n".join(filter(None, [*before, *start, kept, *after])),
        "wrap": wrap,
        "command": command,
        "resume_args": rewritten.resume_args,
        "launch": "rank" if launch.tasks > 1 else None,
        "env": _env(passed, stepped, script) | sweep_env,
        **arms,
    }


def _add_step(
    resources: dict[str, Any],
    launch: LaunchLine,
    launched: int | None,
    header: Header,
    shape: JobShape,
    findings: ImportFindings,
) -> None:
    ranks = launch.tasks if launch.tasks > 1 else launched
    resources |= {"ranks": ranks} if ranks and ranks != (shape.gpus or 1) else {}
    resources |= {"srun": launch.srun} if launch.srun else {}
    if launch.tasks > 1 and (bound := header.last("gpus-per-task") or header.last("gpu-bind")):
        findings.check(bound.line, "Each rank now sees all GPUs of its node, and must pick its own by LOCAL_RANK.")


def _env(passed: dict[str, str], stepped: dict[str, str], script: Script) -> dict[str, str]:
    """From the --export of sbatch, which the script may override, and that of srun."""
    env = {name: value for name, value in passed.items() if not script.variables.last(name)}
    env = {name: flags.literally(value) for name, value in (env | stepped).items()}
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if assigned := script.variables.last(name):
            env[name] = f"{{{{{name.lower()}}}}}"
            script.findings.changed(
                assigned.line, f"`env` sets {name} again, to the first node and a port that is free."
            )
    return env


def _other_root(folder: Path, code: Path, lines: str, findings: ImportFindings) -> str | None:
    """The default root is left out of the snapshot, and so is what the script reads from a folder of that name."""
    runs = folder / "runs"
    theirs = runs.is_dir() and runs.is_relative_to(code) and not (runs / ".trainonce").exists()
    if not (theirs and re.search(r"(?<![\w.-])runs/", lines)):
        return None
    findings.changed(None, "`root` is trainonce-runs, since the script has a folder `runs` of its own.")
    return "trainonce-runs"
