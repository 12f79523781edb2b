"""The terminal's side of `join`: shows the output, and turns Ctrl-C or a hang-up into a stop with a save."""

import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.cli.output.text import log_text, printable
from orchestrator.clock import Clock
from orchestrator.model.records import Outcome
from orchestrator.schedulers.choose import scheduler_for
from orchestrator.schemas.backend import Backend
from orchestrator.schemas.filters import LogQuery
from orchestrator.schemas.views import ArmSummary
from orchestrator.sdk.connection import find_one
from orchestrator.service import requests
from orchestrator.service.join import Join
from orchestrator.service.reports.logs import read_logs

_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)
_AS_PLANNED = (Outcome.FINISHED, Outcome.TIME_LIMIT, Outcome.CANCELLED, Outcome.PREEMPTED)


def run_join(backend: Backend, arm: ArmSummary, job_id: str | None, gpus: str | None, by: str) -> int:
    """Return the exit status."""
    directory = ArmDirectory(Path(backend.show(arm.campaign, arm.name).directory)).attempts()[-1]
    requests.require_ours(directory.history())
    join, caught = Join(directory, scheduler_for, Clock(), job_id, gpus), list[int]()
    before = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in _SIGNALS}
    try:
        directory.request(lambda history: None if history.handed_off else requests.resume(history, by, time.time()))
        supervisor = join.start()
        _tell(
            sys.stderr,
            f"{arm.full_name} trains in job {join.allocation.job_id}. Ctrl-C saves and leaves it to batch jobs.\n",
        )
        with suppress(Exception):  # so that the service knows that it is active; training does not depend on that
            backend.show(arm.campaign, arm.name)
        query, heeded = LogQuery(allocation=join.number), 0
        while True:
            over = supervisor.poll() is not None
            while (piece := read_logs(directory, query)).more:
                query.cursor = piece.cursor
                _tell(sys.stdout, log_text(piece.text, colours=True))
            if over:
                break
            if (wishes := max(caught.count(signal.SIGINT), len(caught[:1]))) > heeded:
                heeded = wishes
                join.ask_to_leave() if heeded == 1 else join.leave_now()
                _tell(
                    sys.stderr,
                    "\nSaving and stopping. Ctrl-C again stops without a save.\n"
                    if heeded == 1
                    else "\nStopping now.\n",
                )
            time.sleep(0.2)
        join.close("Its supervisor did not start. See `trainonce logs --supervisor`.")
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    ending, arm = join.allocation.ending, find_one(backend, arm.full_name)
    said = [ending.reason] if ending and ending.reason != arm.reason else []
    _tell(sys.stderr, printable(" ".join([*said, f"{arm.full_name} is {arm.state}. {arm.reason}"])) + "\n")
    return 0 if ending and ending.outcome in _AS_PLANNED else 1


def _tell(stream: TextIO, text: str) -> None:
    with suppress(OSError):  # the terminal may be gone
        print(text, end="", file=stream, flush=True)
