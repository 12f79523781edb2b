"""What is made ready before any script runs: the working folder, the rendered files and the placeholders' values."""

import random
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.job.workspace import Runtime, provide_runtime, provide_work_folder
from orchestrator.rules.history import History
from orchestrator.spec.models import ArmSpec
from orchestrator.spec.placeholders import fill, values_of
from orchestrator.spec.rendering import render
from trainonce.layout import AllocationPaths, ArmPaths
from trainonce.storage import write_private


@dataclass(frozen=True)
class Ground:
    spec: ArmSpec
    paths: AllocationPaths
    runtime: Runtime
    work: Path
    run_id: str
    values: list[dict[str, Any]]  # of the placeholders, for each node


def prepare(history: History, spec: ArmSpec, number: int, checkpoint: Path | None, master_address: str) -> Ground:
    attempt = ArmPaths(spec.directory).attempt(history.attempt)
    paths = attempt.allocation(number)
    values = {
        **values_of(spec),
        "output": str(attempt.output),
        "checkpoint": str(checkpoint or ""),
        "master_addr": master_address,
        "master_port": free_port(),
    }
    runtime = provide_runtime(Path(spec.root))
    per_node = [_render(spec, paths, {**values, "node_rank": node}) for node in range(spec.resources.nodes)]
    work = provide_work_folder(spec, attempt, {name: fill(to, per_node[0]) for name, to in spec.links.items()})
    run_id = f"{history.arm.id.replace('-', '')[:12]}-{history.attempt}"
    return Ground(spec, paths, runtime, work, run_id, per_node)


def free_port() -> int:
    """From below the range that the kernel hands out, where a port stays free until the ranks bind it."""
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        with socket.socket() as probe:
            try:
                probe.bind(("", port))
            except OSError:
                continue
        return port


def _render(spec: ArmSpec, paths: AllocationPaths, values: dict[str, Any]) -> dict[str, Any]:
    folder = paths.folder / "render" / f"node-{values['node_rank']}"
    targets = {name: folder / name / Path(source).name for name, source in spec.render.items()}
    values = {**values, **{f"render.{name}": str(target) for name, target in targets.items()}}
    for name, target in targets.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        template = spec.templates[name]
        write_private(target, render(template, target.name, values) if spec.edition > 1 else fill(template, values))
    return values
