"""How the calls of an import differ from those of its script, and whether the importer said so."""

import difflib
import itertools
import os
import re
import sys
from dataclasses import dataclass

# What a job of ours has besides, as the manual lists it, and what the importer adds to carry values along.
_ADDED = re.compile(
    r"TRAINONCE_.*|PET_.*|PYTHONUNBUFFERED|(LOCAL_|GROUP_)?RANK|(LOCAL_)?WORLD_SIZE|OMP_NUM_THREADS|MASTER_(ADDR|PORT)"
    r"|SETUP_VARIABLES|LAUNCH_FOLDER|ARRAY_INDEX|FIRST_.*|ARM_.*"
)
_NOT_COMPARED = re.compile(r"BENCH_.*|SHLVL|_|(OLD)?PWD|TMPDIR|LOCAL_SCRATCH|SLURM_(?!PROCID|ARRAY_TASK_ID).*")
# What the bench's stand-ins put in a value, by the words that a finding must use for it.
_SOURCES = {
    r"SLURM_(ARRAY_)?JOB_?ID` ?|SLURM_(ARRAY_)?JOB_?ID differs between jobs, and stays|port comes from": r"2246",
    r"`(RANDOM|shuf|uuidgen)` differs between jobs here|port comes from": r"12357",
    r"`date` differs between jobs here": r"17800\d{5}|2026",
    r"is another place in each job": r"TMPDIR-\d",
    r"own path or arguments": r"node-\d\.sh|allocations",
}


@dataclass(frozen=True)
class Difference:
    arm: str
    job: int
    task: int
    what: str  # a flag, a variable, a program or `folder`
    original: str | None
    imported: str | None


def differences(trial):
    return [each for arm in trial.arms for job in range(len(arm.jobs)) for each in _of_a_job(arm, job)]


def unexplained(trial):
    """The differences that no finding owns up to, and the variables from outside that none names."""
    said = trial.said("check", "note")
    outside = {name for arm in trial.arms for name, flag in arm.from_outside if not _is_replaced(flag, trial)}
    unnamed = {name for name in outside if not re.search(rf"\b{name}\b", said)}
    return [*(each for each in differences(trial) if not _is_explained(each, trial)), *sorted(unnamed)]


def _is_replaced(name, trial):
    what = re.escape(name)
    changed = rf"became `{what}[ =]|{what}(=\S+)?( [^`]*)?` is added|`env` sets {what} again|\${what} is written out"
    return re.search(changed, trial.said("changed")) or re.search(rf"`{what}[ =][^`]*` would send", trial.said("check"))


def _is_explained(difference, trial):
    what, value, checks = re.escape(difference.what), difference.imported or "", trial.said("check")
    if _is_replaced(difference.what, trial):
        return True
    if difference.what.endswith(".py"):
        return bool(re.search(rf"`[^`]*{what}[^`]*` (came after the training|is in `setup`)", checks))
    if difference.task and "was worked out once, on the first node" in checks:
        return True
    said = trial.said("check", "note")
    return any(re.search(words, said) and re.search(mark, value) for words, mark in _SOURCES.items())


def _of_a_job(arm, job):
    originals, ours = _by_place(arm.original), _by_place(arm.jobs[job])
    for place in sorted({*originals, *ours}):
        program, task, _ = place
        if place in originals and place in ours:
            found = _of_a_call(originals[place], ours[place], arm)
        else:
            found = [(program, "runs" if place in originals else None, "runs" if place in ours else None)]
        yield from (Difference(arm.name, job + 1, task, *each) for each in found)


def _by_place(calls):
    places = {}
    for call in calls:
        turn = sum(place[:2] == (call.program, call.task) for place in places)
        places[call.program, call.task, turn] = call
    return places


def _of_a_call(original, ours, arm):
    def meaning(text, call):
        """With each path as the place that it leads to, and the copy of the code as the code."""

        def place(match):
            path = os.path.normpath(os.path.join(call.folder, match[0]))
            return re.sub(rf"^{re.escape(arm.copy)}(?=/|$)", arm.code, path)

        return re.sub(r"""(?<![^\s=:,"'])([\w.+-]*/[^\s=:,"']*|\.\.(?![^\s:,]))""", place, text)

    if meaning("./", original) != meaning("./", ours):
        yield "folder", original.folder, ours.folder
    before, after = (
        [(flag, meaning(word, call), meaning(found, call)) for flag, word, found in call.flagged]
        for call in (original, ours)
    )
    for kind, *ends in difflib.SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        gone, new = before[ends[0] : ends[1]], after[ends[2] : ends[3]]
        for flag in dict.fromkeys(each[0] for each in (*gone, *new) if kind != "equal"):
            yield flag, *(" ".join(f"{w} ({f})" for name, w, f in side if name == flag) or None for side in (gone, new))

    theirs, mine = dict(original.environment), dict(ours.environment)
    our_own = ("", mine["TRAINONCE_SITE"], os.path.dirname(sys.executable))
    for variables, name in itertools.product((theirs, mine), ("PATH", "PYTHONPATH")):
        variables[name] = ":".join(each for each in variables.get(name, "").split(":") if each not in our_own)
    for name in sorted({*theirs, *mine}):
        if _NOT_COMPARED.fullmatch(name) or (name not in theirs and _ADDED.fullmatch(name)):
            continue
        if name == "SLURM_ARRAY_TASK_ID" and arm.name == "main":  # a chain, for which there is a finding of its own
            continue
        if (name in theirs) != (name in mine) or meaning(theirs[name], original) != meaning(mine[name], ours):
            yield name, theirs.get(name), mine.get(name)
