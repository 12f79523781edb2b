"""What ties arms to each other: a branch and its parent's record of it, and paths into another's directory."""

import os
from collections.abc import Iterator
from pathlib import Path

from sqlalchemy import select

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.chain.pinning import pin_and_request
from orchestrator.model.arm import ArmSpec
from orchestrator.model.history import History
from orchestrator.model.records import BranchRequest, Request, State
from orchestrator.model.secrets import strings_in
from orchestrator.service.context import Context
from orchestrator.store.index import wake
from orchestrator.store.tables import ArmRow, CampaignRow


def id_at(context: Context, directory: str) -> int | None:
    with context.database.read() as session:
        return session.scalar(select(ArmRow.id).where(ArmRow.directory == directory))


def tell_parent(context: Context, parent: ArmDirectory, branch: History, *, leaves: bool = False) -> None:
    """Have it keep the branch's origin and queue the branch, or with `leaves` forget about it."""
    link, name = branch.spec.branch, branch.spec.full_name
    wanted = (None, None) if leaves or link is None else (str(branch.spec.directory), link.update)

    def decide(history: History) -> Request | None:
        known = next((each for each in history.branches if each.id == branch.arm.id), None)
        # An arm that has left takes no request, as its history must still fit the one that comes back.
        if wanted == ((known.directory, known.update) if known else (None, None)) or history.handed_off:
            return None
        where = f"update {wanted[1]}, which is saved and kept" if wanted[1] else "its end"
        reason = f"{name} branches from {where}." if wanted[0] else f"{name} no longer branches from it."
        now, by = context.clock.now(), context.actor
        return BranchRequest(time=now, by=by, reason=reason, id=branch.arm.id, directory=wanted[0], update=wanted[1])

    history = parent.attempts()[-1].history(allocations=False)
    if decide(history):
        pin_and_request(parent, context.scheduler_of(history), context.clock, decide)
        if arm_id := id_at(context, str(parent.paths.folder)):
            wake(context.database, arm_id)


def beside_its_parent(context: Context, spec: ArmSpec) -> ArmSpec:
    """A branch that has moved still names its parent's old directory, though that may have come here too."""
    if (link := spec.branch) is None or os.path.isdir(link.directory):
        return spec
    campaign, _, name = link.parent.partition("/")
    query = select(ArmRow.spec).join(CampaignRow).where(CampaignRow.name == campaign, ArmRow.name == name)
    with context.database.read() as session:
        stored = session.scalar(query.where(ArmRow.state != State.HANDED_OFF.value))
    if stored is None or not link.is_of(parent := ArmSpec.model_validate(stored)):
        return spec
    return spec.model_copy(update={"branch": link.model_copy(update={"directory": str(parent.directory)})})


def branches_of(history: History) -> Iterator[tuple[ArmDirectory, History]]:
    """Those that still are."""
    folders = {str(spec.directory) for spec in history.specs}
    for each in history.branches_here:
        directory = ArmDirectory(Path(each.directory or ""))
        if (arm := directory.arm()) and arm.id == each.id:
            branch = directory.attempts()[-1].history()
            if branch.spec.branch and branch.spec.branch.directory in folders:
                yield directory.of_attempt(branch.attempt), branch


class Readers:
    """The arms that have yet to finish, and that name a path in another's directory, as an input or by `--from`."""

    def __init__(self, context: Context) -> None:
        unfinished = ArmRow.active | ArmRow.state.not_in([State.COMPLETED.value, State.HANDED_OFF.value])
        with context.database.read() as session:
            rows = session.execute(select(ArmRow.spec, ArmRow.last_update).where(unfinished, ~ArmRow.archived)).all()
        self._texts = [(stored, [text for text in _paths_in(stored, update) if "/" in text]) for stored, update in rows]

    def of(self, folder: Path) -> dict[str, list[Path]]:
        """By the reader's full name. What a longer text names there is not known, so that stands for all of it."""
        found = {}
        for stored, texts in self._texts:
            inside = [text for text in texts if f"{folder}/" in f"{text}/" or f"{folder} " in text]
            if inside and (spec := ArmSpec.model_validate(stored)).directory != folder:
                found[spec.full_name] = [Path(text) if Path(text).exists() else folder for text in inside]
        return found


def _paths_in(stored: dict[str, object], update: int) -> Iterator[str]:
    keys = ["inputs", "links", "command", "params", "env", "trainer", "after", "evaluate"]
    return strings_in([stored.get(key) for key in (*keys, *([] if update else ["start_from"]))])
