"""`torch.compile`, such that a resume runs the very kernels that an unbroken run would, and finds them cached.

Left to itself, torch picks kernels by timing them, and by the shapes that the process happens to have met before.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from torch.utils.checkpoint import checkpoint

from trainer.losses import NextTokenLoss
from trainer.task import Task
from trainonce.hashing import hash_json
from trainonce.storage import sync

MAX_SHAPES = 256


def is_possible() -> bool:
    """Whether this release of torch can be told not to time its kernels."""
    from torch._inductor import config

    return hasattr(config, "deterministic")


def compile_task(task: Task, *, deterministic: bool, whole_graphs: bool) -> Callable[[], None]:
    """Block by block: one compilation serves them all, and gradients are reduced between them. Returns its undoing."""
    from torch._dynamo import config

    os.environ.pop("TORCHDYNAMO_DISABLE", None)
    config.disable = config.suppress_errors = False
    config.recompile_limit = config.accumulated_recompile_limit = MAX_SHAPES
    config.fail_on_recompile_limit_hit = True  # or some updates would run uncompiled, and others after a resume
    compiler = partial(torch.compile, dynamic=False, fullgraph=whole_graphs, options={"deterministic": deterministic})
    undoing = ExitStack()
    for block in list(_blocks_of(task.model)) or [task.model]:
        keys, forward = vars(block), compiler(block.forward)
        # transformers would recompute within the graph, and `activation_checkpointing` would change the kernels.
        if keys.get("gradient_checkpointing"):
            keys["gradient_checkpointing"], forward = False, partial(checkpoint, forward, use_reentrant=False)
            undoing.callback(keys.update, gradient_checkpointing=True)
        keys["forward"] = forward
        undoing.callback(keys.pop, "forward")
    if isinstance(task.loss, NextTokenLoss):
        task.loss.compile_with(compiler)
        undoing.callback(task.loss.compile_with, lambda function: function)
    return undoing.close


def _blocks_of(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    for child in module.children():
        yield from dict.fromkeys(child) if isinstance(child, torch.nn.ModuleList) else _blocks_of(child)


class KernelCache:
    """torch's own cache is thousands of files in a node's /tmp. This is a file for each shape, in the output."""

    def __init__(self, output: Path, rank: int) -> None:
        """An entry is for one GPU's number, so each rank of the first node keeps those of its place on every node."""
        place = os.environ["LOCAL_RANK"]
        self._folder, self._keeps = output / ".compiled" / place, rank == int(place)
        self._graphs = 0

    def load(self) -> None:
        """Entries are keyed by the code, the shapes, the device and the versions, so a stale one is only unused."""
        for path in self._folder.glob("*.bin"):
            torch.compiler.load_cache_artifacts(path.read_bytes())  # which passes over a damaged file

    def keep(self) -> None:
        """What has been compiled since the last call."""
        from torch._dynamo.utils import counters
        from torch.compiler._cache import CacheArtifactManager

        before, self._graphs = self._graphs, counters["stats"]["unique_graphs"]
        if not self._keeps or self._graphs == before or not (saved := torch.compiler.save_cache_artifacts()):
            return
        path, draft = self._folder / f"{hash_json(saved[1].artifacts)[:16]}.bin", self._folder / "new"
        CacheArtifactManager.clear()  # or torch appends the next to these, and reads back only the last
        if not path.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(saved[0])
            sync(draft)
            draft.replace(path)
