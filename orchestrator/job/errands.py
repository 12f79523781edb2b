"""The job that runs an arm's `after` command on its final checkpoint."""

import subprocess
import time
from contextlib import suppress

from orchestrator import processes
from orchestrator.armdir.logs import tail
from orchestrator.armdir.resuming import choose_checkpoint
from orchestrator.armdir.workspace import restore_code
from orchestrator.checkpoints.shape import shape_of
from orchestrator.job.loop import ThisJob
from orchestrator.job.monitors.requests import READ_EVERY
from orchestrator.job.start.launch import plan_after
from orchestrator.model.records import Ending, Outcome
from orchestrator.rules import diagnosis
from orchestrator.rules.exits import with_cause
from trainonce.entries import Remark
from trainonce.errors import ContractError
from trainonce.storage import write_private


def run_after(job: ThisJob) -> Ending:
    directory = job.directory
    history = directory.history()
    if history.completion is None or history.spec.after is None or history.halt:
        return _ending(Outcome.UNUSED, "The arm did not need it.")
    shape, final = shape_of(history.spec), history.completion.sealed
    found = shape.pattern.find(directory.paths.attempt(history.attempt).output)
    choice = choose_checkpoint(directory, [each for each in found if each.update == final], shape)
    if final and choice.found is None:
        why = choice.describe_rejected() or "it is gone"
        return _ending(Outcome.REFUSED, f"`after` was not run: the checkpoint of update {final} is not valid ({why}).")
    try:
        if restored := restore_code(history):
            job.journal.write(Remark(kind="warning", message=restored))
    except ContractError as error:
        return _ending(Outcome.REFUSED, f"`after` was not run. {error}")
    paths = directory.allocation(job.number)
    script = paths.folder / "node-0.sh"
    write_private(script, plan_after(history, job.number, choice.path, job.placement.address))
    message = f"Running `after` on {choice.found.name}." if choice.found else "Running `after`."
    job.journal.write(Remark(kind="after", message=message))
    processes.adopt_orphans()
    with paths.log(0).open("ab") as log:
        shell = subprocess.Popen(["bash", script], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    cause = None
    try:
        while shell.returncode is None and cause is None:
            with suppress(subprocess.TimeoutExpired):
                shell.wait(READ_EVERY)
            cause = job.monitor.interruption() or (Outcome.CANCELLED if directory.history().halt else None)
    finally:
        processes.kill_descendants()
    if shell.returncode == 0:
        return _ending(Outcome.FINISHED, "The command finished.")
    if cause := cause or job.monitor.cause_of_failure():
        return _ending(cause, f"`after` was stopped: {cause.replace('_', ' ')}.")
    lines = tuple(diagnosis.decisive_lines(tail(paths.log(0))))
    return _ending(Outcome.CRASHED, with_cause(f"`after` {processes.describe_status(shell.returncode)}.", lines), lines)


def _ending(outcome: Outcome, reason: str, lines: tuple[str, ...] = ()) -> Ending:
    return Ending(outcome=outcome, reason=reason, time=time.time(), log=lines)
