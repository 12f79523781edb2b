"""The command that every job runs: python -m orchestrator.job ARM_DIRECTORY ATTEMPT [EVALUATION/]ALLOCATION [SPARES]"""

import atexit
import gc
import logging
import signal
import sys
import threading
import time

# Before the slow imports: the deadline counts from here, and an early SIGTERM must not kill us unrecorded.
BORN = time.monotonic()
TERMINATED = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: TERMINATED.set())


def main() -> int:
    gc.set_threshold(50_000)  # the imports make many objects, and little garbage
    atexit.register(gc.freeze)  # the next job waits for our exit, which would walk through them all

    from pathlib import Path

    from orchestrator.job.supervisor import supervise
    from trainonce.errors import TrainonceError

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", stream=sys.stdout)
    logging.getLogger("orchestrator").setLevel(logging.INFO)
    folder, attempt, which, *more = sys.argv[1:]
    evaluation, _, number = which.rpartition("/")
    spare = Path(more[0]) if more else None
    try:
        return supervise(Path(folder), int(attempt), int(number), spare, BORN, TERMINATED, int(evaluation or 0))
    except TrainonceError as error:  # such as a damaged record, without which no job can be seen to
        logging.getLogger("orchestrator").error("%s", error)
        return 1


sys.exit(main())
