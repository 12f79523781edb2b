"""One chunk of training, under the lease: check, launch, watch, stop, and say how it ended."""

import math
import time
from dataclasses import replace
from functools import partial

from orchestrator.armdir.curve import read_curve
from orchestrator.armdir.lease import Lease
from orchestrator.armdir.workspace import restore_code
from orchestrator.chain.pruning import checkpoints_of
from orchestrator.job.ending import Blame, examine
from orchestrator.job.lifecycle import Result
from orchestrator.job.loop import Loop
from orchestrator.job.monitors.requests import cadence_of
from orchestrator.job.start.crew import HeadStart
from orchestrator.job.start.launch import plan_launch
from orchestrator.job.start.leeway import leeway_of
from orchestrator.job.start.overlap import will_be_held
from orchestrator.job.start.preflight import Preflight, checks_of_inputs
from orchestrator.job.start.verification import Verification
from orchestrator.job.this_job import ThisJob
from orchestrator.model.history import History
from orchestrator.model.placeholders import is_told_to_resume
from orchestrator.model.records import Ending, Outcome
from orchestrator.rules.audit import Audit
from orchestrator.rules.exits import Exit, judge
from trainonce.chunk.account import Account
from trainonce.chunk.pacing import Pacer, Timings
from trainonce.chunk.state import Outset
from trainonce.chunk.watched import Manner
from trainonce.contract import WORLD_SIZE, Contract
from trainonce.entries import Remark
from trainonce.errors import ContractError, DamagedRecordError, NewerFormatError, SupersededError
from trainonce.saving.checkpoints import Choice, Doubt
from trainonce.saving.kept import is_a_place, read_note
from trainonce.saving.pattern import Found

_BLAMES_A_NODE = (Outcome.CRASHED, Outcome.HANG, Outcome.NODE_FAILURE)


