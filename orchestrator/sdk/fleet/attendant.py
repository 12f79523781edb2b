"""Keeps a service in touch with one installation, so that no request has to wait for one that is out of reach."""

import logging
import threading
import time
from contextlib import suppress

from orchestrator.schemas.filters import Selection
from orchestrator.schemas.views import ClusterView
from orchestrator.sdk.fleet.events import EventLog
from orchestrator.sdk.fleet.roster import Member
from orchestrator.sdk.fleet.survey import Surveyor
from trainonce.errors import TrainonceError

log = logging.getLogger(__name__)
_INTERVAL = 2.0  # seconds
_REMEMBER_EVERY = 10.0
_LONGEST_PAUSE = 120.0
_AFTER_A_REFUSAL = 900.0  # a site may bar a machine whose logins keep failing


class Attendant:
    def __init__(self, member: Member, surveyor: Surveyor, events: EventLog, idle: float) -> None:
        """While nobody is looking, it asks only every `idle` seconds."""
        self.member, self._surveyor, self._events, self._idle = member, surveyor, events, idle
        self._trouble: TrainonceError | None = None
        self._failures = 0
        self._visited = self._looked = self._spent = -float("inf")
        self._wanted = False

    def view(self) -> ClusterView:
        problem = self.member.outage or self._trouble
        return ClusterView(name=self.member.name, problem=problem and str(problem), seen_at=self.member.memory.seen_at)

    def want_news(self) -> None:
        self._wanted = True

    def visit(self, *, patient: bool = False) -> None:
        """It takes the new events, and has the arms remembered."""
        self._wanted = False
        try:
            changed = self._events.collect(self.member, patient=patient, attendant=True)
            rested = time.monotonic() - self._looked
            if self.member.remote and rested > max(0 if changed else _REMEMBER_EVERY, 5 * self._spent):
                began = time.monotonic()
                self._surveyor.look((), Selection(archived=True), members=[self.member])
                self._looked, self._spent = time.monotonic(), time.monotonic() - began
            self._trouble, self._failures = None, 0
        except TrainonceError as error:
            self._trouble, self._failures = error, self._failures + 1
            if self.member.remote:
                self._surveyor.report({self.member: error}, [self.member])
        finally:
            self._visited = time.monotonic()

    def attend(self, stop: threading.Event) -> None:
        connected = True
        while not stop.wait(_INTERVAL / 2):
            try:
                was, connected = connected, self._is_connected()
                if (connected and not was) or time.monotonic() - self._visited > self._pause():
                    self.visit(patient=bool(self.member.outage))
            except Exception:
                log.exception("Asking %s failed.", self.member.name)
                stop.wait(self._idle)

    def _pause(self) -> float:
        if self._trouble and "Permission denied" in str(self._trouble):
            return _AFTER_A_REFUSAL
        if self._trouble or self.member.outage:
            return min(2.0 ** min(self._failures, 10), _LONGEST_PAUSE)
        return _INTERVAL if self._wanted else max(_INTERVAL, self._idle)

    def _is_connected(self) -> bool:
        """The user may have logged in from a terminal meanwhile, which ends any pause."""
        with suppress(TrainonceError):  # ssh cannot even read its configuration
            return not (self.member.remote and self.member.outage) or self.member.remote.host.is_connected()
        return False
