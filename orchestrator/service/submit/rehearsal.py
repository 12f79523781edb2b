"""`submit --rehearse`: two scratch arms, of which one is stopped and resumed, on the real cluster."""

import re
import tempfile
import uuid
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.armdir.folders import hide_from_git
from orchestrator.armdir.journal import read_journal
from orchestrator.armdir.runtime import installed_runtime
from orchestrator.chain.advance import Chain
from orchestrator.checkpoints.comparison import lost_state
from orchestrator.checkpoints.shape import shape_of
from orchestrator.checkpoints.weights import WeightsError, write_weights
from orchestrator.errors import ImpossibleError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.observation import JobStatus, Observation
from orchestrator.model.records import AmendRequest, ArmRecord, Ending
from orchestrator.model.secrets import Masker
from orchestrator.progress import Progress, unwatched
from orchestrator.rules.exactness import Trace, compare
from orchestrator.rules.state import state_of
from orchestrator.schemas.bodies import RehearseBody
from orchestrator.schemas.views import Rehearsed
from orchestrator.service import requests
from orchestrator.service.context import Context
from orchestrator.service.submit.admission import store_code
from orchestrator.service.submit.command import require_programs
from orchestrator.service.submit.submission import resolve_campaign
from orchestrator.spec.resolve import ResolvedArm
from trainonce.entries import Entry, RandomnessEntry, ResumedEntry, UpdateEntry
from trainonce.hashing import hash_files, hash_json
from trainonce.saving.digests import digest_of
from trainonce.saving.kept import is_ours
from trainonce.saving.pattern import Found
from trainonce.saving.seal import Files, member, read_seal
from trainonce.storage import Storage

LONGEST_JOB = 30 * 60.0


def rehearse(context: Context, body: RehearseBody, progress: Progress = unwatched) -> list[Rehearsed]:
    """Nothing goes in the database. With no arm named, the first stands for all."""
    arms = [arm.counted(checked=arm.spec.branch is None) for arm in resolve_campaign(context, body)]
    require_programs(arms)
    keeps_time = any(re.match(r"(arms\..+\.)?resources\.time=", each) for each in body.set)
    chosen = arms if body.arms else arms[:1]
    return [_Rehearsal(context, arm, body.updates, keeps_time=keeps_time).run(progress) for arm in chosen]


