"""Keeps an attempt in one run of W&B, TensorBoard or MLflow, and leaves out what a job logs for redone updates.

What the next job must know lies in `kept/trackers` beside the output folder, which moves with the arm.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import os
import re
import socket
from collections import Counter
from contextlib import suppress
from typing import Any

from trainonce.hooks.briefing import briefing, place, program, tell
from trainonce.hooks.wrapping import wrap
from trainonce.link import progress
from trainonce.saving.kept import folder_beside

_TIME = r"\d\d[-:_]?\d\d([-:_]?\d\d)?([._]\d{1,6})?"
_FLEETING = re.compile(
    rf"(?<!\d)(20\d\d[-_.]?[01]\d[-_.]?[0-3]\d([-_T /]{{0,2}}{_TIME})?|[A-Z][a-z]{{2}}\d\d_{_TIME}|\d\d-\d\d-\d\d"
    r"|1\d{9}(\.\d+)?)(?!\d)|(?<=version_)\d+"
)
_RECORD_SIZE = 4096
_started: Counter[str] = Counter()  # runs of this process, by tracker


class TrackedRun:
    """One run of one tracker, as far as earlier jobs have logged it."""

    def __init__(self, output: str, *key: object) -> None:
        name = hashlib.sha256(repr((program(), place()[0], *key)).encode(errors="replace")).hexdigest()[:16]
        self._path = folder_beside(output) / "trackers" / f"{name}.json"
        self.record: dict[str, Any] = {}
        with suppress(OSError, ValueError):
            self.record = json.loads(self._path.read_bytes())
        self._until, self._count = self.record.get("update"), self.record.get("count", 0)
        self._file: int | None = None

    def is_redone(self) -> bool:
        """For each thing that is logged. Of the update at which the earlier job ended, it may have logged only some."""
        update = progress.update
        if update is not None and self._until is not None and progress.resumed_from < self._until:
            if update < self._until:
                return True
            if update == self._until and self._count:
                self._count -= 1
                return True
        if update is not None:
            self.note(
                update=update, count=self.record.get("count", 0) + 1 if self.record.get("update") == update else 1
            )
        return False

    def forget(self) -> None:
        """This job logs to another run than the earlier ones."""
        self._until = None
        self.record = {name: fact for name, fact in self.record.items() if name not in ("update", "count", "step")}

    def note(self, **facts: Any) -> None:
        """In place and unsynced, since it comes with every value."""
        self.record.update(facts)
        with suppress(OSError):
            if self._file is None:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            os.pwrite(self._file, json.dumps(self.record).encode().ljust(_RECORD_SIZE), 0)


def _next_run(tracker: str) -> tuple[TrackedRun, int] | None:
    if (brief := briefing()) is None:
        return None
    _started[tracker] += 1
    return TrackedRun(brief.output, tracker, _started[tracker]), _started[tracker]


def _arguments(call: functools.partial[Any]) -> dict[str, Any]:
    return dict(inspect.signature(call.func).bind_partial(*call.args, **call.keywords).arguments)


# W&B


def patch_wandb(wandb: Any) -> None:
    wrap(wandb, "init", functools.partial(_start_wandb, wandb))


def _start_wandb(wandb: Any, call: functools.partial[Any]) -> Any:
    given, settings = call.keywords, call.keywords.get("settings")
    again = wandb.run is not None and not given.get("reinit")
    if again or "WANDB_SWEEP_ID" in os.environ or (found := _next_run("wandb")) is None:
        return call()
    tracked, number = found
    theirs = given.get("id") or os.environ.get("WANDB_RUN_ID") or given.get("fork_from") or given.get("resume_from")
    theirs = theirs or (settings.get("run_id") if isinstance(settings, dict) else getattr(settings, "run_id", None))
    options = {}
    if not theirs:
        parts = (os.environ["TRAINONCE_RUN_ID"], number > 1 and number, place()[0] and f"r{place()[0]}")
        options["id"] = tracked.record.get("ours") or _free_id("-".join(map(str, filter(None, parts))))
        tracked.note(ours=options["id"])
    if not (
        theirs and (given.get("resume") or "WANDB_RESUME" in os.environ or given.keys() & {"fork_from", "resume_from"})
    ):
        options.update(resume="allow", allow_val_change=given.get("allow_val_change") is not False)
    run = call(**options)
    if tracked.record.get("id") != run.id:  # the script makes up a new one for each job
        tracked.forget()
    tracked.note(id=run.id)
    wandb.log = wrap(run, "log", functools.partial(_log_to_wandb, run, tracked, [tracked.record.get("step")]))
    return run


def _free_id(wanted: str) -> str:
    """The first script of a command to start a run has the attempt's id, and any other its name as well."""
    mark = folder_beside(os.environ["TRAINONCE_OUTPUT"]) / "trackers" / wanted
    mark.parent.mkdir(parents=True, exist_ok=True)
    try:
        mark.touch(exist_ok=False)
    except FileExistsError:
        return f"{wanted}-{re.sub(r'[^A-Za-z0-9]+', '-', program())}"
    return wanted


