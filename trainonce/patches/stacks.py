"""Lets the supervisor ask a hung process for its Python stacks, which then go to its standard error."""

from __future__ import annotations

import faulthandler
import signal

# A real-time signal, since scripts and launchers have their own uses for USR1 and USR2.
SIGNAL = signal.SIGRTMIN + 11 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2
HEADING = "trainonce: Python stacks of"


def offer() -> None:
    """The handler is in C, so it answers even while the interpreter is stuck in a collective."""
    faulthandler.register(SIGNAL, file=2, all_threads=True)
