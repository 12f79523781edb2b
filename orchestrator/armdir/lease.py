"""The lease: the right to train an arm.

    lease/000007            the claim of generation 7, created once and never deleted
    lease/000007.released   its holder has stopped every rank
    lease/000007.TOKEN/     its gate: made before the claim, removed by the next claim

The holder's heartbeat is a write inside its gate, and whatever it publishes is renamed through the gate.
Once the gate is gone both fail, however stale the old holder's view of the folder may be.
"""

from __future__ import annotations

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.clock import Clock
from orchestrator.model.observation import Claim, Holder
from orchestrator.model.records import VISIBLE_TTLS
from trainonce.errors import SupersededError
from trainonce.storage import Storage

_HEARTBEAT = "heartbeat"
KEEP_PREFIX = "keep-"
_UNKNOWN = Holder(attempt=1, allocation=0, token="purged", job_id="", ttl=0.0)


class Lease:
    """A generation that this process has claimed."""

    def __init__(self, book: LeaseBook, generation: int, holder: Holder) -> None:
        self.generation = generation
        self.superseded = False
        self._book = book
        self._ttl = holder.ttl
        self._gate = book.gate(generation, holder.token)
        self._beats = 0
        self._valid_until = float("-inf")

    def valid_for(self) -> float:
        """Seconds for which ranks may go on without another confirmation. Does no I/O."""
        return 0.0 if self.superseded else max(0.0, self._valid_until - self._book.clock.monotonic())

    def confirm(self) -> None:
        # Counted from before the write, which may stall for any length of time.
        began = self._book.clock.monotonic()
        self._beats += 1
        with self._fenced():
            self._book.storage.replace(self._gate / _HEARTBEAT, {"count": self._beats})
        if self._book.storage.exists(self._book.path(self.generation + 1)):
            self._give_up()
        self._valid_until = began + self._ttl / 2

    def move(self, source: Path, target: Path, *, keep: bool = False) -> None:
        """Rename through the gate. With `keep`, what a new claim finds in the gate is not thrown away."""
        inside = self._gate / (f"{KEEP_PREFIX if keep else ''}{target.name}")
        with self._fenced():
            self._book.storage.move(source, inside)
            self._book.storage.move(inside, target)

    def release(self, facts: Mapping[str, Any]) -> None:
        """Let the next claim start at once. Only for a holder that knows all its ranks to be dead."""
        self._valid_until = float("-inf")
        self._book.storage.create(self._book.path(self.generation, "released"), facts)

    @contextmanager
    def _fenced(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            storage = self._book.storage
            if error.errno in (errno.ENOENT, errno.ESTALE) and (
                not storage.exists(self._gate) or storage.exists(self._book.path(self.generation + 1))
            ):
                self._give_up()
            raise

    def _give_up(self) -> None:
        self.superseded = True
        raise SupersededError(f"Another allocation has taken over the lease after generation {self.generation}.")


class LeaseBook:
    """All the generations of one arm's lease."""

    def __init__(self, folder: Path, storage: Storage, clock: Clock) -> None:
        self.folder = folder
        self.storage = storage
        self.clock = clock

    def path(self, generation: int, suffix: str = "") -> Path:
        return self.folder / (f"{generation:06d}" + (f".{suffix}" if suffix else ""))

    def gate(self, generation: int, token: str) -> Path:
        return self.path(generation, token)

    def heartbeat(self, claim: Claim) -> Path:
        return self.gate(claim.generation, claim.holder.token) / _HEARTBEAT

    def newest(self) -> Claim | None:
        names = (name.removesuffix(".released") for name in self.storage.names(self.folder))
        generation = max((int(name) for name in names if name.isdigit()), default=0)
        while self.storage.exists(self.path(generation + 1)):  # a listing can lag behind
            generation += 1
        return self.read(generation) or self._remains(generation)

    def newest_for_sure(self, ttl: float) -> Claim | None:
        """For whoever would take over. A claim that seems purged may be a tombstone that shows after its release."""
        claim = self.newest()
        return (self._await(claim.generation, ttl) or claim) if claim and claim.holder == _UNKNOWN else claim

    def read(self, generation: int) -> Claim | None:
        record = self.storage.read(self.path(generation))
        if record is None:
            return None
        holder = Holder(**record["holder"])
        beat = self.storage.read(self.gate(generation, holder.token) / _HEARTBEAT)
        release = self.storage.read(self.path(generation, "released"))
        return Claim(generation, holder, beat["count"] if beat else None, release)

    def _remains(self, generation: int) -> Claim | None:
        """A purge takes a claim before its release, which must not pass for that of a new claim."""
        release = self.storage.read(self.path(generation, "released"))
        return None if release is None else Claim(generation, _UNKNOWN, None, release)

    def claim(self, generation: int, holder: Holder, rescue: Path) -> Lease | None:
        """Take a generation and close all earlier gates, or return None if someone else has it.

        Earlier holders can publish nothing after this returns, but their ranks may run on for a while:
        the caller must wait for that before it starts its own.
        """
        gate = self.gate(generation, holder.token)
        self.storage.make_folder(gate)
        if not self.storage.create(self.path(generation), {"holder": asdict(holder), "time": self.clock.now()}):
            self.storage.remove(gate)
            return None
        # Not only the last one: its holder may have died before it closed the gate before its own.
        for earlier in range(generation - 1, 0, -1):
            claim = self.read(earlier) or self._await(earlier, holder.ttl)
            if claim is None or claim.holder == _UNKNOWN:
                self._close_by_name(earlier, rescue)
                break
            self._close(self.gate(earlier, claim.holder.token), rescue)
            if claim.release is not None:
                break
        return Lease(self, generation, holder)

    def _await(self, generation: int, ttl: float) -> Claim | None:
        """None if the claim was purged. Only creating it tells that from one that is slow to show."""
        if self.storage.create(self.path(generation), {"holder": asdict(_UNKNOWN), "time": self.clock.now()}):
            return None
        patience = self.clock.monotonic() + VISIBLE_TTLS * ttl
        while (claim := self.read(generation)) is None:
            if self.clock.monotonic() > patience:
                raise FileNotFoundError(errno.ENOENT, "a lease record does not show yet", str(self.path(generation)))
            self.clock.sleep(ttl / 10)
        return claim

    def _close_by_name(self, generation: int, rescue: Path) -> None:
        """Up to a generation whose claim was purged."""
        for name in self.storage.names(self.folder):
            number, _, token = name.partition(".")
            if number.isdigit() and int(number) <= generation and token not in ("", "released"):
                self._close(self.folder / name, rescue)

    def _close(self, gate: Path, rescue: Path) -> None:
        for name in self.storage.names(gate):
            if name.startswith(KEEP_PREFIX):
                self.storage.make_folder(rescue)
                with suppress(FileNotFoundError):  # its holder got it out just now
                    self.storage.move(gate / name, rescue / name.removeprefix(KEEP_PREFIX))
        self.storage.remove(gate)