def _log_to_wandb(run: Any, tracked: TrackedRun, resumed_at: list[int | None], call: functools.partial[Any]) -> Any:
    """Offline, W&B would count its own steps from 0 again."""
    if tracked.is_redone():
        return None
    given, first = _arguments(call), resumed_at.pop() if resumed_at else None
    step = given.get("step")
    commits = given.get("commit") or (step is None and given.get("commit") is None)
    if step is None and first and getattr(run, "offline", False):
        call = functools.partial(call.func, given["data"], step=first, commit=commits)
    tracked.note(step=(tracked.record.get("step", 0) if step is None else int(step)) + bool(commits))
    return call()


# TensorBoard


def patch_tensorboard(module: Any) -> None:
    runs: dict[str, TrackedRun] = {}

    def make_writer(call: functools.partial[Any]) -> Any:
        """Every event file is opened here, after the SummaryWriter has made up a folder if it was given none."""
        writer, folder, *rest = call.args
        if (brief := briefing()) is None or "://" in str(folder):
            return call()
        name = brief.places.name_of(folder)
        lasting = lasting_name(name)
        tracked = runs[name] = runs.get(name) or TrackedRun(
            brief.output, "tensorboard", lasting, _ordinal(runs, lasting)
        )
        first = tracked.record.get("folder", name)
        tracked.note(folder=first)
        if first != name:
            folder = str(brief.places.path_of(first))
            tell(
                f"TensorBoard's folder has a job's id or the time in its name, so all jobs log to {folder}.",
                warning=False,
            )
        writer.trainonce_run = tracked
        return call.func(writer, folder, *rest, **call.keywords)

    def add_summary(call: functools.partial[Any]) -> Any:
        tracked = getattr(call.args[0], "trainonce_run", None)
        return None if tracked and tracked.is_redone() else call()

    wrap(module.FileWriter, "__init__", lambda call: make_writer(call) if call.args[1:] else call())
    wrap(module.FileWriter, "add_summary", add_summary)


def lasting_name(name: str) -> str:
    """Without what differs from job to job."""
    name = _FLEETING.sub("#", name).replace(socket.gethostname(), "#")
    job = os.environ.get("SLURM_JOB_ID") or os.environ.get("TRAINONCE_LOCAL_JOB_ID")
    return re.sub(rf"(?<!\d){re.escape(job)}(?!\d)", "#", name) if job else name


def _ordinal(runs: dict[str, TrackedRun], lasting: str) -> int:
    return sum(lasting_name(name) == lasting for name in runs)


# MLflow


def patch_mlflow(module: Any) -> None:
    runs: dict[str, TrackedRun] = {}
    logged_before: dict[str, set[str]] = {}  # MLflow refuses another value for a param, such as a folder with the time

    def create_run(call: functools.partial[Any]) -> Any:
        if (found := _next_run("mlflow")) is None:
            return call()
        client, tracked, run = call.args[0], found[0], None
        if known := tracked.record.get("id"):
            with suppress(module.MlflowException):  # it was deleted, or is on another cluster's server
                client.update_run(known, status="RUNNING")
                run = client.get_run(known)
                logged_before[known] = set(run.data.params)
        if run is None:
            run = call()
            tracked.forget()
        tracked.note(id=run.info.run_id)
        runs[run.info.run_id] = tracked
        return run

    def log(call: functools.partial[Any]) -> Any:
        given = _arguments(call)
        if (brief := briefing()) is None or not (name := given.get("run_id")):
            return call()
        tracked = runs[name] = runs.get(name) or TrackedRun(brief.output, "mlflow", name)  # of the user's own choice
        old = logged_before.get(name, set())
        if call.func.__name__ == "log_param":
            return given["value"] if given["key"] in old else call()
        if call.func.__name__ == "log_metric":
            return None if tracked.is_redone() else call()
        given["params"] = [param for param in given.get("params", ()) if param.key not in old]
        given["metrics"] = [] if given.get("metrics") and tracked.is_redone() else given.get("metrics", ())
        return call.func(**given)

    wrap(module.MlflowClient, "create_run", create_run)
    for name in ("log_param", "log_metric", "log_batch"):
        wrap(module.MlflowClient, name, log)
