import resource
import time

import psutil


def until(condition, what, timeout=120):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while True:
        spent = _cpu_seconds()
        if value := condition():
            return value
        assert time.monotonic() < deadline, f"gave up after {timeout} s of waiting for {what}"
        # Asking may run a whole command, and must leave the cores to what is waited for.
        time.sleep(min(1, max(0.05, 15 * (_cpu_seconds() - spent))))


def _cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + children.ru_utime + children.ru_stime


def until_dead(processes):
    def dead(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    until(lambda: all(map(dead, processes)), "processes to end")
