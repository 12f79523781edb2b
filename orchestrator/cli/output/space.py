"""Disk use, and what `clean` and `delete` remove, as text for people."""

from collections.abc import Sequence
from typing import get_args

from orchestrator.cli.output.text import print_table, printable
from orchestrator.model.fields import format_count, format_size
from orchestrator.model.records import SpaceKind
from orchestrator.schemas.views import Deleted, Freed, Usage


def _named(arm: Usage | Deleted) -> str:
    return f"{arm.campaign}/{arm.name}" + (f" on {arm.cluster}" if arm.cluster else "")


def print_usage(arms: Sequence[Usage]) -> None:
    kinds = get_args(SpaceKind)
    rows = {
        _named(each): [each.total, *(each.kinds.get(kind, 0) for kind in kinds)]
        for each in sorted(arms, key=lambda each: -each.total)
    }
    if len(rows) > 1:
        rows["(all)"] = [*map(sum, zip(*rows.values(), strict=True))]
    cells = ((name, *(format_size(size) if size else "-" for size in sizes)) for name, sizes in rows.items())
    print_table(("ARM", "TOTAL", *(kind.replace("_", " ").upper() for kind in kinds)), cells)


def print_freed(freed: Sequence[Freed], *, done: bool, in_full: bool = True) -> None:
    if not freed:
        print("There is nothing to free. To keep fewer checkpoints, amend checkpoints.keep.")
        return
    if in_full:
        print_table(("SIZE", "WHY", "PATH"), ((format_size(each.size), each.why, each.path) for each in freed))
    print(f"{'Freed' if done else 'That would free'} {format_size(sum(each.size for each in freed))}.")


def print_deletions(arms: Sequence[Deleted], *, done: bool) -> None:
    if not done:
        rows = ((_named(each), each.state, each.update, format_size(each.size), each.directory) for each in arms)
        print_table(("ARM", "STATE", "UPDATE", "SIZE", "DIRECTORY"), rows)
    for each in arms:
        for note in each.notes:
            print(printable(f"{_named(each)}: {note}"))
    count, size = format_count(len(arms), "arm"), format_size(sum(each.size for each in arms))
    print(f"Deleted {count}, and freed {size}." if done else f"That would delete {count}, and free {size}.")
