"""The part of a chunk's state that says how far it is, what is saved, what is in doubt, and what may be pruned."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, NoReturn, Protocol

from trainonce.chunk.events import AmendSeal, Instruction, NoteDoubt, NoteTraining, Prune, WriteEntry
from trainonce.chunk.pacing import Pacer
from trainonce.contract import Contract
from trainonce.entries import (
    DistrustedEntry,
    Entry,
    PrunedEntry,
    Remark,
    SavedEntry,
    TrainingEntry,
    UpdateEntry,
)
from trainonce.errors import ContractError
from trainonce.protocol import Metrics
from trainonce.saving.checkpoints import Choice, Doubt
from trainonce.saving.pattern import Found
from trainonce.saving.retention import Retention
from trainonce.saving.seal import Files, Seal
from trainonce.versions import differ

_IN_DOUBT = "a check failed, and it is not known to be from before the fault"
_ROTATED = "The script has deleted the last good checkpoint; the later ones are in quarantine."
_IF_INTENDED = (
    "Mend the script or the campaign file and submit it with `--accept REASON`, "
    "or if this is intended, `amend --set policy.on_mismatch=warn` and resume."
)


class Reading(NamedTuple):
    loss: float | None = None
    lr: float | None = None
    planned: bool = False  # the rate is known to be the script's own next one


@dataclass(frozen=True)
class AuditFinding:
    severity: Literal["note", "warning", "mismatch"]
    message: str
    good_until: int = 0  # of a mismatch: the last update that was seen to be right


class Auditor(Protocol):
    """Judges whether a job's first updates follow from where it began."""

    @property
    def over(self) -> bool: ...

    @property
    def undecided(self) -> bool:
        """Whether a report that has passed may yet turn out to be wrong."""

    def check(self, update: int, row: Reading) -> Sequence[AuditFinding]: ...

    def conclude(self) -> Sequence[AuditFinding]:
        """For when no more reports will come."""

    def summary(self) -> str | None:
        """What was checked and found right."""


