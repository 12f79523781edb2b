"""The lines around the launch line. Those before it are kept to the letter, except for what would compete with us."""

import re
import shlex

from orchestrator.importer.findings import ImportFindings
from orchestrator.importer.launch import runs_a_program
from orchestrator.importer.script import Script
from orchestrator.importer.shell import Command, spliced

_WRITES = ("cp", "mv", "rsync", "tar", "unzip", "ln", "git", "pip", "make", "wget", "curl")
_SUBSTITUTED_SBATCH = re.compile(r"(?:\$\(|`)\s*(?=sbatch\s)")
_SUBSTITUTED_PROGRAM = re.compile(r"(?:\$\(|`)\s*python\S*\s[^`)]*?([\w.-]+\.py)\b")
_HARMLESS = {"echo", "printf", "date", "wait", "exit", "set", "deactivate", "true", "sleep", ""}
_HARMLESS |= {"[", "[[", "test", "for", "case", "let"}
_LOGIN = "source /etc/profile; for f in ~/.bash_profile ~/.profile; do if [ -f $f ]; then source $f; break; fi; done"


def keep_setup(script: Script, nodes: int) -> str:
    body, launch, findings = script.body, script.launch, script.findings
    edits: list[tuple[int, int, str]] = []
    for command in script.earlier:
        if rival := _rival(command):
            edits.append((command.start, command.start, ": "))
            findings.changed(command.line, f"`{command.shown}` is switched off with a colon: {rival}.")
        elif inner := list(_SUBSTITUTED_SBATCH.finditer(body, command.start, command.end)):
            edits += [(match.end(), match.end(), ": ") for match in inner]
            findings.changed(command.line, "sbatch is switched off with a colon: trainonce queues the next job itself.")
        elif command.name == "srun" or (nodes > 1 and _may_run_once(command, script)):
            if nodes > 1:
                edits.append(
                    (command.start, command.end, f"trainonce_once {shlex.quote(body[command.start : command.end])}")
                )
            findings.changed(command.line, "This step starts from the first node, in every job, while the others wait.")
        elif nodes > 1 and re.search(r"(\$\(|`)\s*srun\s", command.text):
            findings.note(command.line, "Every node now starts this step.")
        elif nodes > 1 and (program := _SUBSTITUTED_PROGRAM.search(command.text)):
            findings.check(
                command.line, f"`{program[1]}` is in `setup`, so every node now runs it. All must get the same answer."
            )
        elif nodes > 1 and _writes(command):
            findings.check(
                command.line,
                f"`{command.shown}` now runs on all nodes at once. If it writes to shared storage, "
                "write it as trainonce_once '...'.",
            )
        elif command.name == "trap":
            findings.note(command.line, "This trap stays. It now acts on each node, in every job.")
        elif command.name == "exit":
            findings.check(command.line, "If `setup` exits here, the job fails without training.")
        elif command.name == "rm" and re.search(r"(?i)out|ckpt|checkpoint|save", command.text):
            findings.check(command.line, f"`{command.shown}` now runs before every job, not only the first.")
        elif command.after == "&":
            findings.note(command.line, "This now runs in the background on each node.")
    end = launch.start
    if launch.before in ("&&", "||"):
        findings.check(launch.line, f"The command now runs whether or not what stands before `{launch.before}` fails.")
        end = body.rindex(launch.before, 0, end)
    return spliced(body[:end], edits).rstrip()


def _writes(command: Command) -> bool:
    """In a way that goes wrong when several nodes do it to one file."""
    if command.name == "mkdir":
        return not re.search(r"\s-\w*p", command.text)
    appends = any(re.match(r"[0-9&]*>>(?!\s*/dev/)", each) for each in command.redirects)
    return command.name in _WRITES or appends or (command.name == "sed" and " -i" in command.text)


def _may_run_once(command: Command, script: Script) -> bool:
    """A program that the first node ran alone. On all at once, its copies would write the same files."""
    alone = not {"|", "&"} & {command.before, command.after} and not any("<<" in each for each in command.redirects)
    return alone and not command.inside and runs_a_program(command, script.variables)


def shell_start(first_line: str, findings: ImportFindings) -> list[str]:
    """Set-up lines that stand in for the options of the #! line."""
    if not first_line.startswith("#!"):
        findings.note(1, "sbatch would reject the script, since it does not start with #!. It is read as bash.")
        return []
    shell = re.search(r"\b(bash|sh|dash|ksh|zsh)\b(.*)", first_line)
    if shell is None:
        raise findings.refusal(1, "Only bash and sh scripts can be imported. Run `trainonce init`, and edit the file.")
    if shell[1] in ("ksh", "zsh"):
        findings.check(1, f"`setup` and `command` run in bash, not in {shell[1]}.")
    lines = []
    if re.search(r"\s(-[a-z]*l|--login)", shell[2]):
        findings.changed(1, "`setup` starts by reading the profiles, as this login shell did.")
        lines.append(_LOGIN)
    return [*lines, "set -e"] if re.search(r"\s-[a-z]*e", shell[2]) else lines


def report_ending(commands: list[Command], launch: Command, findings: ImportFindings) -> None:
    if launch.redirects and any(not each.endswith(("&1", "&2")) for each in launch.redirects):
        findings.changed(launch.line, f"`{' '.join(launch.redirects)}` is left out: use `trainonce logs`.")
    for command in commands:
        if command.start <= launch.start:
            continue
        if rival := _rival(command):
            findings.changed(command.line, f"`{command.shown}` is left out: {rival}.")
        elif command.name == "tee":
            findings.changed(command.line, f"`| {command.shown}` is left out: use `trainonce logs`.")
        elif program := _SUBSTITUTED_PROGRAM.search(command.text):
            findings.check(
                command.line,
                f"`{program[1]}` came after the training, and is left out. To run it at the end, use `after`.",
            )
        elif command.name not in _HARMLESS and command.program[1:] != ["deactivate"]:
            findings.check(
                command.line,
                f"`{command.shown}` came after the training, and is left out. To run it at the end, use `after`.",
            )


def _rival(command: Command) -> str | None:
    if command.name == "sbatch" or (command.name == "scontrol" and re.search(r"\brequeue", command.text)):
        return "trainonce queues the next job itself"
    if command.name == "scancel":
        return "it could cancel the arm's own jobs"
    on_signal = not set(command.program[2:]) <= {"EXIT", "ERR", "0"}
    if command.name == "trap" and (on_signal or re.search(r"sbatch|requeue|scancel", command.text)):
        return "trainonce handles the signals and the deadline"
    return None
