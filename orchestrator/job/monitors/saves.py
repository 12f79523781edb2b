"""Notices the checkpoints that a script writes in place, and hands each over once it is whole and at rest."""

import json
import logging
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from orchestrator.checkpoints.pointers import promote_copies
from orchestrator.clock import awake
from orchestrator.job.monitors.copies import Copier
from orchestrator.processes import is_being_written
from trainonce.chunk.events import Noticed, Settled, Swept, Unsealed, Vanished
from trainonce.chunk.inbox import Inbox
from trainonce.contract import WORLD_SIZE
from trainonce.errors import DamagedRecordError, TrainonceError
from trainonce.protocol import Committed
from trainonce.saving.checkpoints import Checkpoints, Choice, Examined, Judge, files_of
from trainonce.saving.pattern import Found
from trainonce.saving.seal import Files, measure, member, read_seal
from trainonce.storage import sync

log = logging.getLogger(__name__)
Marks = dict[str, tuple[int, int]]  # name -> size, modification time; only ever compared for change
_FAR_BEYOND = 4
NEVER_ATTACHED = (
    "The script saves Hugging Face Trainer checkpoints, but THE HOOK NEVER ATTACHED: nothing makes it save before a "
    "limit or resume from the right checkpoint. Its Python must be 3.10 or newer, have "
    "$TRAINONCE_SITE on PYTHONPATH, and run without -I, -E and -S. If this is intended, set `hook: false`."
)


@dataclass
class _Appearing:
    marks: Marks
    began: float
    changed: float
    judged: bool = False  # as it stands, it is not whole


