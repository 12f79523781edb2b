"""The account of one chunk: how far it is, what is saved, what may be pruned, and whether it may go on.

It is fed by ranks that have attached, or else by whoever watches a script's log and folders.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NoReturn, Protocol

from orchestrator.clock import awake
from orchestrator.rules.audit import Audit, Finding, Row
from trainonce.chunk.pacing import Pacer
from trainonce.contract import Contract
from trainonce.errors import ContractError
from trainonce.saving.checkpoints import Checkpoints, Choice, Doubt
from trainonce.saving.pattern import Found
from trainonce.saving.retention import Retention
from trainonce.saving.seal import Files, Seal, read_seal
from trainonce.storage import Storage
from trainonce.versions import differ

_ROTATED = "The script has deleted the last good checkpoint; the later ones are in quarantine."
_IF_INTENDED = (
    "Mend the script or the campaign file and submit it with `--accept REASON`, "
    "or if this is intended, `amend --set policy.on_mismatch=warn` and resume."
)


class Recorder(Protocol):
    def __call__(self, kind: str, message: str | None = None, **fields: Any) -> None: ...


class Ledger:
    def __init__(
        self,
        checkpoints: Checkpoints,
        choice: Choice,
        contract: Contract,
        pacer: Pacer,
        audit: Audit,
        record: Recorder,
        wait_for_lease: Callable[[], None],
    ) -> None:
        self.checkpoints = checkpoints
        self.choice = choice
        self.contract = contract
        self.pacer = pacer
        self.record = record
        self.wait_for_lease = wait_for_lease
        self.begun = False
        self.update = choice.update
        self.newest = choice.found
        self.sealed_here: set[Found] = set()
        self.finished = False  # the last update has been reached
        self.concluded = False  # the script has ended its training by its own decision
        self.overruled = False  # someone who knew that it had is having it train on to `until`
        self.later_updates = 0  # of loops after the one that is followed: signs of life, and no more
        self.stopped = False  # a save has ended the chunk
        self.refusal: str | None = None
        self.doubt: Doubt | None = None
        self.own_limit: int | None = None  # how many of its own saves the script would keep
        self.deleted: set[Found] = set()
        self.wait_for_logs: Callable[[], None] = lambda: None  # until a line that fails the arm would have been heard
        self.peak_gpu_memory = 0
        self.reports: list[tuple[int, float]] = []  # the first and the latest: update, and time awake
        self._versions: dict[str, str] = {}
        self._audit = audit
        self._audit_told = False
        self._reports_loss = False
        self._prune_due = choice.found is not None
        self._warned: set[str] = set()
        self._lock = threading.RLock()
        self._cleaner = ThreadPoolExecutor(1)

    @property
    def sealed(self) -> int | None:
        return self.newest.update if self.newest else None

    @property
    def over(self) -> bool:
        """No update will follow in this chunk."""
        return self.finished or self.concluded

    def warn(self, message: str) -> None:
        with self._lock:
            if message not in self._warned:
                self._warned.add(message)
                self.record("warning", message)

    def note_versions(self, versions: Mapping[str, str]) -> None:
        then = self.choice.seal.versions if self.choice.seal else {}
        self._versions.update(versions)
        for name, version in versions.items():
            if differ(then.get(name, version), version):
                self.warn(f"The checkpoint was written with {name} {then[name]}, and this job has {version}.")

    def report(self, update: int, metrics: Mapping[str, Any], *, inferred: bool = False) -> None:
        """Raises ContractError if training must not go on. An `inferred` update is known only from its checkpoint."""
        marks: dict[str, Any] = {"inferred": True} if inferred else {}
        self.record("update", update=update, metrics=metrics, **marks)
        if not self.reports or update > self.reports[-1][0]:
            self.reports[1:] = [(update, awake())]
        loss, rate = metrics.get("loss"), metrics.get("lr")
        if isinstance(loss, str):  # as NaN and the infinities travel
            self.refuse(self._describe_bad_loss(update, loss))
        with self._lock:
            if not inferred:
                self._act_on(self._audit.check(update, Row(loss, None if isinstance(rate, str) else rate)))
            self._reports_loss |= loss is not None
            # A script may report after it saves, so only a whole update without a loss shows that it reports none.
            if loss is not None or (not self._reports_loss and update > self.choice.update + 1):
                self._prune(below=update)

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or reason
        raise ContractError(reason)

    def distrust(self, reason: str, good: Found | None) -> NoReturn:
        """Stop the arm, and disown every checkpoint after the last `good` one."""
        with self._lock:
            self.doubt = Doubt(
                good.update if good else 0, "a check failed, and it is not known to be from before the fault"
            )
            self.newest = good
            self.record("distrusted", update=self.doubt.after, problem=self.doubt.problem)
            self.refuse(reason)

    def distrust_what_is_unsealed(self, reason: str) -> NoReturn:
        with self._lock:
            self.distrust(reason, self.newest)

    def new_seal(self, update: int, files: Files, *, asked: bool = False) -> Seal:
        self._refuse_if_in_doubt(update)
        last = self.finished and update >= self.update
        seal = Seal(update, files, dict(self.contract.terms), last, dict(self._versions), asked)
        return replace(seal, **self._conclusion) if self.concluded and update >= self.update else seal

    def amend_seal(self, found: Found, **changes: Any) -> None:
        seal = read_seal(found.path)
        if (amended := replace(seal, **changes)) != seal:
            self.checkpoints.seal_in_place(found.path, amended)

    def saved(self, found: Found, seal: Seal, seconds: float, stall: float | None = None) -> None:
        """`stall` is how long training waited for a save in the background."""
        waited = round(seconds if stall is None else stall, 3)
        how = "" if stall is None else f", in the background after a pause of {stall:.2f} s"
        fields = {"update": found.update, "path": str(found.path), "size": seal.size, "seconds": waited}
        auto = self.pacer.cadence.between_failures is not None and not self.finished
        then = f" The next is due in {self.pacer.interval() / 60:.1f} minutes." if auto else ""
        with self._lock:
            self._refuse_if_in_doubt(found.update)  # it was raised while the files were being hashed or moved
            self.record("saved", f"Saved update {found.update} in {seconds:.1f} s{how}.{then}", **fields)
            self.newest = found if found.update >= (self.sealed or 0) else self.newest
            self.sealed_here.add(found)
            self._prune_due = True
            if self.finished:
                self.finish()

    def begin(self) -> None:
        """Nothing may be left to train, after the checkpoint that this chunk resumed from."""
        pacer, seal = self.pacer, self.choice.seal
        # A copy that another arm was started from is not pinned, and the conclusion was not that arm's.
        stands = seal is not None and seal.concluded and seal.pinned and seal.total == pacer.total
        self.begun = True
        self.concluded = stands and not (self.overruled and pacer.cadence.until is not None)
        reached = pacer.last is not None and self.update >= pacer.last
        self.finished = reached or (self.concluded and pacer.cadence.until is None)

    def conclude(self) -> None:
        """The script is stopping by its own decision. That completes the arm, unless `until` asks for more."""
        with self._lock:
            self.concluded = True
            if self.newest and self.newest.update == self.update:
                self.amend_seal(self.newest, **self._conclusion)
            if self.pacer.cadence.until is None:
                self.finish()

    @property
    def _conclusion(self) -> dict[str, Any]:
        return {"concluded": True, "total": self.pacer.total, "pinned": True}

    def start_over(self) -> None:
        """The script counts from update 1 again, with nothing saved yet."""
        with self._lock:
            self.update, self.finished, self.concluded = 0, False, False
            self.reports.clear()

    def finish(self) -> None:
        """The newest checkpoint is the last, and is kept for good."""
        with self._lock:
            self.finished = self._prune_due = True
            if self.newest and self.newest.update >= min(self.update, self.pacer.last or self.update):
                self.amend_seal(self.newest, pinned=True)
                self._prune(below=self.newest.update + 1)

    def end_of_reports(self) -> None:
        """Raises ContractError if the few that came do not follow from where the job began."""
        with self._lock:
            self._act_on(self._audit.conclude())

    def clear_leftovers(self) -> None:
        for folder in self.checkpoints.leftovers():
            self._cleaner.submit(Storage().remove, folder)

    def close(self) -> None:
        self._tell_of_the_audit()
        self._cleaner.shutdown()

    def _refuse_if_in_doubt(self, update: int) -> None:
        if self.doubt:
            self.refuse(f"Update {update} is not saved, as a check has failed.")

    def _act_on(self, findings: list[Finding]) -> None:
        for finding in findings:
            if finding.severity == "mismatch" and not self.contract.lenient:
                self.record("boundary", f"Boundary check failed. {finding.message}")
                right = (found for found in self.sealed_here if found.update <= finding.good_until)
                good = max(right, key=lambda found: found.update, default=self.choice.found)
                kept = "Nothing is saved." if good is None else f"Update {good.update} is saved."
                kept = _ROTATED if good and not good.path.exists() else kept
                self.distrust(f"{finding.message} {kept} {_IF_INTENDED}", good)
            self.record("boundary" if finding.severity == "note" else "warning", finding.message)
        if self._audit.over:
            self._tell_of_the_audit()

    def _tell_of_the_audit(self) -> None:
        if not (self._audit_told or self.doubt) and (summary := self._audit.summary()):
            self._audit_told = True
            self.record("boundary", summary)

    def _describe_bad_loss(self, update: int, loss: str) -> str:
        what = f"The loss at update {update} is {loss}."
        if self.newest is None:
            return f"{what} Nothing is saved."
        if self.newest.update < update - 1:
            return f"{what} Update {self.sealed} is saved."
        return f"{what} {self.newest.path} may hold the fault already: rename it, and a resume will use the one before."

    def _prune(self, below: int) -> None:
        """A checkpoint counts only once a later update's loss has shown that its weights are any good."""
        if self.doubt or not self._prune_due or (self._audit.undecided and not self.finished):
            return
        self._prune_due = below <= (self.sealed or 0)
        retention = Retention(self.pacer.cadence.keep, self.pacer.cadence.pins, self.own_limit)
        for found, why in retention.surplus(self.checkpoints.find(), below).items():
            self.deleted.add(found)
            doomed = self.checkpoints.take_out(found)
            self.record("pruned", f"Deleted {found.name}: {why}.", update=found.update)
            for path in doomed:
                self._cleaner.submit(Storage().remove, path)