class _Rehearsal:
    def __init__(self, context: Context, arm: ResolvedArm, updates: int, *, keeps_time: bool) -> None:
        self._arm, self._site, self._by, self._clock = arm, context.settings.site(), context.actor, context.clock
        self._updates = max(1, min(updates, (arm.spec.target or 2 * updates) // 2))
        self._folder = Path(arm.spec.root, ".trainonce", "rehearsals", uuid.uuid4().hex[:8])
        self._time = arm.spec.resources.time if keeps_time else min(arm.spec.resources.time or LONGEST_JOB, LONGEST_JOB)
        self._scheduler = context.schedulers(arm.spec.scheduler, self._site)
        self._home = context.settings.make_home()
        self._begun: list[ArmDirectory] = []

    def run(self, progress: Progress) -> Rehearsed:
        spec = self._arm.spec
        hide_from_git(Path(spec.root, ".trainonce"))
        try:
            report = self._rehearse(progress)
        except ImpossibleError as error:
            report = Rehearsed(
                campaign=spec.campaign,
                name=spec.name,
                verdict="failed",
                summary=Masker([spec])(str(error)),
                missing=[],
                notes=[],
            )
        finally:
            for directory in self._begun:  # also at Ctrl-C
                directory.request(lambda history: requests.cancel(history, self._by, self._clock.now(), now=True))
                self._mend(directory)
        if clean := report.verdict == "exact" and not report.files_differ:
            Storage().remove(self._folder)
        return report.model_copy(update={"folder": None if clean else str(self._folder)})

    def _rehearse(self, progress: Progress) -> Rehearsed:
        spec = self._arm.spec
        resumed = self._begin("resumed", self._updates)
        (first,) = self._finish([resumed], ["the job that stops"], progress)
        stop = first.sealed or 0
        until = min(update for update in (stop + self._updates, spec.target, first.total) if update)
        if until <= stop:
            raise ImpossibleError(
                f"The script's first checkpoint is its last, at update {stop}. It must train on beyond that."
            )
        further = AmendRequest(
            time=self._clock.now(), by=self._by, reason="Go on.", spec=self._scratch("resumed", until)
        )
        resumed.request(lambda _: further)
        unbroken = self._begin("unbroken", until)
        second, whole = self._finish([resumed, unbroken], ["the job that resumes", "the unbroken job"], progress)
        progress("Comparing", 0, 0)
        last = second.sealed if second.sealed == whole.sealed else None
        comparison = compare(
            _trace(unbroken, last), _trace(resumed, last), stop, _lost_in_files(unbroken, resumed, last)
        )
        warnings = dict.fromkeys(each.message for each in _entries(resumed) if each.kind == "warning" and each.message)
        if any(isinstance(entry, ResumedEntry) for entry in _entries(unbroken)):
            comparison = replace(
                comparison,
                verdict="unknown",
                summary="The unbroken run was itself cut short. Give it more with --set resources.time.",
            )
        return Rehearsed(
            campaign=spec.campaign,
            name=spec.name,
            **{**asdict(comparison), "notes": [*comparison.notes, *map(Masker([spec]), warnings)]},
            stopped_at=stop,
            compared_until=min(second.sealed or 0, whole.sealed or 0),
            startup_seconds=whole.startup_seconds,
            resume_seconds=second.startup_seconds,
            update_seconds=whole.pace,
            save_seconds=max(each.save_seconds or 0.0 for each in (first, second, whole)) or None,
        )

    def _scratch(self, role: str, until: int) -> ArmSpec:
        """It keeps its name, which the command may use, and so each role has a root of its own."""
        spec = self._arm.spec
        changes = {
            "root": str(self._folder / role),
            "rehearse_until": until,
            "after": None,
            "evaluate": None,
            "branch": None,
            "policy": spec.policy.model_copy(
                update={"max_failures": 1, "max_running": None, "max_gpu_hours": None, "on_mismatch": "warn"}
            ),
            "checkpoints": spec.checkpoints.model_copy(
                update={"every": None, "first": None, "pin": [], "keep": 1, "best": None}
            ),
            "resources": spec.resources.model_copy(  # bytes can be compared only within one shape
                update={"time": self._time, "time_min": None, "shorten": False, "alternatives": [], "queue_ahead": 0.0}
            ),
        }
        return spec.model_copy(update=changes)

    def _begin(self, role: str, until: int) -> ArmDirectory:
        spec = self._scratch(role, until)
        store_code(ResolvedArm(spec, self._arm.code), self._home)
        directory = ArmDirectory(spec.directory)
        directory.bind(
            ArmRecord(
                id=str(uuid.uuid4()),
                campaign_id=str(uuid.uuid4()),
                time=self._clock.now(),
                by=self._by,
                site=self._site,
                spec=spec,
                runtime=installed_runtime(),
            )
        )
        self._begun.append(directory)
        return directory

    def _finish(self, directories: list[ArmDirectory], roles: list[str], progress: Progress) -> list[Ending]:
        """The files are read often, and Slurm is asked seldom."""
        ask_at, jobs = 0.0, dict[str, JobStatus]()
        while True:
            if self._clock.monotonic() >= ask_at:
                ask_at = self._clock.monotonic() + min(self._site.lease_ttl, 60.0)
                jobs = {token: job for directory in directories for token, job in self._mend(directory).items()}
            histories = [directory.history() for directory in directories]
            for role, history in zip(roles, histories, strict=True):
                if history.halt:
                    raise ImpossibleError(f"In {role}: {history.halt.reason}")
            endings = [history.completion for history in histories if history.completion]
            if any(ending.sealed is None for ending in endings):
                raise ImpossibleError(
                    "The command ended, and no checkpoint was found. Have the script save its model and optimizer, "
                    "or set checkpoints.path."
                )
            if len(endings) == len(histories):
                return endings
            progress(
                f"Waiting for {' and '.join(roles)}. "
                f"{state_of(next(each for each in histories if each.goes_on), jobs)[1].rstrip('.')}",
                0,
                0,
            )
            self._clock.sleep(0.2)

    def _mend(self, directory: ArmDirectory) -> Observation:
        chain = Chain(directory, self._scheduler, self._clock)
        chain.advance(jobs := chain.observe())
        return jobs


def _entries(directory: ArmDirectory) -> list[Entry]:
    journals = (directory.allocation(each.number).journal for each in directory.history().allocations if each.started)
    return [entry for journal in journals for entry, _ in read_journal(journal)]


def _trace(directory: ArmDirectory, last: int | None) -> Trace:
    trace = Trace()
    for entry in _entries(directory):
        if isinstance(entry, UpdateEntry):
            trace.metrics.setdefault(entry.update, {}).update(entry.metrics)
        elif isinstance(entry, RandomnessEntry):
            trace.randomness.update({(entry.update, entry.rank, name): state for name, state in entry.states.items()})
    if checkpoint := _checkpoint(directory, last):
        trace.files = {name: digest_of(file) for name, file in _scripts_files(checkpoint).items()}
        trace.weights = _weights_digest(checkpoint, directory.paths.folder)
    return trace


def _checkpoint(directory: ArmDirectory, update: int | None) -> Found | None:
    found = shape_of(directory.history().spec).pattern.find(directory.paths.attempt(1).output)
    return next((each for each in found if each.update == update), None)


def _scripts_files(checkpoint: Found) -> Files:
    return {name: file for name, file in read_seal(checkpoint.path).files.items() if not is_ours(name)}


def _lost_in_files(unbroken: ArmDirectory, resumed: ArmDirectory, update: int | None) -> list[str]:
    one, other = _checkpoint(unbroken, update), _checkpoint(resumed, update)
    if not (one and other):
        return []
    files = _scripts_files(other)
    changed = [name for name, file in _scripts_files(one).items() if files.get(name, file) != file]
    return list(filter(None, (lost_state(member(one.path, name), member(other.path, name)) for name in changed)))


def _weights_digest(checkpoint: Found, folder: Path) -> str | None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch, suppress(WeightsError):
        write_weights(checkpoint.path, Path(scratch), item=None)
        files = sorted(Path(scratch).glob("*.safetensors"))
        return hash_json(hash_files(files)) if files else None
    return None
