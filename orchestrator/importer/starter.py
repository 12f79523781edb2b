"""A first campaign file for a folder that has no job script."""

import re
from pathlib import Path

from orchestrator.importer.findings import Finding, Findings
from orchestrator.importer.writing import campaign_name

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
_HOOKED = re.compile(r"trainonce\.attach|from trainonce import|(?:transformers|trl)\b[\s\S]*Trainer\b")


def start(folder: Path) -> tuple[str, dict[str, str], list[Finding]]:
    """The campaign file's text, the other files that it needs, and what is left to do."""
    name = campaign_name(folder.name)
    found = next(filter(Path.is_file, (folder / each / "train.py" for each in ("", "src", "scripts"))), None)
    if found is None:
        command, arm = "python3 train.py --lr {{params.lr}}", "{params: {lr: 0.02}}"
        return _CAMPAIGN.format(name=name, command=command, time="10m", arm=arm), {"train.py": _SCRIPT}, []
    script, findings = found.relative_to(folder), Findings(str(found))
    command, source = f"python3 {script}", found.read_text(errors="replace")
    if flag := re.search(r"--(output|out|save)[-_]dir\b", source):
        command += f" {flag[0]} {{{{output}}}}"
    findings.check(None, f"`command` runs your {script}. Add the arguments that it needs.")
    if not shows_a_hook(source):
        findings.check(
            None,
            f"{script} seems to use neither a Hugging Face Trainer nor trainonce.attach(). Say where it saves and how "
            "it resumes, with `checkpoints.path` and `resume_args`. Otherwise each job starts from the beginning.",
        )
    return _CAMPAIGN.format(name=name, command=command, time="1h", arm="{}"), {}, findings.in_order()


def shows_a_hook(source: str) -> bool:
    """Whether a script is seen to save and resume through us."""
    return _HOOKED.search(source) is not None
