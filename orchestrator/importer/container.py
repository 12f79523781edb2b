"""A container's prefix becomes `wrap`. The command is then expanded inside it, where the script's shell is not."""

import re

from orchestrator.importer.findings import Findings
from orchestrator.importer.shell import expansions, spliced, substitutes
from orchestrator.importer.variables import Variables, names_in

_ENGINES = re.compile(r"""(?<![^\s"'/])((apptainer|singularity|docker|podman(-hpc)?|enroot)\s+[a-z-]|shifter\s)""")
_TAKES_A_VALUE = re.compile(
    r"-[BHWoS]|--(bind|env|env-file|home|pwd|cwd|overlay|workdir|mount|scratch|no-mount|app|hostname|network|security)"
)
_SET_ANEW = re.compile(r"PATH|LD_\w+|PYTHONPATH|HOME|PWD")  # by an image, or by the engine
_FOR_THE_ENGINE = re.compile(r"((SINGULARITY|APPTAINER|SHIFTER)\w*|PATH|LD_\w+)=")
_CARRIER = "SETUP_VARIABLES"
_STAYS = "The container stays in `command`. It must see $TRAINONCE_PATHS and our variables."


def take_container(
    assigned: list[str], words: list[str], line: int, variables: Variables, findings: Findings
) -> tuple[str | None, list[str]]:
    """`wrap`, and the command's words. `assigned` is what stood in front, as NAME=VALUE."""
    name = words[0].rpartition("/")[2]
    if name not in ("apptainer", "singularity", "shifter") or (name != "shifter" and words[1:2] != ["exec"]):
        if _ENGINES.search(variables.in_full(" ".join(words))):
            findings.check(line, _STAYS)
        return None, [*assigned, *words]
    end = 1 if name == "shifter" else 2
    while end < len(words) and (words[end].startswith("-") or _holds_options(words[end], variables)):
        end += 2 if _TAKES_A_VALUE.fullmatch(words[end]) else 1
    end += name != "shifter"  # the image
    if end >= len(words):
        raise findings.refusal(line, "The launch line names no program to run in the container.")
    if words[end].startswith("-") or re.search(r"\.(sif|simg|img|sqsh)\b", variables.in_full(words[end])):
        findings.check(line, _STAYS)
        return None, [*assigned, *words]  # it is not clear which word is the image
    prefix = words[:end] if name == "shifter" else [*words[:2], '--bind "$TRAINONCE_PATHS"', *words[2:end]]
    findings.changed(line, f"The {name} prefix became `wrap`.")
    if clean := {"-e", "--cleanenv", "-C", "--containall", "--clearenv"}.intersection(prefix):
        findings.check(line, f"{min(clean)} hides the ranks' and trainonce's variables. Take it out of `wrap`.")
    outside = [each for each in assigned if _FOR_THE_ENGINE.match(each)]
    inside = [each for each in assigned if each not in outside]
    return " ".join(" ".join([*outside, *prefix]).split("\n")), [*inside, *words[end:]]


def _holds_options(word: str, variables: Variables) -> bool:
    return word.lstrip('"')[:1] == "$" and any(
        re.match(r"""[("'\s]*-""", each.value) for each in variables.behind(word)
    )


def carry_inside(command: str, wrap: str, line: int, variables: Variables, findings: Findings) -> tuple[str, list[str]]:
    """The command, such that its words are the same inside as they were outside, and the last lines of `setup`."""
    overridden = set(re.findall(r"(\w+)=", wrap)) | set(re.findall(r"ENV_(\w+)", " ".join([wrap, *variables.exported])))
    lines, edits, names = list[str](), [], list[str]()
    for piece in expansions(command):
        used = names_in(piece.text)
        if "{{" in piece.text:  # a placeholder is filled only in the command
            names += used
        elif substitutes(piece.text) or any(_SET_ANEW.fullmatch(name) or name in overridden for name in used):
            names.append(name := f"OUTSIDE_{len(lines) + 1}")
            lines.append(f"{name}={piece.text}")
            edits.append((piece.start, piece.end, f"${{{name}}}"))
            findings.changed(line, f"`{piece.text}` became ${name}, which `setup` works out outside the container.")
        else:
            names += (name for name in used if _stays_outside(name, variables))
    if not names:
        return command, []
    listed = " ".join(dict.fromkeys(names))
    findings.changed(line, f"${_CARRIER} takes {listed} into the container, where `command` is expanded.")
    # Not `export`: it cannot pass an array, and the program would see variables that it never had.
    lines.append(f'export {_CARRIER}="$(declare -p {listed} 2>/dev/null)"  # for `command`, inside the container')
    return f'eval "${_CARRIER}"; {spliced(command, edits)}', lines


def _stays_outside(name: str, variables: Variables) -> bool:
    """Whether it may be a variable of the shell alone. So may one that a sourced file sets."""
    if name.startswith(("MASTER_", "SLURM_", "TRAINONCE_", "FIRST_", "ARM_")) and not variables.last(name):
        return False
    if name in ("MASTER_ADDR", "MASTER_PORT", "USER"):
        return False
    is_array = any(each.value.startswith("(") or "${_[" in each.value for each in variables.behind_names([name]))
    return is_array or name not in variables.exported
