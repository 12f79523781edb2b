"""Confirms the lease, from the claim until the process ends."""

import logging

from orchestrator.armdir.journal import Journal, is_full
from orchestrator.armdir.lease import Lease
from orchestrator.clock import Clock
from trainonce.errors import SupersededError

log = logging.getLogger(__name__)


class Heartbeat:
    def __init__(self, journal: Journal, clock: Clock, every: float) -> None:
        self.error: str | None = None  # what it has died of
        self._journal = journal
        self._clock = clock
        self._every = every

    def run(self, lease: Lease) -> None:
        while not (lease.superseded or self.error):
            self._clock.sleep(self._every)
            try:
                lease.confirm()
            except SupersededError:
                pass
            except OSError as error:  # the ranks are suspended if this goes on for half a TTL
                log.warning("The lease could not be confirmed: %s", error)
                if is_full(error) and not lease.valid_for():
                    self._journal.note(error)
            except Exception as error:
                log.exception("The heartbeat failed.")
                self.error = str(error) or type(error).__name__
