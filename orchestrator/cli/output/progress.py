"""Waiting for arms, with a progress bar on a terminal and a line for each change elsewhere."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from orchestrator.cli.output.arms import progress_of, reason_of, time_left
from orchestrator.cli.output.text import printable
from orchestrator.model.fields import format_size
from orchestrator.model.records import State
from orchestrator.schemas.backend import Backend
from orchestrator.schemas.views import ArmSummary
from orchestrator.sdk.connection import await_the_end

LINE_INTERVAL = 30.0


def wait_for(backend: Backend, names: Sequence[str], timeout: float) -> list[ArmSummary]:
    console = Console(stderr=True)
    display = _Bars(console) if console.is_terminal else _Lines(console)
    with display.progress if isinstance(display, _Bars) else nullcontext():
        arms = await_the_end(backend, names, timeout, display.show)
    if not all(arm.has_ended for arm in arms):
        console.out("Time ran out. Nothing was cancelled.", highlight=False)
    return arms


@contextmanager
def working(what: str) -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal, and nothing elsewhere."""
    with steps(quietly=True) as show:
        show(what, 0, 0)
        yield show


@contextmanager
def steps(*, quietly: bool = False) -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal. Elsewhere, a line for each step and one now and then, unless `quietly`.

    The bar begins with the first step, since ssh may have to ask for a password before that.
    """
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[size]}"),
        TimeRemainingColumn(),
    )
    bar, said = Progress(*columns, console=console, transient=True), dict[str, float]()
    task = bar.add_task("", total=None, size="")

    def show(what: str, done: int, total: int) -> None:
        size = f"{format_size(done)} of {format_size(total)}" if total else ""
        if console.is_terminal:
            bar.start()
            bar.update(task, description=printable(what), completed=done, total=total or None, size=size)
        elif not quietly and (what not in said or (total and time.monotonic() - said[what] > LINE_INTERVAL)):
            said[what] = time.monotonic()
            console.out(f"{what}: {size}" if total else f"{what}.", highlight=False)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


class _Bars:
    def __init__(self, console: Console) -> None:
        words = [TextColumn(f"{{task.fields[{name}]}}", markup=False) for name in ("name", "count", "left", "state")]
        self.progress = Progress(words[0], BarColumn(), *words[1:], console=console, transient=True)
        self._tasks: dict[str, TaskID] = {}

    def show(self, arm: ArmSummary) -> None:
        name, left = printable(arm.full_name), time_left(arm)
        state = f"queued: {printable(arm.reason)}" if arm.state is State.QUEUED else arm.state.value
        fields = {"name": name, "count": progress_of(arm), "left": f"{left} left" if left else "", "state": state}
        if name not in self._tasks:
            self._tasks[name] = self.progress.add_task("", True, None, 0, True, **fields)
        task = self._tasks[name]
        self.progress.tasks[task].fields.update(fields)
        self.progress.update(task, total=arm.until, completed=arm.update)


class _Lines:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._said: dict[str, tuple[str, int, float]] = {}

    def show(self, arm: ArmSummary) -> None:
        reason, update, at = self._said.get(arm.full_name, ("", 0, 0.0))
        if reason_of(arm) != reason or (arm.update != update and time.monotonic() - at > LINE_INTERVAL):
            self._said[arm.full_name] = reason_of(arm), arm.update, time.monotonic()
            left = f", {time_left(arm)} left" if time_left(arm) else ""
            line = f"{arm.full_name}: {arm.state} at {progress_of(arm)}{left}. {reason_of(arm)}"
            self._console.out(printable(line), highlight=False)
