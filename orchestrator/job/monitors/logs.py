"""Follows a script with no hook from the outside: reads its log lines, and seals what it saves in place."""

import json
import logging
import math
import queue
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from orchestrator.clock import awake
from orchestrator.job.monitors.saves import Sealer
from orchestrator.model.arm import ArmSpec
from orchestrator.rules.timing import Rhythm
from trainonce.chunk.ledger import Ledger
from trainonce.errors import ContractError, SupersededError

log = logging.getLogger(__name__)
_SHOWN = 300
_CATCH_UP_WITHIN = 10.0


class Observer:
    def __init__(
        self,
        spec: ArmSpec,
        ledger: Ledger,
        settle: float,
        between_saves: float | None,
        attached: Callable[[], bool],
        versions: Path,
    ) -> None:
        """`settle` is how long a checkpoint must stay unchanged before it is sealed."""
        self.rhythm = Rhythm(ledger.update, ledger.update, awake(), between_saves)
        self.sealer = Sealer(ledger, settle, self._on_save, expects_hook=spec.hook)
        self.error: Exception | None = None
        self._ledger = ledger
        self._attached = attached
        self._versions = versions
        self._tick = min(settle / 5, 2.0)
        self._update = spec.watch.update and re.compile(spec.watch.update)
        self._fail = spec.watch.fail and re.compile(spec.watch.fail)
        self._heard = False
        self._heard_until: Callable[[], float] = awake
        self._lines: queue.SimpleQueue[tuple[str, float] | threading.Event | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="observer", daemon=True)

    @property
    def overran(self) -> bool:
        """Whether the script has saved its last update, and trains on."""
        ledger = self._ledger
        return ledger.finished and (ledger.update > (ledger.sealed or 0) or self.sealer.saving)

    def hear(self, line: str) -> None:
        self._lines.put((line, awake()))

    def start(self, heard_until: Callable[[], float]) -> None:
        self._heard_until = heard_until
        self.rhythm.since = awake()
        self.sealer.start()
        self._thread.start()

    def catch_up(self) -> None:
        """Wait until every line that has been written by now has been acted on, or a node has gone silent."""
        if not self._fail:
            return
        now, acted = awake(), threading.Event()
        while self._heard_until() <= now and awake() < now + _CATCH_UP_WITHIN:
            acted.wait(0.02)
        self._lines.put(acted)
        acted.wait(_CATCH_UP_WITHIN)

    def stop(self, *, by_itself: bool) -> None:
        """For when no process is left. `by_itself` says that none was killed or failed."""
        if not self._thread.ident:
            return
        self._lines.put(None)
        self._thread.join()
        if not (self._attached() or self._ledger.refusal or self.error):
            self._guarded(self._ledger.end_of_reports)
        if not (self._attached() or self._ledger.refusal or self.error):
            self._guarded(lambda: self.sealer.sweep(by_itself=by_itself))
            if self._update and not self._heard and self.sealer.count:
                self._ledger.warn("No line of the log matched watch.update, so the resume cannot be checked.")

    def _run(self) -> None:
        next_look = 0.0
        while True:
            heard_until = self._heard_until()
            try:
                item = self._lines.get(timeout=max(0.0, next_look - awake()))
            except queue.Empty:  # lines come first: one of them may disown the checkpoint
                if not (self._attached() or self._ledger.refusal or self.error):
                    self._guarded(partial(self.sealer.look, heard_until))
                next_look = awake() + self._tick
                continue
            if item is None:
                return
            if isinstance(item, threading.Event):
                item.set()
            elif not self._ledger.refusal:
                self._guarded(partial(self._read, *item))

    def _guarded(self, step: Callable[[], None]) -> None:
        try:
            with suppress(ContractError, SupersededError):  # the ledger and the lease have it, and the watch acts
                step()
        except OSError as error:
            log.warning("The checkpoints could not be looked at: %s", error)
        except Exception as error:
            self.error = error

    def _read(self, line: str, now: float) -> None:
        ledger = self._ledger
        if self._fail and self._fail.search(line):
            ledger.distrust_what_is_unsealed(f"The log matched watch.fail: {line.strip()[:_SHOWN]}")
        match = self._update.search(line) if self._update and not self._attached() else None
        numbers = {name: _number(text) for name, text in match.groupdict().items()} if match else {}
        update = numbers.pop("update", None)
        if not isinstance(update, float) or not 0 < update < 2**53:
            return
        self._heard = True
        if update < ledger.choice.update:
            self.sealer.went_back(f"its log shows update {update:.0f}")
        if update > ledger.update:
            self.rhythm.note_training(now)
            self._time_updates(int(update), now)
            self._advance(int(update), {name: value for name, value in numbers.items() if value is not None})

    def _on_save(self, update: int, began: float, ended: float) -> None:
        self._time_updates(update, began)
        self.rhythm.note_save(update, began, ended)
        self._ledger.pacer.saves.add(ended - began)
        with suppress(OSError, ValueError):  # the environment may have no python3
            self._ledger.note_versions(json.loads(self._versions.read_bytes()))
        if update > self._ledger.update:
            self._advance(update, None)

    def _time_updates(self, update: int, now: float) -> None:
        if (each := self.rhythm.note_update(update, now)) is not None:
            self._ledger.pacer.updates.add(each)

    def _advance(self, update: int, metrics: dict[str, float | str] | None) -> None:
        ledger = self._ledger
        if not ledger.begun:
            ledger.begun = True
            ledger.record("training", total=None, contract=ledger.contract.terms, hooked=False)
        ledger.update = update
        if not ledger.finished:
            ledger.report(update, metrics or {}, inferred=metrics is None)


def _number(text: str | None) -> float | str | None:
    try:
        number = float((text or "").strip().rstrip(",;|").replace(",", ""))
    except ValueError:
        return None
    return number if math.isfinite(number) else json.dumps(number)
