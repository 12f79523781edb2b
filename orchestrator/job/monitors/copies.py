"""Copies each save of a described script whose names do not give the update: one overwritten file, or one an epoch."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.checkpoints.shape import Shape
from orchestrator.clock import awake
from orchestrator.processes import is_being_written
from trainonce.chunk.events import Event, LoggedUpdate, Settled, Unsealed
from trainonce.chunk.inbox import Inbox
from trainonce.errors import TrainonceError
from trainonce.saving.checkpoints import Checkpoints, files_of
from trainonce.saving.kept import SaveNote
from trainonce.saving.pattern import Found, kept_place
from trainonce.saving.seal import member

Marks = dict[Path, tuple[int, int]]  # size and modification time


class LogPosition:
    """How far the script's log is, for a thread beside the loop."""

    def __init__(self, update: int) -> None:
        self.update = update
        self.gap = 0  # the longest between two lines

    def note(self, event: Event) -> None:
        if isinstance(event, LoggedUpdate) and event.update > self.update:
            self.update, self.gap = event.update, max(self.gap, event.update - self.update)


@dataclass
class _Change:
    path: Path
    marks: Marks
    began: float
    changed: float
    before: int  # where the log was at the last look that did not show it so


class Copier:
    def __init__(
        self,
        checkpoints: Checkpoints,
        shape: Shape,
        inbox: Inbox,
        sealed: int,
        log: LogPosition | None,
        hear_the_logs: Callable[[], None],
    ) -> None:
        self.log = log
        self._checkpoints = checkpoints
        self._shape = shape
        self._inbox = inbox
        self._hear_the_logs = hear_the_logs
        self._start = self._sealed = self._before = sealed
        self._seen: Marks = {}
        self._change: _Change | None = None

    def take_stock(self) -> None:
        self._seen = self._newest()[1]

    def note_no_change(self) -> None:
        self._before = self.log.update if self.log else 0

    def look(self, settle: float) -> None:
        """One file that is whole by its layout need not be at rest: the next save might not leave it time to be."""
        if change := self._notice():
            at_rest = awake() - change.changed >= settle
            if at_rest or self._shape.require or change.path.is_file():
                self._try(change, unknown_too=at_rest)

    def look_for_the_last_time(self, *, by_itself: bool) -> dict[Found, list[str]]:
        """Return what is not whole."""
        if (change := self._notice()) is None:
            return {}
        if by_itself and self.log and awake() - change.changed < 1:  # it is the save with which the script ended
            change.before = self.log.update
        problems = self._try(change, unknown_too=by_itself)
        return {Found(self._sealed + 1, change.path, change.path.name): problems} if problems else {}

    def _notice(self) -> _Change | None:
        now, before = awake(), self._before
        self.note_no_change()
        path, marks = self._newest()
        if path is None or marks == self._seen:
            return None
        if self._change is None:
            self._inbox.post(Unsealed(frozenset([Found(self._sealed + 1, path, path.name)])))
        if self._change is None or self._change.marks != marks:
            self._change = _Change(path, marks, self._change.began if self._change else now, now, before)
        return self._change

    def _newest(self) -> tuple[Path | None, Marks]:
        with suppress(FileNotFoundError):  # the script is rotating them
            if paths := self._shape.pattern.paths(self._checkpoints.output):
                path = max(paths, key=lambda each: (each.stat().st_mtime_ns, each.name))
                return path, _marks([member(path, name) for name in files_of(self._found(path), self._shape)])
        return None, {}

    def _found(self, path: Path) -> Found:
        return self._shape.pattern.match(self._checkpoints.output, path) or Found(0, path, path.name)

    def _try(self, change: _Change, *, unknown_too: bool) -> list[str]:
        """Return what is wrong with it."""
        if is_being_written(change.path):
            return []
        report = self._shape.examine(self._found(change.path), quick=True, numbered=False)
        if report.status == "invalid" or (report.status == "unverified" and not unknown_too):
            return report.problems
        update, slack = self._number(change, report.update)
        if update < self._start:
            self._inbox.post(
                Unsealed(frozenset([Found(update, change.path, f"{change.path.name} of update {update}")]))
            )
        elif update <= self._sealed or self._copy(change, update, slack):
            self._seen, self._change = change.marks, None
            self._inbox.post(Unsealed(frozenset()))
        return []

    def _number(self, change: _Change, stated: int | None) -> tuple[int, int]:
        """The update at which it was written or a little less, and by how much. With no log, saves are counted."""
        if self.log is None:
            return self._sealed + 1 if stated is None else stated, 0
        self._hear_the_logs()
        least, most = change.before, self.log.update + self.log.gap
        if stated is not None and least <= stated <= most:
            return stated, 0
        return max(least, self._sealed + (self.log.update > self._sealed)), most - least

    def _copy(self, change: _Change, update: int, slack: int) -> bool:
        checkpoints, staged = self._checkpoints, self._checkpoints.draft()
        names = {checkpoints.places.name_of(file): file for file in change.marks}
        with suppress(FileNotFoundError, TrainonceError):  # it has been rotated away, or the chunk is ending
            for name, file in names.items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, staged / name)
            if _marks([*change.marks]) == change.marks:
                note = SaveNote(checkpoints.places.name_of(change.path), slack=slack)
                files, found = checkpoints.complete(staged, names, note, {}), kept_place(checkpoints.output, update)
                self._hear_the_logs()  # a line may disown it
                self._inbox.call(lambda me: Settled(me, found, files, change.began, change.changed, staged=staged))
                self._sealed = update
                return True
        checkpoints.storage.remove(staged)
        return False


def _marks(files: list[Path]) -> Marks:
    return {file: ((stat := file.stat()).st_size, stat.st_mtime_ns) for file in files}