class Account:
    """A method raises ContractError when training must not go on."""

    def __init__(
        self,
        choice: Choice,
        contract: Contract,
        pacer: Pacer,
        audit: Auditor | None,
        emit: Callable[[Instruction], None],
    ) -> None:
        self.choice = choice
        self.contract = contract
        self.pacer = pacer
        self.emit = emit
        self.begun = False
        self.update = choice.update
        self.newest = choice.found
        self.sealed_here: set[Found] = set()
        self.finished = False  # the last update has been reached
        self.concluded = False  # the script has ended its training by its own decision
        self.stopped = False  # a save has ended the chunk
        self.doubt: Doubt | None = None
        self.own_limit: int | None = None  # how many of its own saves the script would keep
        self.reports: list[tuple[int, float]] = []  # the first and the latest: update, and time
        self._refusal: str | None = None
        self._mismatch: AuditFinding | None = None
        self._gone: set[Found] = set()
        self._versions: dict[str, str] = {}
        self._audit = audit
        self._audit_told = False
        self._reports_loss = False
        self._prune_due = choice.found is not None
        self._warned: set[str] = set()

    @property
    def sealed(self) -> int | None:
        return self.newest.update if self.newest else None

    @property
    def over(self) -> bool:
        """No update will follow in this chunk."""
        return self.finished or self.concluded

    @property
    def refusal(self) -> str | None:
        """Why the arm must fail."""
        return self._describe_mismatch(self._mismatch) if self._mismatch else self._refusal

    def write(self, entry: Entry) -> None:
        self.emit(WriteEntry(entry))

    def warn(self, message: str, *, warning: bool = True) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.write(Remark(kind="warning" if warning else "hook", message=message))

    def note_refusal(self, error: ContractError) -> None:
        self._refusal = self._refusal or str(error)

    def note_versions(self, versions: Mapping[str, str]) -> None:
        then = self.choice.seal.versions if self.choice.seal else {}
        self._versions.update(versions)
        for name, version in versions.items():
            if differ(then.get(name, version), version):
                self.warn(f"The checkpoint was written with {name} {then[name]}, and this job has {version}.")

    # Training

    def begin(self, *, hooked: bool) -> None:
        self.begun, terms = True, dict(self.contract.terms)
        self.write(TrainingEntry(total=self.pacer.total, contract=terms, hooked=hooked))
        self.emit(NoteTraining(terms, hooked))

    def resume(self, *, overruled: bool) -> None:
        """Nothing may be left to train. `overruled`: someone who knew of its conclusion wants it to reach `until`."""
        pacer, seal = self.pacer, self.choice.seal
        # A copy that another arm was started from is not pinned, and the conclusion was not that arm's.
        stands = seal is not None and seal.concluded and seal.pinned and seal.total == pacer.total
        self.concluded = stands and not (overruled and pacer.cadence.until is not None)
        reached = pacer.last is not None and self.update >= pacer.last
        self.finished = reached or (self.concluded and pacer.cadence.until is None)

    def report(
        self, update: int, metrics: Metrics, now: float, *, inferred: bool = False, planned: bool = False
    ) -> None:
        """An `inferred` update is known only from its checkpoint."""
        self.write(UpdateEntry(update=update, metrics=metrics, inferred=inferred))
        if not self.reports or update > self.reports[-1][0]:
            self.reports[1:] = [(update, now)]
        loss, rate = metrics.get("loss"), metrics.get("lr")
        if isinstance(loss, str):  # as NaN and the infinities travel
            if not self.doubt:  # a script may save those weights before it is killed, and whole
                self.doubt = Doubt(max(update - 1, self.sealed or 0), f"the loss at update {update} was {loss}")
                self.emit(NoteDoubt(self.doubt))
            raise ContractError(self._describe_bad_loss(update, loss))
        if self._audit and not inferred:
            reading = Reading(loss, None if isinstance(rate, str) else rate, planned)
            self._act_on(self._audit, self._audit.check(update, reading))
        self._reports_loss |= loss is not None
        # A script may report after it saves, so only a whole update without a loss shows that it reports none.
        if loss is not None or (not self._reports_loss and update > self.choice.update + 1):
            self._prune(below=update)

    def end_of_reports(self) -> None:
        """The few that came may not follow from where the job began."""
        if self._audit:
            self._act_on(self._audit, self._audit.conclude())

    def tell_of_the_audit(self) -> None:
        if self._audit and not (self._audit_told or self.doubt) and (summary := self._audit.summary()):
            self._audit_told = True
            self.write(Remark(kind="boundary", message=summary))

    def distrust(self, reason: str, good: Found | None) -> NoReturn:
        """Stop the arm, and disown every checkpoint after the last `good` one."""
        self.doubt, self.newest = Doubt(good.update if good else 0, _IN_DOUBT), good
        self.emit(NoteDoubt(self.doubt))
        self.write(DistrustedEntry(update=self.doubt.after, problem=self.doubt.problem))
        raise ContractError(reason)

    def conclude(self) -> None:
        """The script is stopping by its own decision. That completes the arm, unless `until` asks for more."""
        self.concluded = True
        if self.newest and self.newest.update == self.update:
            self.emit(AmendSeal(self.newest, self._conclusion))
        if self.pacer.cadence.until is None:
            self.finish()

    def replan(self, total: int | None) -> None:
        self.pacer.total = total
        if total is not None and self.update >= total:
            self.finish()

    def start_over(self) -> None:
        """The script counts from update 1 again, with nothing saved yet."""
        self.update, self.finished, self.concluded = 0, False, False
        self.reports.clear()

    def finish(self) -> None:
        """The newest checkpoint is the last, and is kept for good."""
        self.finished = self._prune_due = True
        if self.newest and self.newest.update >= min(self.update, self.pacer.last or self.update):
            self.emit(AmendSeal(self.newest, {"pinned": True}))
            self._prune(below=self.newest.update + 1)

    # Checkpoints

    def new_seal(self, update: int, files: Files, *, asked: bool) -> Seal:
        self._refuse_if_in_doubt(update)
        last = self.finished and update >= self.update
        seal = Seal(update, files, dict(self.contract.terms), last, dict(self._versions), asked)
        return replace(seal, **self._conclusion) if self.concluded and update >= self.update else seal

    def saved(self, found: Found, seal: Seal, seconds: float, stall: float | None = None) -> None:
        """`stall` is how long training waited for a save in the background."""
        self._refuse_if_in_doubt(found.update)
        how = "" if stall is None else f", in the background after a pause of {stall:.2f} s"
        auto = self.pacer.cadence.between_failures is not None and not self.finished
        then = f" The next is due in {self.pacer.interval() / 60:.1f} minutes." if auto else ""
        message = f"Saved update {found.update} in {seconds:.1f} s{how}.{then}"
        waited = round(seconds if stall is None else stall, 3)
        self.write(
            SavedEntry(message=message, update=found.update, path=str(found.path), size=seal.size, seconds=waited)
        )
        self.newest = found if found.update >= (self.sealed or 0) else self.newest
        self.sealed_here.add(found)
        self._gone.discard(found)
        self._prune_due = True
        if self.finished:
            self.finish()

    def note_gone(self, found: Found, message: str) -> None:
        if found not in self._gone:
            self._gone.add(found)
            self.write(PrunedEntry(message=message, update=found.update))

    @property
    def _conclusion(self) -> dict[str, Any]:
        return {"concluded": True, "total": self.pacer.total, "pinned": True}

    def _refuse_if_in_doubt(self, update: int) -> None:
        if self.doubt:
            raise ContractError(f"Update {update} is not saved, as a check has failed.")

    def _prune(self, below: int) -> None:
        """A checkpoint counts only once a later update's loss has shown that its weights are any good."""
        if self.doubt or not self._prune_due or (self._audit and self._audit.undecided and not self.finished):
            return
        self._prune_due = below <= (self.sealed or 0)
        self.emit(Prune(Retention(self.pacer.cadence.keep, self.pacer.cadence.pins, self.own_limit), below))

    def _act_on(self, audit: Auditor, findings: Sequence[AuditFinding]) -> None:
        for finding in findings:
            if finding.severity == "mismatch" and not self.contract.lenient:
                self.write(Remark(kind="boundary", message=f"Boundary check failed. {finding.message}"))
                right = (found for found in self.sealed_here if found.update <= finding.good_until)
                self.newest = max(right, key=lambda found: found.update, default=self.choice.found)
                self._mismatch = None if self._refusal else finding
                self.distrust(self._describe_mismatch(finding), self.newest)
            self.write(Remark(kind="boundary" if finding.severity == "note" else "warning", message=finding.message))
        if audit.over:
            self.tell_of_the_audit()

    def _describe_mismatch(self, finding: AuditFinding) -> str:
        kept = "Nothing is saved." if self.newest is None else f"Update {self.newest.update} is saved."
        return f"{finding.message} {_ROTATED if self.newest in self._gone else kept} {_IF_INTENDED}"

    def _describe_bad_loss(self, update: int, loss: str) -> str:
        what = f"The loss at update {update} is {loss}."
        if self.newest is None:
            return f"{what} Nothing is saved."
        if self.newest.update < update - 1:
            return f"{what} Update {self.sealed} is saved."
        return f"{what} {self.newest.path} may hold the fault already: rename it, and a resume will use the one before."
