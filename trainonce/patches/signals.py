"""Lets the processes of a shielded command still end one another.

At a preemption Slurm sends SIGTERM to every process of a step, which would kill launchers and loader
workers before anything is saved. So the command starts with that signal blocked, and all its descendants
inherit the block. But `multiprocessing.Pool.terminate()`, data loaders and torchrun end their children
with the same signal, and would wait for ever. So Python processes send a stand-in signal in its place,
and take the stand-in as they would have taken SIGTERM. It simply ends any other program.
"""

from __future__ import annotations

import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FrameType

_set_mask = signal.pthread_sigmask


def install() -> None:
    """Called when an interpreter starts."""
    if signal.SIGTERM not in _set_mask(signal.SIG_BLOCK, ()):
        return
    signal.signal(_stand_in(), _take_as_sigterm)
    signal.signal(signal.SIGURG, lambda *_: None)
    signal.pthread_sigmask = _keeping_sigterm_blocked
    os.kill = _with_stand_in(os.kill)
    os.killpg = _with_stand_in(os.killpg)
    # Python forgets a signal that a child catches in the first moments after a fork, so the kernel holds it.
    hold, release = (partial(_set_mask, how, {_stand_in()}) for how in (signal.SIG_BLOCK, signal.SIG_UNBLOCK))
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=release)


def send(pid: int, number: int) -> None:
    """Signal a process that may be shielded, from one that is not."""
    _with_stand_in(os.kill)(pid, number)


def _stand_in() -> int:
    return signal.SIGRTMIN + 10


def _with_stand_in(kill: Callable[[int, int], None]) -> Callable[[int, int], None]:
    def wrapped(target: int, number: int, /) -> None:
        if number != signal.SIGTERM or not _is_shielded(abs(target)):
            kill(target, number)
            return
        kill(target, _stand_in())
        # Python overlooks a signal that comes just as it enters a blocking call, until another one wakes it.
        time.sleep(0.05)
        with suppress(ProcessLookupError):
            kill(target, signal.SIGURG)

    return wrapped


def _is_shielded(pid: int) -> bool:
    try:
        blocked = re.search(r"^SigBlk:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    except OSError:
        return False
    return blocked is not None and bool(int(blocked[1], 16) >> (signal.SIGTERM - 1) & 1)


def _take_as_sigterm(_number: int, frame: FrameType | None) -> None:
    worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    handler = signal.getsignal(signal.SIGTERM)
    if worker_info is not None and worker_info() is not None:
        os._exit(0)  # as torch's own handler does; a loader reports any other status as a crash
    elif callable(handler):
        handler(signal.SIGTERM, frame)
    elif handler != signal.SIG_IGN:
        signal.raise_signal(signal.SIGTERM)
        _set_mask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _keeping_sigterm_blocked(how: int, mask: Iterable[int]) -> set[int | signal.Signals]:
    """multiprocessing unblocks SIGTERM after it has started its resource tracker, whatever it found."""
    wanted = set(mask)
    return _set_mask(how, wanted - {signal.SIGTERM} if how == signal.SIG_UNBLOCK else wanted)
