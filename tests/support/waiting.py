import time

import psutil


def until(condition, what, timeout=120):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up after {timeout} s of waiting for {what}"
        time.sleep(0.05)
    return value


def until_dead(processes):
    def dead(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert processes
    until(lambda: all(map(dead, processes)), "processes to end")
