"""Notices the checkpoints that a script writes in place, and seals each once it is whole and at rest."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from orchestrator.checkpoints.inspection import Report
from orchestrator.checkpoints.pointers import promote_copies
from orchestrator.clock import awake
from orchestrator.processes import is_being_written
from trainonce.chunk.ledger import Ledger
from trainonce.contract import WORLD_SIZE
from trainonce.saving.pattern import Found
from trainonce.saving.seal import measure, member
from trainonce.storage import sync

Marks = dict[str, tuple[int, int]]  # name -> size, modification time; only ever compared for change
NEVER_ATTACHED = (
    "The script saves Hugging Face Trainer checkpoints, but THE HOOK NEVER ATTACHED: nothing makes it save before a "
    "limit or resume from the right checkpoint. Its Python must be 3.10 or newer, have "
    "$TRAINONCE_SITE on PYTHONPATH, and run without -I, -E and -S. If this is intended, set `hook: false`."
)


@dataclass
class _Save:
    marks: Marks
    began: float
    changed: float
    judged: bool = False  # as it stands, it is not whole


class Sealer:
    def __init__(
        self, ledger: Ledger, settle: float, on_save: Callable[[int, float, float], None], *, expects_hook: bool
    ) -> None:
        self.count = 0  # of the checkpoints that it has sealed
        self.torn: str | None = None
        self.newest_began = 0.0
        self.there_before: set[Found] = set()
        self._ledger = ledger
        self._checkpoints = ledger.checkpoints
        self._settle = settle
        self._on_save = on_save
        self._expects_hook = expects_hook
        self._saves: dict[Found, _Save] = {}
        self._known: set[Found] = set()
        self._watched: dict[Found, Marks] = {}  # sealed ones that the script may write over

    @property
    def saving(self) -> bool:
        """Whether a checkpoint newer than the sealed ones has appeared."""
        return any(found.update > (self._ledger.sealed or 0) for found in list(self._saves))

    def start(self) -> None:
        present = self._checkpoints.find()
        self.there_before, self._known = set(present), set(present)
        # A script that starts from zero comes to the oldest first.
        self._watched = {found: self._marks(found) for found in {*present[:1], *present[-2:]}}

    def look(self, heard_until: float) -> None:
        """A save waits until the log has been read as far as its end."""
        now = awake()
        saves = self._notice(now)
        for found, save in saves:
            overtaken = found != saves[-1][0]
            if not save.judged and save.changed < heard_until and (overtaken or now - save.changed >= self._settle):
                with suppress(FileNotFoundError):  # the script has rotated it away
                    self._try(found, save, unknown_too=not overtaken or now - save.changed >= self._settle)

    def sweep(self, *, by_itself: bool) -> None:
        """After a kill, a layout that cannot be judged may be cut off anywhere."""
        promote_copies(self._checkpoints)
        saves = self._notice(awake())
        for found, save in saves:
            report = self._try(found, save, unknown_too=by_itself or found != saves[-1][0])
            if report and found in self._saves:
                problems = "; ".join(report.problems)
                self.torn = f"{found.name}: {problems}" if found.update > (self._ledger.sealed or 0) else self.torn
                place = {"update": found.update, "was": str(found.path), "path": str(found.path)}
                self._ledger.record(
                    "rejected", f"{found.name} is not whole: {problems}.", **place, problems=report.problems
                )
        self.torn = self.torn if saves and saves[-1][0] in self._saves else None

    def went_back(self, sign: str) -> NoReturn:
        choice = self._ledger.choice
        self._ledger.distrust(
            f"THE SCRIPT DID NOT RESUME from update {choice.update}: {sign}. Tell it where to resume with "
            "`resume_args` or {{checkpoint}}, or name its pointer file in checkpoints.latest.",
            choice.found,
        )

    def _notice(self, now: float) -> list[tuple[Found, _Save]]:
        """Return the saves that are not sealed, oldest first."""
        ledger, present = self._ledger, self._checkpoints.find()
        for gone in self._known - set(present) - ledger.deleted:
            ledger.record("pruned", f"{gone.name} was removed by the script, or by hand.", update=gone.update)
        self._known &= set(present)
        self._saves = {found: save for found, save in self._saves.items() if found in present}
        for found in present:
            if found in self._known and found not in self._watched:
                continue
            with suppress(FileNotFoundError):
                marks = self._marks(found)
                if found in self._known and not _written_on(
                    self._watched[found], marks, anew=found in self.there_before
                ):
                    continue
                if found.update < ledger.choice.update:
                    self.went_back(f"it wrote {found.name}")
                save = self._saves.setdefault(found, _Save(marks, now, now))
                if save.marks != marks:
                    save.marks, save.changed, save.judged = marks, now, False
        return [(found, self._saves[found]) for found in reversed(present) if found in self._saves]

    def _try(self, found: Found, save: _Save, *, unknown_too: bool) -> Report | None:
        """Seal it if it is whole. Return the verdict, if one was reached."""
        ledger = self._ledger
        if (ledger.finished and found.update > (ledger.sealed or 0)) or is_being_written(found.path):
            return None
        earlier = ledger.choice.seal.contract if ledger.choice.seal else {}
        ranks = {**earlier, **ledger.contract.terms}.get(WORLD_SIZE)
        report = self._checkpoints.shape.examine(found, ranks, quick=True)
        if report.status == "valid":
            report = self._checkpoints.shape.examine(found, ranks)
        if report.status == "invalid" or (report.status == "unverified" and not unknown_too):
            save.judged = report.status == "invalid" and awake() - save.changed > 10 * self._settle
            if save.judged and any(other.update > found.update for other in self._saves):
                ledger.warn(f"{found.name} never became whole: {'; '.join(report.problems)}.")
            return report
        for name in save.marks:
            sync(member(found.path, name))
        files = measure(found.path, save.marks)
        if self._marks(found) != save.marks:
            return None
        self._remark_on(report)
        new = found.update > (ledger.sealed or 0)
        if found.update == ledger.choice.update:
            ledger.warn(
                f"The script wrote {found.name} again, though it was to resume from there. DID IT START FROM ZERO?"
            )
        if new:
            self._on_save(found.update, save.began, save.changed)
        seal = ledger.new_seal(found.update, files)
        ledger.wait_for_lease()
        self._checkpoints.seal_in_place(found.path, seal)
        del self._saves[found]
        self._known.add(found)
        ledger.saved(found, seal, save.changed - save.began)
        self._watched = {
            **{old: self._watched[old] for old in self._watched.keys() & self.there_before},
            found: save.marks,
        }
        if ledger.pacer.last is not None and found.update >= ledger.pacer.last:
            ledger.finish()
        self.count += new
        self.newest_began = save.began if new else self.newest_began
        return report

    def _remark_on(self, report: Report) -> None:
        if report.world_size:
            self._ledger.contract.terms.setdefault(WORLD_SIZE, report.world_size)
        if report.status == "unverified":
            self._ledger.warn(f"A checkpoint was sealed only because it had stopped changing: {report.problems[0]}.")
        if self._expects_hook and (report.path / "trainer_state.json").exists():
            self._ledger.warn(NEVER_ATTACHED)

    def _marks(self, found: Found) -> Marks:
        stats = {name: member(found.path, name).stat() for name in self._checkpoints.shape.names_in(found)}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def _written_on(sealed: Marks, now: Marks, *, anew: bool) -> bool:
    """Whether a save was made again or, unless `anew`, went on after a pause. The seal catches other changes."""
    changed = [name for name in sealed if now.get(name) != sealed[name]]
    again = len(changed) == len(sealed) and all(now.get(name, (-1,))[0] >= sealed[name][0] * 0.9 for name in sealed)
    grown = now != sealed and all(name in now and now[name][0] > sealed[name][0] for name in changed)
    return again or (grown and not anew)
