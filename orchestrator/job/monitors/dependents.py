"""While a job trains: queues evaluations and branches after each save, and keeps to the budget."""

import logging
import math

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.chain.budget import hold_if_spent
from orchestrator.chain.dependents import Dependents
from orchestrator.clock import Clock
from orchestrator.job.monitors.scheduler import PATROL_TTLS
from trainonce.errors import TrainonceError

log = logging.getLogger(__name__)


class DependentsMonitor:
    def __init__(self, directory: ArmDirectory, dependents: Dependents, clock: Clock, number: int) -> None:
        self._directory = directory
        self._dependents = dependents
        self._clock = clock
        self._mine = directory.history().allocations[number - 1]
        self._requests = 0
        self._patrol_at = self._count_at = -math.inf

    def stir(self) -> None:
        self._patrol_at = -math.inf

    def look(self) -> None:
        """It costs one look at a file, unless something has happened or a while has passed."""
        history, now = self._directory.history(allocations=False), self._clock.monotonic()
        ttl, resources = history.site.lease_ttl, self._mine.intent.resources
        asked, self._requests = len(history.requests) > self._requests, len(history.requests)
        try:
            if asked or now >= self._count_at:
                left = hold_if_spent(self._directory, self._clock, self._mine.token)
                # Half of it, as evaluations use some too.
                self._count_at = now + min(ttl, left / max(1, resources.gpus * resources.nodes) / 2)
            if asked or now >= self._patrol_at:
                self._patrol_at = now + PATROL_TTLS * ttl
                self._dependents.see_to()
        except TrainonceError as error:
            log.warning("The arm's evaluations and branches could not be seen to: %s", error)
