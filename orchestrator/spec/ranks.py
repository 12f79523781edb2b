"""Another number of ranks at the same global batch: which number an arm's batch settings count for, and saying so."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.errors import ConflictError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.fields import format_count
from orchestrator.model.placeholders import PLACEHOLDER, text_of, values_of

# By launcher: its options that count nodes or ranks, with the placeholder that follows a job's shape.
_COUNTS = {
    r"torchrun|torch\.distributed\.(run|launch)": {"nproc[_-]per[_-]node": "ranks", "nnodes": "nodes"},
    r"accelerate\s+launch": {"num[_-]processes": "world_size", "num[_-]machines": "nodes"},
    r"(?<![\w-])deepspeed\s": {"num_gpus": "ranks", "num_nodes": "nodes"},
    "": {r"trainer\.devices": "ranks", r"trainer\.num_nodes": "nodes"},
}


class FixedCount(NamedTuple):
    option: str  # with what parts it from its number
    number: int
    placeholder: str


def fixed_counts(spec: ArmSpec) -> Iterator[FixedCount]:
    """What the command tells its launcher in numbers, which stay as they are whatever a job has."""
    params = {name: value for name, value in values_of(spec).items() if name.startswith("params.")}
    line = " ".join(spec.command) if isinstance(spec.command, list) else spec.command or ""
    line = PLACEHOLDER.sub(lambda match: text_of(match[1], params) if match[1] in params else match[0], line)
    for launcher, options in _COUNTS.items():
        for option, placeholder in options.items() if re.search(launcher, line) else ():
            if match := re.search(rf"""(--{option}[= ])\s*["']?([0-9]{{1,9}})(?![\w:,])""", line):
                yield FixedCount(match[1], int(match[2]), placeholder)


def keeping_the_batch(old: ArmSpec, new: ArmSpec) -> ArmSpec:
    """The new one, which goes on from the old one's checkpoints at the same global batch."""
    ranks = new.resources.world_size
    if not old.changes_ranks and old.resources.world_size == ranks:
        return new.model_copy(update={"batch_ranks": None})
    written_for = old.batch_ranks or _launched(old)
    if old.trainer and new.trainer and new.trainer.batch.of_a_rank * ranks == old.trainer.batch.of_a_rank * written_for:
        written_for = ranks
    return new.model_copy(update={"batch_ranks": written_for})


def _launched(spec: ArmSpec) -> int:
    """`resources` need not say how many ranks a command's own launcher starts."""
    counts = {each.placeholder: each.number for each in fixed_counts(spec)}
    return counts.get("world_size") or spec.resources.nodes * (counts.get("ranks") or spec.resources.ranks_per_node)


def require_the_same_ranks(old: ArmSpec, new: ArmSpec) -> None:
    """For a change that has not been accepted."""
    before, after = old.resources.world_size, new.resources.world_size
    if before != after:
        raise ConflictError(
            f"That would change the number of ranks of {old.full_name} from {before} to {after}. It can go on at the "
            "same global batch, but its bytes will then differ from an unbroken run's. Add `--accept REASON`, which "
            f"goes on record, or keep nodes times ranks at {before}."
        )


def numbers_of_ranks(spec: ArmSpec) -> list[int]:
    """Those that its jobs may have."""
    return sorted({shape.world_size for shape in spec.resources.shapes})


def describe_ranks(spec: ArmSpec) -> list[str]:
    """For the plan and the record."""
    if not spec.changes_ranks:
        return []
    *fewer, most = numbers_of_ranks(spec)
    ranks = " or ".join(filter(None, (", ".join(map(str, fewer)), format_count(most, "rank"))))
    size = f" of {spec.trainer.batch.of_a_rank * spec.written_for}" if spec.trainer else ""
    return [
        f"It trains on {ranks}, at the global batch{size} that its settings give on {spec.written_for}. "
        "After a change of the number of ranks, its bytes differ from an unbroken run's."
    ]


def describe_change_of_ranks(old: ArmSpec, new: ArmSpec) -> list[str]:
    if (numbers_of_ranks(old), old.written_for) == (numbers_of_ranks(new), new.written_for):
        return []
    anew = f"Its batch settings now count for {format_count(new.written_for, 'rank')}, and not for {old.written_for}."
    return describe_ranks(new) or [anew] * (old.written_for != new.written_for)
