"""Campaign files that are meant to be edited: the YAML of an import, and a starter where there is no job script."""

import json
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.importer.findings import ImportFinding, ImportFindings

WIDTH = 110
_NOT_TEXT = ("true", "false", "null", "yes", "no", "on", "off")


class Number(str):
    """Written with no quotes, and spelled as the script had it."""

    @classmethod
    def or_text(cls, text: str) -> str:
        return cls(text) if re.fullmatch(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?(e-?[0-9]{1,2})?", text) else text


def comment(text: str, hanging: str = "") -> list[str]:
    shown = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(
        shown,
        WIDTH,
        initial_indent="# ",
        subsequent_indent=f"# {hanging}",
        break_on_hyphens=False,
        break_long_words=False,
    )


def write_yaml(heading: Sequence[str], document: Mapping[str, Any], remarks: Mapping[str, str]) -> str:
    lines = list(heading)
    for key, value in document.items():
        lines += ["", *comment(remarks[key])] if key in remarks else []
        lines += _entry(key, value)
    return "\n".join([*lines, ""])


def _entry(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value:
        yield f"{key}:"
        yield from (f"  {_flow(name)}: {_flow(item)}" for name, item in value.items())
    elif key not in ("command", "setup", "wrap") or not re.sub("[\n\t]", "", value).isprintable():
        yield f"{key}: {_flow(value)}"
    elif key == "setup" or re.search(r"\n|\t|  ", value):
        yield f"{key}: |{'2' if value[0].isspace() else ''}-"
        yield from (f"  {line}" if line else "" for line in value.split("\n"))
    else:
        yield f"{key}: >-"
        line = " "
        for piece in re.split(r" (?=--)", value):  # a flag stays with its value
            if len(line) + len(piece) > WIDTH and line.strip():
                yield line
                line = " "
            line += f" {piece}"
        yield line


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, Number):
        return value
    plain = r"(--)?[A-Za-z_/][\w./=@-]*|[0-9]+[GM]|([0-9]+[hms])+"
    if isinstance(value, str) and re.fullmatch(plain, value) and value.lower() not in _NOT_TEXT:
        return value
    return json.dumps(value, ensure_ascii=not str(value).isprintable())


def campaign_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text).strip(".-")[:48] or "campaign"


_CAMPAIGN = """\
# `trainonce submit` queues each arm once, and its jobs follow one another until it has finished.
campaign: "{name}"

# It runs in a snapshot of this folder. {{{{output}}}} is the arm's own folder, {{{{params.NAME}}}} one of its params.
command: {command}

# Shell lines for each node, before the command.
# setup: [module load cuda, source .venv/bin/activate]

# For each node, and `time` for each job. With no sbatch on the PATH, the jobs run on this machine.
resources:
  time: {time}
  # gpus: 1
  # partition: gpu
  # account: my-project

# One experiment each. An arm may override any key above.
arms:
  baseline: {arm}
"""
_SCRIPT = '''\
"""Stands in for your training script: it walks one weight to 3, and can stop and resume at any update."""

import argparse

import trainonce

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
lr = parser.parse_args().lr

run = trainonce.attach()
weight = float((run.checkpoint / "weight.txt").read_text()) if run.checkpoint else 0.0

for update in run.updates(200):
    weight -= lr * 2 * (weight - 3)
    run.report(update, loss=(weight - 3) ** 2, lr=lr)
    if run.should_save():
        with run.saving() as folder:
            (folder / "weight.txt").write_text(repr(weight))

print(f"weight {weight:.4f}")
'''
_HOOKED = re.compile(
    r"trainonce\.attach|from trainonce import|(?:transformers|trl)\b[\s\S]*Trainer\b|lightning\b|import torch\b"
)


def start(folder: Path) -> tuple[str, dict[str, str], list[ImportFinding]]:
    """The campaign file's text, the other files that it needs, and what is left to do."""
    name = campaign_name(folder.name)
    found = next(filter(Path.is_file, (folder / each / "train.py" for each in ("", "src", "scripts"))), None)
    if found is None:
        command, arm = "python3 train.py --lr {{params.lr}}", "{params: {lr: 0.02}}"
        return _CAMPAIGN.format(name=name, command=command, time="10m", arm=arm), {"train.py": _SCRIPT}, []
    script, findings = found.relative_to(folder), ImportFindings(str(found))
    command, source = f"python3 {script}", found.read_text(errors="replace")
    if flag := re.search(r"--(output|out|save)[-_]dir\b", source):
        command += f" {flag[0]} {{{{output}}}}"
    findings.check(None, f"`command` runs your {script}. Add the arguments that it needs.")
    if not shows_a_hook(source):
        findings.check(
            None,
            f"{script} seems to use neither torch nor trainonce.attach(). Say where it saves and how "
            "it resumes, with `checkpoints.path` and `resume_args`. Otherwise each job starts from the beginning.",
        )
    return _CAMPAIGN.format(name=name, command=command, time="1h", arm="{}"), {}, findings.in_order()


def shows_a_hook(source: str) -> bool:
    """Whether a script is seen to save and resume through us."""
    return _HOOKED.search(source) is not None
