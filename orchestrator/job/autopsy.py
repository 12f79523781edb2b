"""After a command has failed or hung: which rank, on which node, and what its log says."""

import os
from dataclasses import dataclass
from pathlib import Path

from orchestrator.job.monitors.nodes import Nodes
from orchestrator.model.paths import AllocationPaths
from orchestrator.rules import diagnosis
from trainonce.chunk.ranks import Roster

_TAIL_BYTES = 256 * 1024


@dataclass(frozen=True)
class Findings:
    failure: str | None = None
    rank: int | None = None
    node: str | None = None
    lines: tuple[str, ...] = ()


def examine_failure(paths: AllocationPaths, nodes: Nodes, roster: Roster, first_gone: int | None) -> Findings:
    """`first_gone` is the rank that left first. It knows more than exit statuses, which a launcher merges."""
    failure = nodes.failure
    if failure is None:
        return Findings()
    rank, node, process, text = failure.process if nodes.per_rank else None, failure.node, failure.process, failure.text
    if first_gone is not None and process is not None and first_gone != rank and roster.size > 1:
        rank, node = first_gone, roster.node_of(first_gone)
        process = rank if nodes.per_rank else node
        text = f"Rank {rank} failed first."
    lines = diagnosis.decisive_lines(tail(paths.log(process)), rank) if process is not None else []
    # When the kernel kills for memory, the command's log says nothing. Slurm says it as the step ends.
    killed = [line for line in tail(paths.supervisor_log).splitlines() if diagnosis.out_of_host_memory([line])]
    return Findings(text, rank, nodes.names.get(node), (*lines, *killed[-1:]))


def examine_hang(paths: AllocationPaths, nodes: Nodes, roster: Roster) -> Findings:
    rank = roster.straggler()
    node = 0 if rank is None else roster.node_of(rank)
    lines = diagnosis.stack_lines(tail(paths.log((rank or 0) if nodes.per_rank else node)), rank)
    known = rank is not None or len(nodes.names) == 1
    return Findings(None, rank, nodes.names.get(node) if known else None, tuple(lines))


def tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            return file.read().decode(errors="replace")
    except OSError:
        return ""
