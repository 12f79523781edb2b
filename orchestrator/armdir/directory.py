"""Reading and writing the records of one arm directory. Those of its history are created once and never changed."""

import errno
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import ValidationError

from orchestrator.armdir import privacy
from orchestrator.armdir.journal import read_journal
from orchestrator.model.history import Allocation, History
from orchestrator.model.paths import AllocationPaths, ArmPaths
from orchestrator.model.records import (
    KINDS,
    ArmRecord,
    Due,
    Ending,
    Evaluated,
    Intent,
    Request,
    RestartRequest,
    Start,
    Stored,
    Submission,
    Unanswered,
    UnknownRequest,
)
from trainonce.entries import DistrustedEntry, ResumedEntry, SavedEntry
from trainonce.errors import DamagedRecordError, NewerFormatError
from trainonce.saving.checkpoints import Doubt
from trainonce.storage import Record, Storage, outline_of, sync

StoredT = TypeVar("StoredT", bound=Stored)
_MODELS: dict[str, type[Stored]] = {
    "arm.json": ArmRecord,
    "intent.json": Intent,
    "unanswered.json": Unanswered,
    "submitted.json": Submission,
    "started.json": Start,
    "outcome.json": Ending,
    "due.json": Due,
    "result.json": Evaluated,
}


class ArmDirectory:
    """An arm directory as one of its attempts sees it."""

    def __init__(
        self, folder: Path, storage: Storage | None = None, attempt: int = 1, *, in_a_job: bool = False
    ) -> None:
        """A job must end in good order whatever a later release writes. A command refuses what it cannot read."""
        self.paths = ArmPaths(folder)
        self.storage = storage or Storage()
        self.attempt = attempt
        self._in_a_job = in_a_job
        # For a running job, which outlives an upgrade. Nobody else may act on a spec that is only partly understood.
        self.passes_over_new_keys = False
        self.records: dict[str, Record] = {}  # all that were read, by their path in the arm's folder
        self._known: dict[str, Stored] = {}
        self._requests: tuple[Request, ...] = ()
        self._allocation_paths: dict[int, AllocationPaths] = {}

    @property
    def whole(self) -> "ArmDirectory":
        """The attempt's, if this is one evaluation's view of it."""
        return self

    def attempts(self) -> list["ArmDirectory"]:
        """All so far, oldest first."""
        count = 1 + sum(isinstance(request, RestartRequest) for request in self._read_requests())
        return [self.of_attempt(number) for number in range(1, count + 1)]

    def of_attempt(self, number: int) -> "ArmDirectory":
        if number == self.attempt:
            return self
        other = ArmDirectory(self.paths.folder, self.storage, number, in_a_job=self._in_a_job)
        other.passes_over_new_keys, other.records = self.passes_over_new_keys, self.records
        return other

    def allocation(self, number: int) -> AllocationPaths:
        if number not in self._allocation_paths:
            self._allocation_paths[number] = self.paths.attempt(self.attempt).allocation(number)
        return self._allocation_paths[number]

    def arm(self) -> ArmRecord | None:
        return self._read(self.paths.record, ArmRecord)

    def exists(self) -> bool:
        """Whether there is a history to read."""
        return self.arm() is not None

    def history(self, *, allocations: bool = True) -> History:
        """Without its `allocations` it tells only what the requests say, at a cost that does not grow with them."""
        arm = self.arm()
        if arm is None:
            raise DamagedRecordError(f"{self.paths.record} is missing. Is its file system mounted?")
        found = tuple(self.allocations()) if allocations else ()
        # Read last, so that a request is never older than the outcomes that it accounts for.
        return History(arm, self._read_requests(), found, self.attempt).as_rolled_back()

    def allocations(self, first: int = 1) -> Iterator[Allocation]:
        """Counts up until a record is missing, since listings can be stale."""
        while allocation := self._read_allocation(first):
            yield allocation
            first += 1

    def gap(self, before: float = math.inf) -> Path | None:
        """A record that is missing though a later one is there, as after a purge. It may also be slow to show.

        Of an allocation that has ended, the start counts only if it saved something, and ended `before` that time.
        """
        history = self.history()
        count, following = len(history.requests), self.paths.request(len(history.requests) + 1)
        later = any(name > following.name for name in self.storage.names(self.paths.control))
        if (later or any(each.intent.requests > count for each in history.allocations)) and not self._read_request(
            following
        ):
            return following
        for each in history.allocations:
            if each.ending and each.ending.sealed and each.ending.time < before and not each.start:
                return self.allocation(each.number).started
        beyond = self.allocation(len(history.allocations) + 1)
        traces = (
            beyond.submitted,
            beyond.started,
            beyond.outcome,
            self.allocation(len(history.allocations) + 2).folder,
        )
        return (
            beyond.intent if any(map(self.storage.exists, traces)) and not self.storage.exists(beyond.intent) else None
        )

    def is_slow_to_show(self, record: Path) -> bool:
        """A host that has looked for a name in vain denies it for a while, though a listing has it already."""
        storage, folder = self.storage, record.parent
        hidden = record if storage.exists(folder) else folder
        return storage.exists(record) or hidden.name in storage.names(hidden.parent)

    def is_deleted(self) -> bool:
        """A purge leaves the folders of the records. The arm's own says nothing, since any save makes it again."""
        traces = self.paths.control, self.paths.record, self.paths.lease, self.paths.attempt(1).allocations
        return not any(map(self.storage.exists, traces))

    def restore(self, records: Mapping[str, Record]) -> list[str]:
        """Put back those that are gone, and return their names. Nothing is put back of an arm that was deleted."""
        restored = []
        for name, record in [*records.items()]:
            path = self.paths.folder / name
            if not (self.storage.exists(path) or self.is_deleted()):
                self.storage.make_folder(path.parent)
                model = KINDS.get(record.get("kind", ""), UnknownRequest) if "kind" in record else _MODELS[path.name]
                if self.storage.create(path, record, privacy.outline(model.model_validate(record, extra="ignore"))):
                    restored.append(name)
        return restored

    def knows_a_job_after(self, number: int) -> bool:
        """From what has been read before, for when storage fails."""
        others = (self.allocation(each) for each in itertools.count(1) if each != number)
        known = itertools.takewhile(lambda paths: str(paths.intent) in self._known, others)
        return any(str(paths.submitted) in self._known and str(paths.started) not in self._known for paths in known)

    def bind(self, arm: ArmRecord) -> bool:
        """Make this folder the arm's. False if it is another's."""
        self.storage.make_folder(self.paths.control)
        if self._create(self.paths.record, arm):
            return True
        if (bound := self.arm()) is None or bound.id != arm.id:
            return False
        # Whoever wrote the record may have died before its outline was there, or its name was durable.
        self.storage.replace(outline_of(self.paths.record), privacy.outline(arm) or {})
        self.storage.patiently(lambda: sync(self.paths.folder))
        return True

    def tighten(self) -> None:
        if privacy.is_exposed(self.paths):
            privacy.tighten(self.paths, [attempt.history() for attempt in self.attempts()])

    def append(self, seen: History, request: Request) -> bool:
        """Add a request, unless one was added since `seen` was read."""
        if request.level > seen.level:
            raise ValueError(f"The arm's jobs do not know `{request.kind}`. Add it with pin_and_request().")
        self._make_folder(self.paths.control)
        return self._create(self.paths.request(len(seen.requests) + 1), request)

    def request(self, decide: Callable[[History], Request | None]) -> Request | None:
        """Add what `decide` makes of the newest attempt, deciding again if someone else gets in first."""
        while True:
            history = self.attempts()[-1].history()
            if history.replaced_by:
                continue
            request = decide(history)
            if request is None or self.append(history, request):
                return request

    def intend(self, number: int, intent: Intent) -> bool:
        self._make_folder(self.allocation(number).folder)
        return self._create(self.allocation(number).intent, intent)

    def record_submission(self, number: int, submission: Submission) -> None:
        self._create(self.allocation(number).submitted, submission)

    def record_no_answer(self, number: int, reason: str) -> None:
        self._create(self.allocation(number).unanswered, Unanswered(reason=reason))

    def start(self, number: int, start: Start) -> bool:
        return self._create(self.allocation(number).started, start)

    def end(self, number: int, ending: Ending) -> bool:
        return self._create(self.allocation(number).outcome, ending)

    def note_ahead(self, number: int, since: float | None) -> None:
        path = self.allocation(number).ahead
        self.storage.remove(path) if since is None else self.storage.replace(path, {"time": since})

    def ahead_since(self, number: int) -> float | None:
        return (self.storage.read(self.allocation(number).ahead) or {}).get("time")

    def note_ready(self, number: int) -> None:
        self.storage.replace(self.allocation(number).ready, {})

    def is_ready(self, number: int) -> bool:
        return self.storage.exists(self.allocation(number).ready)

    def sealed_by(self, number: int) -> int | None:
        """From the journal: the newest checkpoint that an allocation resumed from or saved."""
        sealed = 0
        kinds, journal = SavedEntry | ResumedEntry | DistrustedEntry, self.allocation(number).journal
        for entry in self.storage.patiently(lambda: [e for e, _ in read_journal(journal) if isinstance(e, kinds)]):
            sealed = entry.update if isinstance(entry, DistrustedEntry) else max(sealed, entry.update)
        return sealed or None

    def hooked(self) -> bool:
        """Whether the ranks attached, the last time that the attempt trained."""
        record = self.storage.read(self.paths.attempt(self.attempt).contract)
        return record is not None and record.get("hooked", True)

    def terms(self) -> dict[str, Any]:
        """Of the contract, the last time that the attempt trained."""
        return dict((self.storage.read(self.paths.attempt(self.attempt).contract) or {}).get("terms", {}))

    def note_training(self, terms: dict[str, Any], *, hooked: bool) -> None:
        self.storage.replace(self.paths.attempt(self.attempt).contract, {"terms": terms, "hooked": hooked})

    def doubt(self) -> Doubt | None:
        """Stands from a failed check until the checkpoints that it disowns are in quarantine."""
        record = self.storage.read(self.paths.attempt(self.attempt).doubt)
        return Doubt(record["after"], record["problem"]) if record else None

    def note_doubt(self, doubt: Doubt) -> None:
        self.storage.replace(self.paths.attempt(self.attempt).doubt, vars(doubt))

    def clear_doubt(self) -> None:
        self.storage.remove(self.paths.attempt(self.attempt).doubt)

    def _make_folder(self, folder: Path) -> None:
        if self.is_deleted():
            raise FileNotFoundError(errno.ENOENT, "The arm's directory is gone", str(self.paths.folder))
        self.storage.make_folder(folder)

    def _read_allocation(self, number: int) -> Allocation | None:
        paths = self.allocation(number)
        intent = self._read(paths.intent, Intent)
        if intent is None:
            return None
        # Against the order of writing, so that no record is seen without those before it.
        ending = self._read(paths.outcome, Ending)
        start = self._read(paths.started, Start)
        submission = self._read(paths.submitted, Submission)
        unanswered = None if submission or start else self._read(paths.unanswered, Unanswered)
        ahead = start.ahead_since if start else self.ahead_since(number) if intent.behind else None
        return Allocation(number, intent, submission, start, ending, unanswered, ahead)

    def _read_requests(self) -> tuple[Request, ...]:
        requests = whole = self._requests  # threads share this object, so it is replaced and never changed
        while request := self._read_request(self.paths.request(len(requests) + 1)):
            requests += (request,)
        while any(request.through > len(requests) for request in requests[len(whole) :]):
            requests = requests[:-1]
        self._requests = requests
        return requests

    def _read_request(self, path: Path) -> Request | None:
        if str(path) in self._known:
            return cast(Request, self._known[str(path)])
        record = self.storage.read(path)
        if record is None:
            return None
        kind = record.get("kind")
        if isinstance(kind, str) and kind in KINDS:
            return self._parse(path, record, KINDS[kind])
        if isinstance(kind, str) and not self._in_a_job:
            raise NewerFormatError(
                f"{path} is a request of the kind {kind!r}, which this release does not know. Upgrade trainonce."
            )
        return self._parse(path, record, UnknownRequest)

    def _create(self, path: Path, record: Stored) -> bool:
        return self.storage.create(path, record.model_dump(mode="json"), privacy.outline(record))

    def _read(self, path: Path, model: type[StoredT]) -> StoredT | None:
        if str(path) in self._known:
            return cast(StoredT, self._known[str(path)])
        record = self.storage.read(path)
        return None if record is None else self._parse(path, record, model)

    def _parse(self, path: Path, record: Record, model: type[StoredT]) -> StoredT:
        try:
            parsed = model.model_validate(record, extra="ignore" if self.passes_over_new_keys else None)
        except ValidationError as error:
            detail = error.errors()[0]
            raise DamagedRecordError(
                f"{path} is damaged: {detail['loc']}: {detail['msg']}. Restore it from a backup."
            ) from None
        self._known[str(path)] = parsed
        self.records[str(path)[len(str(self.paths.folder)) + 1 :]] = record
        return parsed
