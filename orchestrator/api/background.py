"""What runs beside the routes: the reconciler, and the sending of alerts, which must not hold it up."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from orchestrator.service.service import Service
from trainonce.errors import TrainonceError

log = logging.getLogger(__name__)
PASS_INTERVAL = 2.0  # between looks at the arm directories; Slurm is asked far less often


class Background:
    def __init__(self, service: Service) -> None:
        self.reconciled_at = 0.0
        self._service = service
        self._stop = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        threads = [
            threading.Thread(target=self._repeat, args=(step,), daemon=True) for step in (self._reconcile, self._alert)
        ]
        for thread in threads:
            thread.start()
        yield
        self._stop.set()
        for thread in threads:
            thread.join(3)  # a pass that is cut short loses nothing

    def _reconcile(self) -> None:
        self._service.reconcile(ask=False)
        self.reconciled_at = time.time()

    def _alert(self) -> None:
        for problem in self._service.alerts.deliver(patient=True):
            log.warning("%s", problem)

    def _repeat(self, step: Callable[[], None]) -> None:
        while True:
            try:
                step()
            except TrainonceError as error:
                log.warning("%s", error)
            except Exception:
                log.exception("A background pass failed.")
            if self._stop.wait(PASS_INTERVAL):
                return
