import time


def until(condition, what, timeout=120):
    """Return the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up after {timeout} s of waiting for {what}"
        time.sleep(0.05)
    return value
