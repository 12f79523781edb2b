"""Lets a shielded process still be ended by its own parent.

At a preemption Slurm sends SIGTERM to every process of a step, which would kill launchers and loader
workers before anything is saved. So the command starts with that signal blocked, and all its descendants
inherit the block. But `multiprocessing.Pool.terminate()`, data loaders and torchrun end their children
with the same signal, and would wait for ever. Here a thread in each such child takes the blocked signal
and looks at who sent it.
"""

from __future__ import annotations

import _thread
import os
import signal
import sys
import threading
from collections.abc import Iterable

_BELOW_PYTHON = "TRAINONCE_SHIELDED"
_set_mask = signal.pthread_sigmask


def install() -> None:
    """Called when an interpreter starts."""
    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, ()):
        return
    signal.pthread_sigmask = _keeping_sigterm_blocked
    os.register_at_fork(after_in_child=_start)
    if os.environ.get(_BELOW_PYTHON):
        _start()
    os.environ[_BELOW_PYTHON] = "1"


def _keeping_sigterm_blocked(how: int, mask: Iterable[int]) -> set[int | signal.Signals]:
    """multiprocessing unblocks SIGTERM after it has started its resource tracker, whatever it found."""
    wanted = set(mask)
    return _set_mask(how, wanted - {signal.SIGTERM} if how == signal.SIG_UNBLOCK else wanted)


def _start() -> None:
    _thread.start_new_thread(_obey_parent, ())


def _obey_parent() -> None:
    # Any other signal would interrupt the wait, and belongs to the main thread anyway.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        if signal.sigwaitinfo({signal.SIGTERM}).si_pid not in (os.getppid(), os.getpid()):
            continue
        if callable(signal.getsignal(signal.SIGTERM)):
            _thread.interrupt_main(signal.SIGTERM)
            continue
        loader = sys.modules.get("torch.utils.data")
        if loader is not None and loader.get_worker_info() is not None:
            os._exit(0)  # as torch's own handler does; any other status is reported as a crash
        _set_mask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # it was ignored