class SavesMonitor:
    def __init__(
        self,
        checkpoints: Checkpoints,
        choice: Choice,
        inbox: Inbox,
        settle: float,
        versions: Path,
        *,
        hook: bool,
        copier: Copier | None = None,
    ) -> None:
        """`settle` is how long a checkpoint must stay unchanged. `hook` says that an HF Trainer would attach."""
        self._copier = copier
        self._copying = not checkpoints.shape.pattern.numbered or bool(choice.found and choice.found.kept)
        self._quiet = False
        self._logged_before = 0
        self._numbers: set[int] = set()  # in the names that the last look found, 0 included
        self.there_before: set[Found] = set()
        self._checkpoints = checkpoints
        self._inbox = inbox
        self._settle = settle
        self._versions = versions
        self._expects_hook = hook
        self._ranks: int | None = choice.seal.contract.get(WORLD_SIZE) if choice.seal else None
        self._last: int | None = None  # the update whose checkpoint has ended the training
        self._saves: dict[Found, _Appearing] = {}
        self._told: frozenset[Found] = frozenset()
        self._known: set[Found] = set()
        self._watched: dict[Found, Marks] = {}  # sealed ones that the script may write over
        self._over = threading.Event()
        self._by_itself: bool | None = None
        self._lag = 0.0
        self._awaited: Callable[[], bool] = lambda: False

    def allow_for_other_nodes(self, lag: float, awaited: Callable[[], bool]) -> None:
        """`awaited` says whether a save that should be there by the end is not."""
        self._lag, self._awaited = lag, awaited

    def take_stock(self) -> None:
        """For before the script can write."""
        present = self._checkpoints.find()
        self.there_before, self._known = set(present), set(present)
        if self._copier and self._copying:
            self._copier.take_stock()
        # A script that starts from zero comes to the oldest first.
        self._watched = {found: self._marks(found) for found in {*present[:1], *present[-2:]}}

    def run(self, heard_until: Callable[[], float]) -> None:
        """Until `close` or `sweep`. Every line of the logs from before `heard_until` is in the queue."""
        while not self._over.wait(min(self._settle / 5, 2.0)):
            try:
                self._look(heard_until())
            except OSError as error:
                log.warning("The checkpoints could not be looked at: %s", error)
        if self._by_itself is not None:
            try:
                swept = self._checkpoints.storage.patiently(self._sweep)
            except OSError as error:
                log.warning("The checkpoints could not be looked at: %s", error)
                swept = Swept()
            self._inbox.post(swept)

    def close(self) -> None:
        self._over.set()

    def stand_down(self) -> None:
        """The ranks tell of the saves from now on."""
        self._quiet = True

    def sweep(self, *, by_itself: bool) -> None:
        self._by_itself = by_itself
        self.close()

    def _look(self, heard_until: float) -> None:
        """A save waits until the log has been read as far as its end, since a line may disown it."""
        if self._quiet:
            return
        if copier := self._copier_at_work():
            copier.look(self._settle)
            return
        now = awake()
        saves = self._notice(now)
        for found, save in saves:
            overtaken, at_rest = found != saves[-1][0], now - save.changed >= self._settle
            if not save.judged and save.changed < heard_until and (overtaken or at_rest):
                with suppress(FileNotFoundError):  # the script has rotated it away
                    self._try(found, save, unknown_too=at_rest)

    def _copier_at_work(self) -> Copier | None:
        """Names count something else, such as epochs, if the log was far beyond the first before that appeared."""
        copier = self._copier
        if copier and copier.log and not (self._copying or self._known or self._saves):
            pattern, output = self._checkpoints.shape.pattern, self._checkpoints.output
            numbers = {found.update for path in pattern.paths(output) if (found := pattern.match(output, path))}
            first, self._numbers = min(numbers - self._numbers, default=None), numbers
            self._copying = first is not None and self._logged_before >= _FAR_BEYOND * (first + 1)
            if not self._copying:
                self._logged_before = copier.log.update
                copier.note_no_change()
        return copier if self._copying else None

    def _sweep(self) -> Swept:
        """What another node wrote just before its exit may not show here yet."""
        if self._quiet:
            return Swept()
        patience = awake() + (self._lag if self._by_itself else 0.0)
        while True:
            swept = self._look_for_the_last_time(by_itself=bool(self._by_itself))
            if awake() >= patience or not (swept.not_whole or self._awaited()):
                return swept
            time.sleep(min(self._settle / 5, 2.0))

    def _look_for_the_last_time(self, *, by_itself: bool) -> Swept:
        """After a kill, a layout that cannot be judged may be cut off anywhere."""
        if copier := self._copier_at_work():
            return Swept(copier.look_for_the_last_time(by_itself=by_itself))
        promote_copies(self._checkpoints)
        saves, not_whole = self._notice(awake()), {}
        for found, save in saves:
            if report := self._try(found, save, unknown_too=by_itself or found != saves[-1][0]):
                not_whole[found] = report.problems
        own = frozenset(found for found in self.there_before if not _was_asked_for(found)) if by_itself else frozenset()
        return Swept(not_whole, own)

    def _notice(self, now: float) -> list[tuple[Found, _Appearing]]:
        """Return the saves that are not sealed, oldest first."""
        present = self._checkpoints.find()
        for gone in self._known - set(present):
            self._inbox.post(Vanished(gone))
        self._known &= set(present)
        self._saves = {found: save for found, save in self._saves.items() if found in present}
        for found in present:
            if found in self._known and found not in self._watched:
                continue
            with suppress(FileNotFoundError):
                marks, earlier = self._marks(found), found in self.there_before
                if found in self._known and not _written_on(self._watched[found], marks, anew=earlier):
                    continue
                save = self._saves.setdefault(found, _Appearing(marks, now, now))
                if save.marks != marks:
                    save.marks, save.changed, save.judged = marks, now, False
        if self._told != self._saves.keys():
            self._told = frozenset(self._saves)
            self._inbox.post(Unsealed(self._told))
        return [(found, self._saves[found]) for found in reversed(present) if found in self._saves]

    def _try(self, found: Found, save: _Appearing, *, unknown_too: bool) -> Examined | None:
        """Hand it over if it is whole. Return the verdict on one that is not."""
        if (self._last is not None and found.update > self._last) or is_being_written(found.path):
            return None
        report, files = measure_if_whole(
            self._checkpoints.shape, found, save.marks, self._ranks, unknown_too=unknown_too
        )
        if files is None:
            save.judged = report.status == "invalid" and awake() - save.changed > 10 * self._settle
            if save.judged and any(other.update > found.update for other in self._saves):
                self._inbox.post(Noticed(f"{found.name} never became whole: {'; '.join(report.problems)}."))
            return report
        if self._marks(found) != save.marks:
            return None
        self._remark_on(found, report)
        ranks, versions = report.world_size, self._read_versions()
        try:
            reply = self._inbox.call(lambda me: Settled(me, found, files, save.began, save.changed, ranks, versions))
        except TrainonceError:  # the chunk is ending, and knows why
            save.judged = True
            return None
        if isinstance(reply, Committed) and reply.exit:
            self._last = max(self._last or 0, found.update)
        del self._saves[found]
        self._ranks, self._told = ranks or self._ranks, self._told - {found}
        self._known.add(found)
        self._watched = {old: marks for old, marks in self._watched.items() if old in self.there_before}
        self._watched[found] = save.marks
        return None

    def _remark_on(self, found: Found, report: Examined) -> None:
        if report.status == "unverified":
            why = report.problems[0]
            self._inbox.post(Noticed(f"A checkpoint was sealed only because it had stopped changing: {why}."))
        if self._expects_hook and (found.path / "trainer_state.json").exists():
            self._inbox.post(Noticed(NEVER_ATTACHED))

    def _read_versions(self) -> dict[str, str]:
        with suppress(OSError, ValueError):  # the environment may have no python3
            return dict(json.loads(self._versions.read_bytes()))
        return {}

    def _marks(self, found: Found) -> Marks:
        stats = {name: member(found.path, name).stat() for name in files_of(found, self._checkpoints.shape)}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def measure_if_whole(
    shape: Judge, found: Found, names: Collection[str], ranks: int | None, *, unknown_too: bool
) -> tuple[Examined, Files | None]:
    """Nothing says that the script has finished, so every checksum of its own is checked as the files are hashed."""
    report, known = shape.examine(found, ranks, quick=True), None
    if report.status == "valid":
        report, known = shape.examine_and_hash(found, ranks)
    if report.status == "invalid" or (report.status == "unverified" and not unknown_too):
        return report, None
    for name in names:
        sync(member(found.path, name))
    return report, measure(found.path, names, known)


def _written_on(sealed: Marks, now: Marks, *, anew: bool) -> bool:
    """Whether a save was made again or, unless `anew`, went on after a pause. The seal catches other changes."""
    changed = [name for name in sealed if now.get(name) != sealed[name]]
    again = len(changed) == len(sealed) and all(now.get(name, (-1,))[0] >= sealed[name][0] * 0.9 for name in sealed)
    grown = now != sealed and all(name in now and now[name][0] > sealed[name][0] for name in changed)
    return again or (grown and not anew)


def _was_asked_for(found: Found) -> bool:
    try:
        return read_seal(found.path).asked
    except DamagedRecordError:  # the script has rotated it away
        return False
