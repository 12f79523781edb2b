"""What may hold a secret is private to its user. Colleagues read logs, checkpoints, and outlines of the records."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orchestrator.model.arm import ArmSpec
from orchestrator.model.history import History
from orchestrator.model.paths import ArmPaths
from orchestrator.model.records import ArmRecord, Intent, Request, Site, Stored, site_in, spec_in
from orchestrator.model.resources import Resources, ShapeKeys
from orchestrator.model.secrets import MASK, change_strings
from trainonce.storage import Record, Storage, outline_of

_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_NO_TEXT_OF_THE_USERS = {"campaign", "name", "edition", "cluster", "scheduler", "root", "seed", "hook", "policy"}
_PART_OF_ITS_NAME = {"family", "grid", "branch"}
_OF_AN_ALLOCATION = ("job.sh", "node-*.sh", "trainer.json", "render")


def outline(record: Stored) -> Record | None:
    """What others may see of a record. None if they may see all of it.

    Nothing here guesses at what a secret looks like: whatever a user typed as text is left out.
    """
    changes: dict[str, object] = {}
    if isinstance(record, Intent) and any(each.sbatch or each.srun for each in record.resources.shapes):
        changes["resources"] = _of_resources(record.resources)
    if isinstance(record, ArmRecord):
        changes |= {"site": _of_a_site(record.site), "spec": _of_a_spec(record.spec)}
    if isinstance(record, Request) and (site := site_in(record)):
        changes["site"] = _of_a_site(site)
    if isinstance(record, Request) and (spec := spec_in(record)):
        changes["spec"] = _of_a_spec(spec)
        changes["reason"] = f"The {record.kind} by {record.by} is private to that user."
    return record.model_copy(update=changes).model_dump(mode="json") if changes else None


def is_exposed(paths: ArmPaths) -> bool:
    """Whether the arm is ours, and its files have yet to be made private."""
    try:
        status = paths.record.stat()
    except OSError:
        return False
    return status.st_uid == os.getuid() and bool(status.st_mode & _OTHERS)


def tighten(paths: ArmPaths, histories: list[History]) -> None:
    """For an arm that an earlier release wrote, or that came in a bundle. `histories` are of all its attempts."""
    for path in _files(paths, histories[-1]):
        make_private(path)
    for path, record in _records(paths, histories):
        if public := outline(record):
            make_private(path)
            with suppress(OSError):  # as on a full disk, where the secret matters more
                Storage().replace(outline_of(path), public)


def make_private(path: Path) -> None:
    with suppress(OSError):  # it is gone or another user's, or the file system is read-only
        # A group that may write to a store of code shares the root, and may have arms that run this very copy.
        shared = path.parent.name == "code" and path.parent.stat().st_mode & stat.S_IWGRP
        path.chmod(stat.S_IMODE(path.stat().st_mode) & ~(stat.S_IRWXO if shared else _OTHERS))


def _files(paths: ArmPaths, history: History) -> Iterator[Path]:
    yield from {spec.code_folder for spec in history.specs if spec.snapshot}
    patterns = ["adopted-*/code", "adopted-*/render", "attempt-*/work*"]
    for pattern in (*patterns, *(f"attempt-*/allocations/*/{name}" for name in _OF_AN_ALLOCATION)):
        yield from (path for path in paths.folder.glob(pattern) if not path.is_symlink())


def _records(paths: ArmPaths, histories: list[History]) -> Iterator[tuple[Path, Stored]]:
    for history in histories:
        attempt = paths.attempt(history.attempt)
        yield from ((attempt.allocation(each.number).intent, each.intent) for each in history.allocations)
    yield from ((paths.request(number), each) for number, each in enumerate(histories[-1].requests, 1))
    yield paths.record, histories[-1].arm  # last, since its mode says that all this has been done


def _of_a_spec(spec: ArmSpec) -> ArmSpec:
    from orchestrator.checkpoints.shape import shape_of  # with every layout, which one who only reads has no use for

    shape = shape_of(spec)
    return ArmSpec.model_validate(
        {
            **spec.model_dump(mode="json", include=_NO_TEXT_OF_THE_USERS | _PART_OF_ITS_NAME),
            "outline": True,
            "command": MASK,
            "launch": "rank" if spec.per_rank else "node",
            "params": change_strings(spec.params, lambda _: MASK),
            "resources": _of_resources(spec.resources).model_dump(mode="json"),
            "until": spec.target,
            "after": spec.after and MASK,
            "evaluate": spec.evaluate and {"command": MASK, "every": spec.evaluate.every},
            "checkpoints": {"path": shape.pattern.text, "require": list(shape.require), "best": spec.checkpoints.best},
            "snapshot": spec.snapshot and spec.snapshot.model_dump(include={"digest", "files", "size", "commit"}),
            "science": {},
            "kept_digest": spec.digest,
            "accepted": spec.accepted,
            "batch_ranks": spec.batch_ranks,
        }
    )


def _of_resources(resources: Resources) -> Resources:
    others = (each.model_dump(exclude_unset=True, exclude={"sbatch", "srun"}) for each in resources.alternatives)
    return resources.model_copy(
        update={"sbatch": [], "srun": [], "alternatives": [*map(ShapeKeys.model_validate, others)]}
    )


def _of_a_site(site: Site) -> Site:
    return site.model_copy(update={"environment": {}})
