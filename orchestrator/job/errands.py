"""The jobs that train nothing: an arm's `after` command on its final checkpoint, and an evaluation."""

import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from orchestrator import processes
from orchestrator.armdir.evaluations import EvaluationDirectory
from orchestrator.armdir.holds import sealed_checkpoints
from orchestrator.armdir.logs import tail
from orchestrator.armdir.resuming import choose_checkpoint
from orchestrator.armdir.workspace import clear_work_folder, restore_code
from orchestrator.checkpoints.shape import shape_of
from orchestrator.job.monitors.requests import READ_EVERY
from orchestrator.job.start.launch import plan_after, plan_evaluation
from orchestrator.job.this_job import ThisJob
from orchestrator.model.evaluation import MAX_RESULT_BYTES, Evaluation, metrics_in
from orchestrator.model.placeholders import names_in
from orchestrator.model.reasons import Reason
from orchestrator.model.records import Ending, Outcome
from orchestrator.model.secrets import strings_in
from orchestrator.rules import diagnosis
from orchestrator.rules.evaluations import must_stop
from orchestrator.rules.exits import with_cause
from trainonce.entries import Remark
from trainonce.errors import ContractError
from trainonce.protocol import Metrics
from trainonce.saving.seal import find_problems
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
    script = plan_after(history, job.number, choice.path, job.placement.address)
    message = f"Running `after` on {choice.found.name}." if choice.found else "Running `after`."
    job.journal.write(Remark(kind="after", message=message))
    failure = _run(job, "`after`", script, lambda: directory.history().halt)
    return failure or _ending(Outcome.FINISHED, "The command finished.")


def run_evaluation(job: ThisJob, directory: EvaluationDirectory) -> Ending | Metrics:
    """Its metrics, or why there are none."""
    evaluation, paths = directory.history(), directory.allocation(job.number)
    checkpoint = directory.paths.folder / evaluation.due.checkpoint.path
    if not _await_its_checkpoint(directory, evaluation):
        reason = Reason.NOTHING_TO_EVALUATE.words(update=evaluation.update)
        return Ending(outcome=Outcome.REFUSED, code=Reason.NOTHING_TO_EVALUATE, reason=reason, time=time.time())
    if problems := directory.storage.patiently(lambda: find_problems(checkpoint, evaluation.update)):
        return _ending(Outcome.REFUSED, f"Its checkpoint is not valid: {'; '.join(problems)}.")
    try:
        restore_code(evaluation)
    except ContractError as error:
        return _ending(Outcome.REFUSED, str(error))
    script = plan_evaluation(evaluation, paths, checkpoint, job.placement.address)
    failure = _run(job, "`evaluate`", script, lambda: must_stop(directory.history(), job.number))
    clear_work_folder(evaluation, paths.work)
    return failure or _read_metrics(evaluation, paths.metrics)


def _await_its_checkpoint(directory: EvaluationDirectory, evaluation: Evaluation) -> bool:
    """What another node has saved may be slow to show."""
    while evaluation.due.checkpoint not in sealed_checkpoints(directory, evaluation):
        if abs(time.time() - evaluation.due.time) > evaluation.site.visible_within or directory.history().called_off:
            return False
        time.sleep(READ_EVERY)
    return True


def _read_metrics(evaluation: Evaluation, path: Path) -> Ending | Metrics:
    command = evaluation.spec.evaluate.command if evaluation.spec.evaluate else ""
    if not path.is_file():
        promised = any("result" in names_in(text) for text in strings_in(command))
        return _ending(Outcome.CRASHED, "`evaluate` ended well, but wrote no file at {{result}}.") if promised else {}
    try:
        with path.open("rb") as file:
            return metrics_in(file.read(MAX_RESULT_BYTES + 1))
    except ValueError as error:
        return _ending(Outcome.CRASHED, f"The result of `evaluate`, {path}, {error}.")


def _run(job: ThisJob, what: str, script: str, called_off: Callable[[], object]) -> Ending | None:
    """None if the command has succeeded."""
    paths = job.directory.allocation(job.number)
    write_private(file := paths.folder / "node-0.sh", script)
    processes.adopt_orphans()
    with paths.log(0).open("ab") as log:
        shell = subprocess.Popen(["bash", file], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    cause = None
    try:
        while shell.returncode is None and cause is None:
            with suppress(subprocess.TimeoutExpired):
                shell.wait(READ_EVERY)
            cause = job.monitor.interruption() or (Outcome.CANCELLED if called_off() else None)
    finally:
        processes.kill_descendants()
    if shell.returncode == 0:
        return None
    if cause := cause or job.monitor.cause_of_failure():
        return _ending(cause, f"{what} was stopped: {cause.replace('_', ' ')}.")
    lines = tuple(diagnosis.decisive_lines(tail(paths.log(0))))
    return _ending(Outcome.CRASHED, with_cause(f"{what} {processes.describe_status(shell.returncode)}.", lines), lines)


def _ending(outcome: Outcome, reason: str, lines: tuple[str, ...] = ()) -> Ending:
    return Ending(outcome=outcome, reason=reason, time=time.time(), log=lines)