class Chunk:
    def __init__(self, job: ThisJob, lease: Lease, head_start: HeadStart) -> None:
        self._head_start = head_start
        self._job = job
        self._lease = lease
        self._history = history = job.directory.history()
        self._checkpoints = checkpoints_of(job.directory, history, lease)
        earlier = Timings(*(_measured(history, f"{what}_seconds") for what in ("update", "save", "stall")))
        self._pacer = Pacer(cadence_of(history), earlier)
        self._preflight = Preflight(job.directory, history, self._checkpoints, job.journal)

    def run(self) -> Result:
        self._job.journal.reserve_room()
        result = self._try(hopeful=True) or self._try(hopeful=False)
        assert result is not None
        return result

    def _try(self, *, hopeful: bool) -> Result | None:
        """None if something was not as hoped. Nothing has been trained or moved then."""
        job, history, patiently = self._job, self._history, self._checkpoints.storage.patiently
        head_start, checked = self._head_start, self._head_start.inputs_as_of
        inputs = [] if checked and checked.spec == history.spec else checks_of_inputs(history.spec)
        try:
            choice, contract, checks = patiently(
                lambda: (hopeful and self._preflight.hope(inputs)) or (*self._preflight.check(), [])
            )
            if restored := patiently(lambda: restore_code(history)):
                job.journal.write(Remark(kind="warning", message=restored))
            hooked, address = job.directory.hooked(), job.placement.address
            turns = history.turns_at(choice.update)
            unverified = len(checks) > len(inputs)
            held = unverified and patiently(lambda: will_be_held(history, self._checkpoints, choice, hooked=hooked))
            launch = patiently(
                lambda: plan_launch(
                    history,
                    job.number,
                    choice.path,
                    address,
                    hooked=hooked,
                    turns=turns,
                    unverified=held,
                    port=head_start.port,
                )
            )
            outset = patiently(lambda: self._outset(choice, contract))
        except DamagedRecordError:
            if hopeful:  # the hashing has not had its say
                return None
            raise
        except (ContractError, NewerFormatError) as error:
            return self._result(Exit(clean=False, refusal=str(error)), Blame())
        except OSError as error:  # perhaps only this node lacks a mount, and no checkpoint is to blame
            job.journal.probe()
            end = Exit(clean=False, failure=f"The job could not start: {error}.", disk_full=job.journal.disk_full)
            return self._result(end, Blame(node=job.placement.host))
        verification = Verification(checks, len(inputs))
        crew = head_start.crew_for(history, launch)
        loop = Loop(job, history, self._lease, self._checkpoints, outset, crew, verification)
        settle = partial(patiently, partial(self._preflight.settle_early, choice)) if held else None
        loop.run(partial(self._preflight.commit, choice, contract), settle)
        if self._lease.superseded:
            job.journal.release_room()
            raise SupersededError("Another allocation has taken over the lease.")
        if verification.passed is False and loop.ranks_dead:
            return None
        return self._conclude(loop)

    def _outset(self, choice: Choice, contract: Contract) -> Outset:
        directory, history, spec = self._job.directory, self._history, self._history.spec
        curve = read_curve(directory, history, self._job.number, choice)
        note = read_note(choice.path)
        manner = Manner(
            stop_by=spec.stop.way,
            logs_updates=bool(spec.watch.update),
            saves=bool(spec.checkpoints.path or spec.resume_args),
            attaches=bool(spec.trainer) or directory.hooked(),
            stop_at=spec.rehearse_until,
            between_saves=_measured(history, "between_saves"),
            observes=not spec.is_described,
            resumes=bool(choice.found) or is_told_to_resume(spec),
            files_before=sum(map(is_a_place, choice.seal.files)) if note and choice.seal else 0,
        )
        # Such an ending completes or fails the arm, so a job that follows it is a person's doing.
        endings = (each.ending for each in history.allocations if each.ending)
        overruled = any(ending.concluded and ending.sealed == choice.update for ending in endings)
        lengthened = history.lengthened_at == choice.update
        turns = history.turns_at(choice.update)
        audit = Audit(choice.update, curve, lengthened=lengthened, slack=note.slack if note else 0, turns=turns)
        output, staging = self._checkpoints.output, self._checkpoints.staging
        saved_by = choice.seal.contract.get(WORLD_SIZE) if choice.seal else None
        leeway = leeway_of(spec, history.allocations[self._job.number - 1].intent.resources, saved_by)
        return Outset(output, staging, choice, contract, self._pacer, audit, manner, overruled, turns, leeway)

    def _conclude(self, loop: Loop) -> Result:
        state, account = loop.state, loop.state.account
        if account.doubt:
            self._disown(account.doubt, account.newest, {*loop.saves.there_before, *account.sealed_here})
        end, blame = self._checkpoints.storage.patiently(
            lambda: examine(self._job, self._history.spec, state, loop.nodes, self._checkpoints)
        )
        if not state.attached and state.watched.overran:
            beyond = (found for found in self._checkpoints.find() if found.update > (account.sealed or 0))
            self._preflight.set_aside({found: ["it lies beyond `until`"] for found in beyond}, account.newest)
        result = self._result(end, blame, account.newest)
        measured = {
            "between_saves": state.watched.rhythm.between_saves,
            "peak_memory": loop.nodes.peak_memory or None,
            "peak_gpu_memory": state.hooked.peak_gpu_memory or None,
            "own_limit": account.own_limit,
            "concluded": end.clean and account.concluded,
            **self._pace(account),
        }
        ending = result.ending.model_copy(update=measured)
        return replace(result, ending=ending, ranks_dead=loop.ranks_dead, unfit=_unfit(loop))

    def _pace(self, account: Account) -> dict[str, float | None]:
        if not account.reports:
            return {}
        (first, began), (last, ended), start = account.reports[0], account.reports[-1], account.choice.update
        pace = (ended - began) / (last - first) if last > first and (account.sealed or 0) > start else None
        startup = began - self._job.monitor.began - (pace or 0.0) * (first - start)
        return {"pace": pace, "startup_seconds": max(0.0, startup), "total": self._pacer.total}

    def _disown(self, doubt: Doubt, good: Found | None, known: set[Found]) -> None:
        """Also those with lower numbers, from a script that began again."""
        present, last_good = self._checkpoints.find(), good.update if good else 0
        bad = (
            each for each in present if each.update > doubt.after or (each.update <= last_good and each not in known)
        )
        self._preflight.set_aside(
            {found: [doubt.problem] for found in bad}, good if good and good.path.exists() else None
        )

    def _result(self, end: Exit, blame: Blame, newest: Found | None = None) -> Result:
        self._job.journal.release_room()
        self._checkpoints.discard_staging()
        self._job.journal.sync()
        judgement = judge(end)
        went_wrong = judgement.fatal or judgement.outcome in _BLAMES_A_NODE
        ending = Ending(
            outcome=judgement.outcome,
            reason=judgement.reason,
            code=judgement.code,
            fatal=judgement.fatal,
            time=time.time(),
            sealed=end.sealed,
            until=self._history.spec.target,
            update_seconds=self._pacer.timings.update,
            save_seconds=self._pacer.timings.save,
            stall_seconds=self._pacer.timings.stall,
            saved_at_stop=end.stopped,
            journal_size=self._job.journal.size,
            limit=limit if math.isfinite(limit := self._job.monitor.limit) else None,
            failed_rank=blame.rank if went_wrong else None,
            failed_node=blame.node if went_wrong and not judgement.fatal else None,
            log=blame.lines if went_wrong else (),
        )
        checkpoint = newest.path.relative_to(self._job.directory.paths.folder).as_posix() if newest else None
        return Result(ending, checkpoint=checkpoint)


def _unfit(loop: Loop) -> str | None:
    if not loop.ranks_dead:
        return "not every node has confirmed that its ranks are gone"
    if loop.state.broken or not loop.nodes.going:
        return "the fault was not the command's"
    return None if loop.nodes.gpus_are_free else "its GPUs have not come free"


def _measured(history: History, name: str) -> float | None:
    """By the last allocation that trained. What that one did not measure again is forgotten."""
    endings = (allocation.ending for allocation in reversed(history.allocations) if allocation.ending)
    last = next((ending for ending in endings if ending.startup_seconds is not None), None)
    return getattr(last, name) if last else None
