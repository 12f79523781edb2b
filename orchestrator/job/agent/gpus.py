"""Whether a node's GPUs are free again. A driver can hold on to a dead process's memory, or hang with it."""

import os
import re
import subprocess
import threading
import time

_ANSWER_WITHIN = 20.0
_FREE_WITHIN = 10.0


class Gpus:
    """What used them before the command, such as an MPS server or a job that shares them, is no fault."""

    def __init__(self) -> None:
        self._before: set[str] = set()
        self._first_look = threading.Thread(target=lambda: self._before.update(_users() or ()), daemon=True)
        self._first_look.start()

    def come_free(self) -> bool:
        self._first_look.join()
        deadline = time.monotonic() + _FREE_WITHIN
        while (users := _users()) is not None and not users <= self._before and time.monotonic() < deadline:
            time.sleep(0.2)
        return users is not None and users <= self._before


def _users() -> set[str] | None:
    """The ids of the processes on the job's GPUs. None if the driver gives no answer."""
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if not re.match("[0-9]|GPU-|MIG-", devices):
        return set()
    which = [] if "MIG" in devices else [f"--id={devices}"]  # it knows no part of a GPU by that name
    command = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader", *which]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_WITHIN)
    except FileNotFoundError:
        return set()
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else set(done.stdout.split())
