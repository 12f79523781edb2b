"""The facts of how a chunk's command ended: what its state says, which rank is to blame, and what the log shows."""

import itertools
from dataclasses import dataclass, replace

from orchestrator.armdir.logs import tail
from orchestrator.checkpoints.shape import shape_of
from orchestrator.job.loop import describe_hang
from orchestrator.job.monitors.nodes import Nodes
from orchestrator.job.this_job import ThisJob
from orchestrator.model.arm import ArmSpec
from orchestrator.model.paths import AllocationPaths
from orchestrator.model.records import Outcome
from orchestrator.rules import diagnosis
from orchestrator.rules.exits import Exit, with_cause
from trainonce.chunk.state import BROKEN, ChunkState
from trainonce.entries import Remark
from trainonce.saving.checkpoints import Checkpoints


@dataclass(frozen=True)
class Blame:
    failure: str | None = None
    rank: int | None = None
    node: str | None = None
    lines: tuple[str, ...] = ()


def examine(job: ThisJob, spec: ArmSpec, state: ChunkState, nodes: Nodes, saved: Checkpoints) -> tuple[Exit, Blame]:
    paths = job.directory.allocation(job.number)
    blame = _blame_for_a_hang(paths, state, nodes) if state.hang else _blame_for_a_failure(paths, state, nodes)
    cause, refusal = Outcome(state.cause) if state.cause else None, state.account.refusal
    if nodes.failure:
        job.journal.probe()
        cause = cause or job.monitor.cause_of_failure()
        if nodes.failure.gate and cause is None:
            refusal = with_cause(nodes.failure.text, blame.lines)
    end = exit_of(state, blame, cause, succeeded=nodes.succeeded)
    end = replace(end, refusal=refusal, disk_full=job.journal.disk_full)
    if not state.attached:
        for warning in _warnings(spec, state, end, succeeded=nodes.succeeded):
            job.journal.write(Remark(kind="warning", message=warning))
        awaited = spec.checkpoints.path and shape_of(spec).pattern.text
        end = replace(end, unseen=_unrecognised(spec, end, saved), awaited=awaited, watched=bool(spec.watch.update))
    return end, blame


def exit_of(state: ChunkState, blame: Blame, cause: Outcome | None, *, succeeded: bool) -> Exit:
    """As far as it follows from the state. `cause` is why a stop was wanted, by us or by the scheduler."""
    account, watched, pacer = state.account, state.watched, state.account.pacer
    made_way = cause is None and pacer.stop_cause == BROKEN and not account.over
    if cause is None and pacer.stop_cause != BROKEN and (account.stopped or watched.asked):
        cause = Outcome(pacer.stop_cause or Outcome.TIME_LIMIT)
    behind = "" if blame.rank is None else f" Rank {blame.rank} is behind."
    end = Exit(
        clean=succeeded,
        failure=blame.failure or state.broken,
        lines=blame.lines,
        refusal=account.refusal,
        hang=describe_hang(state.hang) + behind if state.hang else None,
        cause=cause,
        stopped=account.stopped,
        relieved=state.relieved,
        begun=account.begun,
        update=account.update,
        sealed=account.sealed,
        last=account.update if account.finished else pacer.last,
        planned=pacer.last if account.update < (pacer.last or 0) else None,
    )
    if not state.attached:
        stopped = (account.stopped or watched.answered) and not (watched.clean and watched.reached)
        end = replace(
            end, clean=watched.clean, stopped=stopped, last=pacer.last, advanced=watched.count > 0, torn=watched.torn
        )
    return replace(end, clean=False) if made_way and (end.stopped or watched.asked) else end


def _warnings(spec: ArmSpec, state: ChunkState, end: Exit, *, succeeded: bool) -> list[str]:
    warnings = []
    if (succeeded or end.cause is Outcome.TIME_LIMIT) and not (end.sealed or end.begun or end.torn or spec.trainer):
        warnings.append(
            f"The script never attached, and nothing has appeared at {shape_of(spec).pattern.text} in its output "
            "folder, so a job that is cut short loses all its work. No torch loop was seen to train either. "
            "Use trainonce.attach(), or set checkpoints.path."
        )
    unsaved = state.observing and not (end.sealed or state.observed.saves_on_request)
    if unsaved and (succeeded or end.cause is Outcome.TIME_LIMIT):
        warnings.append(
            "The script has saved no checkpoint, so a job that is cut short loses all its work. Have it save its model "
            "and optimizer at least once in each job."
        )
    if state.watched.unheard:
        warnings.append(f"No process had a handler for the signal of `stop.by: {spec.stop.by}`, so none was sent.")
    return warnings


def _unrecognised(spec: ArmSpec, end: Exit, saved: Checkpoints) -> tuple[str, ...]:
    """Of a script that relies on us to resume it. Its first real checkpoint may just not have been due yet."""
    cut = end.cause is Outcome.TIME_LIMIT or (end.cause is Outcome.PREEMPTED and not spec.checkpoints.path)
    if not cut or saved.find() or not (spec.resume_args or spec.watch.update):
        return ()
    saves = (path for path in saved.output.rglob("*") if path.suffix in (".pt", ".pth", ".ckpt", ".safetensors"))
    return tuple(path.relative_to(saved.output).as_posix() for path in itertools.islice(saves, 3))


def _blame_for_a_failure(paths: AllocationPaths, state: ChunkState, nodes: Nodes) -> Blame:
    """Which rank left first says more than exit statuses, which a launcher merges."""
    failure = nodes.failure
    if failure is None:
        return Blame()
    rank, node, process, text = failure.process if nodes.per_rank else None, failure.node, failure.process, failure.text
    if state.blamed is not None and process is not None and state.blamed != rank and state.hooked.size > 1:
        rank, node = state.blamed, state.hooked.node_of(state.blamed)
        process = rank if nodes.per_rank else node
        text = f"Rank {rank} failed first."
    lines = diagnosis.decisive_lines(tail(paths.log(process)), rank) if process is not None else []
    # When the kernel kills for memory, the command's log says nothing. Slurm says it as the step ends.
    killed = [line for line in tail(paths.supervisor_log).splitlines() if diagnosis.out_of_host_memory([line])]
    return Blame(text, rank, nodes.names.get(node), (*lines, *killed[-1:]))


def _blame_for_a_hang(paths: AllocationPaths, state: ChunkState, nodes: Nodes) -> Blame:
    rank = state.blamed
    node = 0 if rank is None else state.hooked.node_of(rank)
    lines = diagnosis.stack_lines(tail(paths.log((rank or 0) if nodes.per_rank else node)), rank)
    known = rank is not None or len(nodes.names) == 1
    return Blame(None, rank, nodes.names.get(node) if known else None, tuple(lines))
