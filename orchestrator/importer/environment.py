"""What the script took from its job, its environment and the files around it."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from orchestrator.importer.findings import ImportFindings
from orchestrator.importer.header import Header, Option
from orchestrator.importer.resources import JobShape
from orchestrator.importer.script import Script, assignments_of, names_in
from orchestrator.importer.shell import expansions

_OWN_CLOCK = re.compile(r"(^|\s)timeout\s|--(exit[-_]duration|max[-_](run)?time|time[-_]limit)[\w-]*")
_ARGUMENTS = re.compile(r"\$\{?[0-9@*#](?![A-Za-z_])|\bgetopts\b|BASH_SOURCE")
_ALWAYS_SET = re.compile(  # by the login, bash, Slurm, a Python environment or us
    r"HOME|USER|LOGNAME|SHELL|(\w+_|PYTHON|C|MAN)?PATH|(OLD)?PWD|HOSTNAME|E?UID|PPID|S?RANDOM|SECONDS|EPOCH\w+|LINENO|IFS"
    r"|BASH\w*|OPTARG|OPTIND|REPLY|PIPESTATUS|FUNCNAME|_|SLURM(?!_ARRAY_TASK)\w+|(CUDA|ROCR)_VISIBLE_DEVICES|TMPDIR"
    r"|CONDA_\w+|VIRTUAL_ENV|MASTER_ADDR|MASTER_PORT|TRAINONCE_\w+"
)
# Slurm sets these only when the option is given, and the header may have left that to sbatch's command line.
_BY_OPTION = {
    "SLURM_CPUS_PER_TASK": "cpus-per-task",
    "SLURM_GPUS": "gpus",
    "SLURM_GPUS_PER_NODE": "gpus-per-node",
    "SLURM_GPUS_PER_TASK": "gpus-per-task",
}
_LARGEST = 1 << 20


def slurm_variables(header: Header, shape: JobShape) -> dict[str, str]:
    """Those that the original job had, and ours has with other values or not at all."""
    values = {
        "SLURM_NTASKS": str(shape.nodes * shape.tasks),
        "SLURM_NPROCS": str(shape.nodes * shape.tasks),
        "SLURM_NTASKS_PER_NODE": str(shape.tasks),
        "SLURM_TASKS_PER_NODE": f"{shape.tasks}(x{shape.nodes})" if shape.nodes > 1 else str(shape.tasks),
        "SLURM_CPUS_PER_TASK": str(shape.cpus_per_task or ""),
    }
    named = ("job-name", "gpus", "gpus-per-node", "gpus-per-task")
    given = {f"SLURM_{name.upper().replace('-', '_')}": header.value(name) or "" for name in named}
    return {name: value for name, value in (given | (values if shape.tasks > 1 else {})).items() if value}


def exported(options: list[Option], findings: ImportFindings) -> dict[str, str]:
    values: dict[str, str] = {}
    for option in options:
        entries = (option.value or "").split(",")
        values |= dict(entry.split("=", 1) for entry in entries if re.match(r"[A-Za-z_]\w*=", entry))
        if "ALL" not in map(str.upper, entries):
            findings.note(option.line, f"{option} is left out: the job inherits the environment that queued it.")
    return values


def named_files(script: Script, folder: Path | None) -> dict[Path, str]:
    """The text of the scripts and configs that the launch line names."""
    text, found = script.variables.in_full(script.launch.text), {}
    for word in re.findall(r"""(?<![^\s="'(])[^\s="'(]{1,200}\.(?:py|sh|ya?ml|json|toml|gin|cfg)\b""", text):
        value = script.variables.literal(word)
        if value and (folder or os.path.isabs(value)):
            path = Path(os.path.normpath(Path(folder or "/", value)))
            if os.path.isfile(path) and os.access(path, os.R_OK) and path.stat().st_size < _LARGEST:
                found[path] = path.read_text(errors="replace")
    return found


def report_files(
    files: Mapping[Path, str], code: Path, folder: Path | None, line: int, findings: ImportFindings
) -> None:
    """These are the user's code, which an import does not edit."""
    for path, whole in files.items():
        text = re.sub(r"(?m)(^|\s)#.*", "", whole)
        paths = (
            re.findall(r"""(?<![^\s"'=\[])\.\./[^\s"',\])]*""", text) if folder and folder.is_relative_to(code) else []
        )
        if out := [each for each in paths if not Path(os.path.normpath(f"{folder}/{each}")).is_relative_to(code)]:
            findings.check(
                line, f"{path.name} has `{out[0]}`, which leads out of the code's copy. Make it absolute there."
            )
        if found := re.search(r"SLURM_(ARRAY_)?JOB_?ID|\$\{now:|\$\(date\b", text):
            findings.check(
                line,
                f"{path.name} uses `{found[0]}`, which differs between jobs. If that names the folder for saves, or "
                "seeds the run, use $TRAINONCE_OUTPUT or $TRAINONCE_RUN_ID there.",
            )


def report_variables(command: str, script: Script) -> None:
    line, variables, findings = script.launch.line, script.variables, script.findings
    if clock := _OWN_CLOCK.search(variables.in_full(command)):
        findings.check(
            line, f"`{clock[0].strip()}` is a time limit of its own. Take it out: trainonce stops each job in time."
        )
    for word in re.findall(r"(?<!\S)\S+\.py\b\"?|(?<!\S)\"?\$\{?\w+\}?\"?(?!\S)", command):
        if re.fullmatch(r"/.*\.py", live := variables.literal(word) or "") and "SUBMIT_DIR" not in variables.in_full(
            word
        ):
            findings.check(
                line, f"{live} is run as it is at each job. Name it relative to `code` to run the snapshot's."
            )
    behind = variables.behind(command)
    if names := list(dict.fromkeys(each.name for each in behind)):
        findings.check(
            behind[0].line,
            f"The command takes {', '.join(names)} from `setup`, which is no part of an arm's identity, so a change "
            "there goes unnoticed. Move those that shape the experiment to `params`.",
        )
    for text, where in [(command, line), *((each.text, each.line) for each in script.earlier if each.inside != "{")]:
        if _ARGUMENTS.search(re.sub(r"'[^']*'", "", text)) and not re.search(r"\bsbatch\s", text):
            findings.check(
                where, "This reads the script's own path or arguments, and there are none now. Write them in."
            )


def report_unset(launch_line: str, script: Script, header: Header, provided: set[str]) -> None:
    """Variables that came from outside the script: from sbatch's command line, the shell, or a file that it reads."""
    findings, known, sourced = script.findings, set(provided), list[int]()
    known.update(each.name for one in script.earlier if one.repeated for each in assignments_of(one))
    for command in (*script.earlier, script.launch):
        if command is script.launch:
            text = launch_line
            inner = re.findall(r"""\s-\w*c\s+(?:'([^']*)'|"((?:[^"\\]|\\.)*)")""", text, re.DOTALL)
            for body in (single or double.replace("\\$", "$") for single, double in inner):
                known.update(re.findall(r"(?:^|[\s;])(?:for\s+(?=\w+\s+in)|(?=\w+=))(\w+)", body))
                text += f" {body}"
            reads = list(_reads(text))
        elif command.only_prints:
            continue
        else:
            reads = [each for span, text in script.parts(command) for each in _reads(text, span is command.document)]
        sets = [each.name for each in assignments_of(command)]
        for name, has_default in reads:
            option = _BY_OPTION.get(name)
            if name in known or (header.last(option) if option else _ALWAYS_SET.fullmatch(name)):
                continue
            if name in sets[:-1]:  # A=1 B=$A
                continue
            known.add(name)
            _report_one(name, has_default or name in sets, command.line, sourced, findings)
        known.update(sets)
        sourced += [command.line] if command.name in ("source", ".", "module", "ml", "eval") else []


def _report_one(name: str, has_default: bool, line: int, sourced: list[int], findings: ImportFindings) -> None:
    if re.fullmatch("SLURM_ARRAY_TASK_(ID|COUNT|MIN|MAX|STEP)", name) and not has_default:
        findings.check(
            line, f"${name} is empty: the header has no --array. Add the one that you gave sbatch, and import again."
        )
    elif name in _BY_OPTION and not has_default:
        findings.check(line, f"${name} may be empty: the header has no --{_BY_OPTION[name]}. Set it under `exports`.")
    elif name in os.environ:
        findings.note(
            line,
            f"The script never sets ${name}, so it comes from the shell that submits. If it shapes the experiment, "
            "set it under `exports` and `env`.",
        )
    elif has_default:
        findings.note(line, f"${name} is not set here, so its default holds. To give another, use `exports`.")
    else:
        unless = f", unless line {', '.join(map(str, sourced[-3:]))} or the site sets it" if sourced else ""
        findings.check(
            line,
            f"The script never sets ${name}, nor does this shell, so it is empty{unless}. If you gave it to sbatch, "
            "set it under `exports`, and under `env` too if it shapes the experiment.",
        )


def _reads(text: str, document: bool = False) -> Iterator[tuple[str, bool]]:
    """The names that this shell expands, and whether each has a default. awk's '$NF' is none of them."""
    for piece in expansions(text, document=document):
        if match := re.match(r"\$\{[#!]?([A-Za-z_]\w*)(\[.*\])?(:?[-=+])?", piece.text):
            yield match[1], bool(match[3])
            yield from _reads(piece.text[2:-1])
        elif piece.text.startswith("$(("):
            plain = re.sub(r"\$\([^(].*\)|\$\{.*?\}|`.*`", "", piece.text[3:-2])
            yield from ((name, False) for name in names_in(f"(({plain}))"))
            yield from _reads(piece.text[3:-2])
        elif piece.text.startswith(("$(", "`")):
            own = re.findall(r"\bfor\s+(\w+)|\b(\w+)=", piece.text)
            yield from (each for each in _reads(piece.text[1:-1]) if not any(each[0] in pair for pair in own))
        else:
            yield from ((name, False) for name in names_in(piece.text))
