"""One chunk of training, under the lease: check, launch, watch, stop, and say how it ended."""

import math
import time
from dataclasses import replace

from orchestrator.armdir.lease import Lease
from orchestrator.checkpoints.shape import shape_of
from orchestrator.job.autopsy import Findings
from orchestrator.job.command import Context, RunningCommand
from orchestrator.job.lifecycle import Result
from orchestrator.job.start.launch import plan_launch
from orchestrator.job.start.preflight import Preflight, read_curve
from orchestrator.job.start.verification import Verification
from orchestrator.job.watch import cadence_of
from orchestrator.model.history import History
from orchestrator.model.records import Ending, Outcome
from orchestrator.rules.audit import Audit
from orchestrator.rules.exits import Exit, judge
from trainonce.chunk.ledger import Ledger
from trainonce.chunk.pacing import Pacer, Timings
from trainonce.errors import ContractError, NewerFormatError, SupersededError
from trainonce.saving.checkpoints import Checkpoints, Doubt
from trainonce.saving.pattern import Found

_BLAMES_A_NODE = (Outcome.CRASHED, Outcome.HANG, Outcome.NODE_FAILURE)


class Chunk:
    def __init__(self, context: Context, lease: Lease) -> None:
        self._context = context
        self._lease = lease
        self._history = history = context.directory.history()
        attempt = context.directory.paths.attempt(history.attempt)
        shape = shape_of(history.spec)
        self._checkpoints = Checkpoints(attempt.output, attempt.staging, attempt.quarantine, lease, shape)
        earlier = Timings(*(_measured(history, f"{what}_seconds") for what in ("update", "save", "stall")))
        self._pacer = Pacer(cadence_of(history), earlier)
        self._preflight = Preflight(context.directory, history, self._checkpoints, self._record)

    def run(self) -> Result:
        self._context.diary.reserve_room()
        result = self._try(hopeful=True) or self._try(hopeful=False)
        assert result is not None
        return result

    def _try(self, *, hopeful: bool) -> Result | None:
        """None if something was not as hoped. Nothing has been trained or moved then."""
        context, history = self._context, self._history
        try:
            choice, contract, checks = (hopeful and self._preflight.hope()) or (*self._preflight.check(), [])
            launch = plan_launch(history, context.number, choice.path, context.placement.address)
            curve = read_curve(context.directory, history, choice.path)
            audit = Audit(choice.update, curve, lengthened=history.lengthened_at == choice.update)
        except (ContractError, NewerFormatError) as error:
            return self._result(Exit(clean=False, refusal=str(error)), Findings())
        except OSError as error:  # perhaps only this node lacks a mount, and no checkpoint is to blame
            context.diary.probe()
            end = Exit(clean=False, failure=f"The job could not start: {error}.", disk_full=context.diary.disk_full)
            return self._result(end, Findings(node=context.placement.host))
        ledger = Ledger(self._checkpoints, choice, contract, self._pacer, audit, self._record, self._wait_for_lease)
        # Such an ending completes or fails the arm, so a job that follows it is a person's doing.
        ledger.overruled = any(
            each.ending and each.ending.concluded and each.ending.sealed == choice.update
            for each in history.allocations
        )
        verification = Verification(checks, len(history.spec.all_inputs()))
        command = RunningCommand(
            context, history, self._lease, ledger, launch, verification, _measured(history, "between_saves")
        )
        try:
            command.run(lambda: self._preflight.commit(choice, contract))
            self._raise_if_superseded()
            if verification.passed is False and command.ranks_dead:
                return None
            if ledger.doubt:
                self._disown(ledger.doubt, ledger.newest, {*command.there_before, *ledger.sealed_here})
            end, findings = command.examine()
            if command.overran:
                beyond = (found for found in self._checkpoints.find() if found.update > (ledger.sealed or 0))
                self._preflight.set_aside({found: ["it lies beyond `until`"] for found in beyond}, ledger.newest)
        finally:
            ledger.close()
        result = self._result(end, findings, ledger.newest, command.between_saves)
        peaks = {"peak_memory": command.peak_memory or None, "peak_gpu_memory": ledger.peak_gpu_memory or None}
        return replace(
            result,
            ending=result.ending.model_copy(
                update={**peaks, **self._pace(ledger), "concluded": end.clean and ledger.concluded}
            ),
            ranks_dead=command.ranks_dead,
        )

    def _pace(self, ledger: Ledger) -> dict[str, float | None]:
        if not ledger.reports:
            return {}
        (first, began), (last, ended) = ledger.reports[0], ledger.reports[-1]
        pace = (
            (ended - began) / (last - first) if last > first and (ledger.sealed or 0) > ledger.choice.update else None
        )
        startup = began - self._context.sentry.born - (pace or 0.0) * (first - ledger.choice.update)
        return {"pace": pace, "startup_seconds": max(0.0, startup), "total": self._pacer.total}

    def _disown(self, doubt: Doubt, good: Found | None, known: set[Found]) -> None:
        """Also those with lower numbers, from a script that began again."""
        bad = (found for found in self._checkpoints.find() if found.update > doubt.after or found not in known)
        self._preflight.set_aside(
            {found: [doubt.problem] for found in bad}, good if good and good.path.exists() else None
        )

    def _result(
        self, end: Exit, findings: Findings, newest: Found | None = None, between_saves: float | None = None
    ) -> Result:
        self._context.diary.release_room()
        self._checkpoints.discard_staging()
        self._context.diary.sync()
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
            limit=limit if math.isfinite(limit := self._context.sentry.limit) else None,
            between_saves=between_saves,
            failed_rank=findings.rank if went_wrong else None,
            failed_node=findings.node if went_wrong and not judgement.fatal else None,
            log=findings.lines if went_wrong else (),
        )
        checkpoint = newest.path.relative_to(self._context.directory.paths.folder).as_posix() if newest else None
        return Result(ending, checkpoint=checkpoint)

    def _record(self, kind: str, message: str | None = None, **fields: object) -> None:
        if kind == "distrusted":
            self._context.directory.note_doubt(fields["update"], fields["problem"])
        self._context.diary.record(kind, message, **fields)
        if kind == "training":
            self._context.directory.note_training(fields["contract"], fields["hooked"])

    def _wait_for_lease(self) -> None:
        while not self._lease.valid_for():
            self._raise_if_superseded()
            time.sleep(0.05)

    def _raise_if_superseded(self) -> None:
        if self._lease.superseded:
            self._context.diary.release_room()
            raise SupersededError("Another allocation has taken over the lease.")


def _measured(history: History, name: str) -> float | None:
    """By the last allocation that trained. What that one did not measure again is forgotten."""
    endings = (allocation.ending for allocation in reversed(history.allocations) if allocation.ending)
    last = next((ending for ending in endings if ending.startup_seconds is not None), None)
    return getattr(last, name) if last else None
