"""Has hosts take turns with an SQLite file, or a task, on storage whose locks may be local and whose caches lag.

    trainonce.db.turn/HOST PID NONCE BEAT    the one file in there names the process whose turn it is

A turn is taken by renaming a folder onto that one, which the server allows only while it is empty. Its holder keeps
renaming its file. So whoever removes a name that they saw a while ago ends only a turn whose holder has stood still
since, however stale their listing is.
"""

import errno
import os
import random
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from orchestrator.errors import UnavailableError

BEAT, STILL_FOR, GIVE_UP_AFTER = 2.0, 30.0, 120.0  # seconds
_SHARED_FOR = 1.0  # after that, this process's other threads wait for the next turn
_LONGEST_PAUSE = 0.05


class HostTurns:
    """The threads of a process share its turn, and among them SQLite's own locks hold."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._folder = file.with_name(f"{file.name}.turn")
        self._changed = threading.Condition()
        self._users: list[int] = []  # threads
        self._mine: Path | None = None
        self._since = 0.0
        self._owed = False  # others may have been waiting for long

    @contextmanager
    def held(self) -> Iterator[None]:
        """No connection may outlast it: a host reads afresh only what it opens afresh."""
        me = threading.get_ident()
        with self._changed:
            while self._users and me not in self._users and time.monotonic() - self._since > _SHARED_FOR:
                self._changed.wait()
            if not self._users:
                self._take()
            self._users.append(me)
        try:
            yield
        finally:
            with self._changed:
                self._users.remove(me)
                if not self._users:
                    self._give_back()

    def confirm(self) -> None:
        """Before a commit, since a process that was suspended may have lost its turn."""
        with self._changed:
            assert self._mine is not None
            who, _, beat = self._mine.name.rpartition(" ")
            try:
                self._mine = self._mine.rename(self._mine.with_name(f"{who} {int(beat) + 1}"))
            except FileNotFoundError:
                raise UnavailableError(
                    f"This command stood still for so long that it lost its turn with {self._file}. Run it again."
                ) from None

    def _take(self) -> None:
        if self._owed:
            time.sleep(2 * _LONGEST_PAUSE)
        nonce = secrets.token_hex(6)
        name, draft = f"{socket.gethostname()} {os.getpid()} {nonce} 0", self._folder.with_name(f".turn-{nonce}")
        draft.mkdir()
        try:
            (draft / name).touch()
            self._move_in(draft)
        except BaseException:
            with suppress(OSError):
                (draft / name).unlink(missing_ok=True)
                draft.rmdir()
            raise
        self._mine, self._since = self._folder / name, time.monotonic()
        threading.Thread(target=self._beat, args=(self._since,), name="turn", daemon=True).start()
        self._look_afresh()

    def _look_afresh(self) -> None:
        """The answer to a change has the true size, and a journal that a killed writer left must be seen."""
        for path in (self._file, self._file.with_name(f"{self._file.name}-journal")):
            with suppress(OSError):  # SQLite will say what is wrong
                path.touch(0o600)

    def _move_in(self, draft: Path) -> None:
        began, seen = time.monotonic(), dict[str, float]()
        while True:
            try:
                draft.rename(self._folder)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY, errno.ESTALE):
                    raise
            now = time.monotonic()
            with suppress(OSError):
                for name in os.listdir(self._folder):
                    if now - seen.setdefault(name, now) > STILL_FOR or _has_died(name):
                        (self._folder / name).unlink()
            self._wait(now - began, [*seen])

    def _wait(self, waited: float, seen: list[str]) -> None:
        if waited > GIVE_UP_AFTER:
            host, pid, *_ = (seen or ["? ?"])[-1].split(" ")
            raise UnavailableError(f"Process {pid} on {host} keeps {self._file} to itself. Try again later.")
        time.sleep(random.uniform(0.001, _LONGEST_PAUSE))

    def _beat(self, since: float) -> None:
        def over() -> bool:
            return self._mine is None or self._since != since

        with self._changed:
            while not self._changed.wait_for(over, BEAT):
                with suppress(OSError, UnavailableError):  # a commit will find out
                    self.confirm()

    def _give_back(self) -> None:
        mine, self._mine, self._owed = self._mine, None, time.monotonic() - self._since > _SHARED_FOR
        self._changed.notify_all()
        assert mine is not None
        with suppress(OSError):  # it was taken from us, or will be
            mine.unlink()


class TaskTurns(HostTurns):
    """For work that may take hours. `blocked` is called for as long as another holder shows signs of life."""

    def __init__(self, name: Path, blocked: Callable[[], None]) -> None:
        super().__init__(name)
        self._blocked = blocked

    def _look_afresh(self) -> None:
        pass

    def _wait(self, waited: float, seen: list[str]) -> None:
        if seen[1:]:
            self._blocked()
        time.sleep(4 * _LONGEST_PAUSE)


def _has_died(name: str) -> bool:
    host, pid, *_ = *name.split(" "), ""
    return host == socket.gethostname() and pid.isdigit() and not psutil.pid_exists(int(pid))
