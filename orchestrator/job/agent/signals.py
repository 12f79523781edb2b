"""Signals that an agent sends to chosen processes of the command."""

import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from trainonce.patches import signals, stacks

_DUMP_TIME = 0.25
# They die of the signal, or start a timer that kills the ranks in the middle of their save.
_LAUNCHER = re.compile(
    r"(.*/)?(torchrun|accelerate|deepspeed|ds|torch\.distributed\.(run|launch)|deepspeed\.launcher\.\w+|accelerate\.commands\.\w+)"
)
_SHELLS = ("bash", "sh", "dash", "zsh", "timeout")


class StopSignal:
    """Sends `stop.by`'s signal once to each rank, as soon as that rank can catch it."""

    def __init__(self, name: str) -> None:
        self._number = signal.Signals[name]
        self._sent: set[psutil.Process] = set()

    def send(self) -> bool:
        """Return whether it reached a process that had not had it."""
        new = set(self._catchers(psutil.Process())) - self._sent
        self._sent |= new
        for process in new:
            with suppress(ProcessLookupError):
                signals.send(process.pid, self._number)
        return bool(new)

    def _catchers(self, parent: psutil.Process) -> Iterator[psutil.Process]:
        """Only the topmost: loader workers inherit their rank's handler."""
        for process in parent.children():
            with suppress(OSError, psutil.Error):
                passes_on = process.name() in _SHELLS or any(map(_LAUNCHER.fullmatch, process.cmdline()[:4]))
                if _catches(process, self._number) and not passes_on:
                    yield process
                else:
                    yield from self._catchers(process)


def dump_stacks() -> None:
    """One process at a time, since they may share a log. The signal would kill one that does not catch it."""
    for process in psutil.Process().children(recursive=True):
        with suppress(OSError, psutil.Error):
            if _catches(process, stacks.SIGNAL):
                rank = process.environ().get("RANK")
                log = os.open(f"/proc/{process.pid}/fd/2", os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
                os.write(log, f"\n{stacks.HEADING} {f'rank {rank}, ' if rank else ''}process {process.pid}\n".encode())
                os.close(log)
                process.send_signal(stacks.SIGNAL)
                process.resume()  # a stopped process would answer only when it is continued
                time.sleep(_DUMP_TIME)


def _catches(process: psutil.Process, number: int) -> bool:
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return bool(int(status["SigCgt"], 16) >> (number - 1) & 1)
