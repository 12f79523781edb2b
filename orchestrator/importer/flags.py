"""Replaces what must differ from job to job, or from arm to arm, by placeholders."""

import re
from dataclasses import dataclass

from orchestrator.importer.findings import ImportFindings
from orchestrator.importer.launch import LAUNCHER, LaunchLine
from orchestrator.importer.script import Variables
from orchestrator.model.placeholders import PLACEHOLDER

# A value may stand in the quotes of `bash -c`, whose closing quote is no part of it.
_EXPANSION = r"\\?\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|\$\{(?:[^{}]|\{[^{}]*\})*\}|`[^`]*`"
_PART = rf"""{_EXPANSION}|\\"[^"]*\\"|"[^"\s]*"|'[^'\s]*'|\\\$|[^\s"';|&\\]"""
_VALUE = rf"""(?!-)(?:"(?:\$\([^()]*\)|[^"])*"|'[^']*'|{_PART})(?:{_PART})*"""
_MEETING = {
    "master_addr|main_process_ip": "{{master_addr}}",
    "master_port|main_process_port": "{{master_port}}",
    "rdzv_endpoint": "{{master_addr}}:{{master_port}}",
    "rdzv_id": "{{master_port}}",  # $RANDOM would now differ between the nodes
    "node_rank|machine_rank": "{{node_rank}}",
    "nnodes|num_machines|num_nodes": "{{nodes}}",
}
_OUTPUT = "(?:output|out|save|checkpoint|ckpt|default_root|work)_?(?:dir|folder)|output_path|save_path|output|save"
_RESUME = "resume|resume_from|resume_from_checkpoint|resume_checkpoint|resume_path|ckpt_path|load_checkpoint"


@dataclass(frozen=True)
class Rewritten:
    command: str
    resume_args: str | None
    ranks: int | None  # on each node, where a launcher says


def literally(text: str) -> str:
    return PLACEHOLDER.sub(lambda match: '{{"{{"}}' + match[0][2:], text)


def rewrite(text: str, launch: LaunchLine, nodes: int, variables: Variables, findings: ImportFindings) -> Rewritten:
    line = launch.line

    def replace(match: re.Match[str], value: str) -> str:
        findings.changed(line, f"`{match[0]}` became `{match['flag']}{value}`.")
        return match["flag"] + value

    for names, placeholder in (_MEETING | ({"max_restarts": "0"} if launch.launcher else {})).items():
        for match in reversed(list(_flag(names).finditer(text))):
            if match["value"] != placeholder:
                text = text[: match.start()] + replace(match, placeholder) + text[match.end() :]
    text = _complete(text, launch, nodes, findings)

    saved = None
    if outputs := list(_flag(_OUTPUT).finditer(text)):
        output = max(outputs, key=lambda match: bool(re.search("checkpoint|ckpt|save", match["flag"])))
        saved = _bare(output["value"])
        if re.search(r"\.[a-z]{2,11}$", saved) or re.fullmatch(r"(?i)true|false|\d+", saved):
            findings.check(line, f"`{output[0]}` does not name a folder, so it stays. Saves belong in {{{{output}}}}.")
        else:
            text = text[: output.start()] + replace(output, "{{output}}") + text[output.end() :]
            where = "the old folder" if "params." in saved else saved
            findings.note(line, f"The arm starts afresh. `submit --from DIR` continues what was saved in {where}.")
            if len(saved) > 2 and re.search(rf"(?<![\w/.-]){re.escape(saved)}/", re.sub(r"""["'{}\\]""", "", text)):
                findings.check(
                    line,
                    f"The command also names paths below {saved}, which is no longer where it saves. "
                    "Write {{output}} there too, and in any line of `setup` that fills that folder.",
                )
        for other in outputs:
            if other is not output:
                findings.check(line, f"`{other[0]}` stays, and all arms share it. Consider {{{{output}}}}.")

    resume_args = None
    for match in reversed(list(_flag(f"{_RESUME}|load").finditer(text))):
        value = _bare(match["value"])
        if value == saved:
            new = replace(match, "{{output}}")
        elif re.fullmatch(r"--load[ =]+", match["flag"]) or not re.search(r"[/.$]|checkpoint|ckpt", value):
            findings.check(line, f"`{match[0]}` stays. Make sure that a later job resumes from its own arm's saves.")
            continue
        else:
            new, resume_args = "{{resume_args}}", match["flag"] + "{{checkpoint}}"
            findings.check(
                line,
                f"`{match[0]}` would send every job back to one checkpoint, so it became `resume_args`. The first "
                "job now starts without it. To begin from that checkpoint, use `submit --from`.",
            )
        text = text[: match.start()] + new + text[match.end() :]

    for each in variables.behind(text):
        report_hidden(each.value, f"${each.name}", each.line, findings)
    return Rewritten(text, resume_args, _ranks(text, nodes, variables) if launch.launcher else None)


def report_hidden(value: str, carrier: str, line: int, findings: ImportFindings) -> None:
    for hidden in _flag("|".join([*_MEETING, _OUTPUT, _RESUME, "load"])).finditer(value):
        findings.check(
            line,
            f"`{hidden[0]}` reaches the command through {carrier}, where it cannot be replaced. "
            "Move it into `command` or `resume_args`, with a placeholder.",
        )


def _flag(names: str) -> re.Pattern[str]:
    """`--name value`, `--name=value`, and `section.name=value` as Hydra has it."""
    name = f"(?:{names.replace('_', '[-_]')})"
    flag = rf"--(?:[\w.]+\.)?{name}(?:=|(?:\s|\\\n)+)|\+*(?:[\w.]+\.)?{name}="
    return re.compile(rf"""(?<![^\s"'(])(?P<flag>{flag})(?P<value>{_VALUE})""")


def _bare(value: str) -> str:
    return re.sub(r"""["'{}\\]""", "", value).rstrip("/")


def _complete(text: str, launch: LaunchLine, nodes: int, findings: ImportFindings) -> str:
    """torchrun finds these in its environment. The other launchers would fall back on port 29500, or on ssh."""
    found = LAUNCHER.search(text)
    if found is None or found[1].startswith("torch"):
        return text
    deepspeed = found[1] == "deepspeed"
    wanted = {"master_port" if deepspeed else "main_process_port": "{{master_port}}"}
    if nodes > 1 and deepspeed:
        wanted |= {"master_addr": "{{master_addr}}", "node_rank": "{{node_rank}}"}
    elif nodes > 1:
        wanted |= {"main_process_ip": "{{master_addr}}", "machine_rank": "{{node_rank}}", "num_machines": "{{nodes}}"}
    added = [f"--{name}={value}" for name, value in wanted.items() if not _flag(name).search(text)]
    if nodes > 1 and deepspeed and "--no_ssh " not in text:
        added.append("--no_ssh")
        findings.check(launch.line, "deepspeed now starts on each node. It needs --no_ssh support, and its host file.")
    if added:
        findings.changed(launch.line, f"`{' '.join(added)}` is added.")
    return " ".join([text[: found.end()], *added]) + text[found.end() :]


def _ranks(text: str, nodes: int, variables: Variables) -> int | None:
    for names, among in (("nproc_per_node|num_gpus", 1), ("num_processes", nodes)):
        if (match := _flag(names).search(text)) and (count := variables.literal(match["value"]) or "").isdecimal():
            return int(count) // among or None
    return None
