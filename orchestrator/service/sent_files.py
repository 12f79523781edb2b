"""What a cluster keeps for the user's own machine: a copy of its files, and what is on its way to or from it."""

import os
from collections.abc import Collection
from pathlib import Path

from sqlalchemy import select

from orchestrator.armdir import usage
from orchestrator.armdir.folders import make_store
from orchestrator.armdir.user_files import digest_input
from orchestrator.errors import BadInputError, ConflictError, listed
from orchestrator.handoff.receive.arrival import RECEIPT
from orchestrator.model.arm import ArmSpec, Input
from orchestrator.model.paths import is_sent
from orchestrator.model.records import State
from orchestrator.schemas.bodies import CleanBody
from orchestrator.schemas.transfers import Grounds, Sources
from orchestrator.schemas.views import Freed
from orchestrator.service.context import Context
from orchestrator.spec.changes import known_digests
from orchestrator.spec.identity.science import named_paths
from orchestrator.spec.parsing.layers import CLUSTERS_FILE
from orchestrator.spec.parsing.nodes import Node, Origin
from orchestrator.store.queries import get_arm, installation_name
from orchestrator.store.tables import ArmRow

_ABANDONED = 86400.0  # seconds


def grounds(context: Context, root: str, caller: str, paths: dict[str, str]) -> Grounds:
    origin = Origin(CLUSTERS_FILE, None, Path.home())
    folder = Node(root, origin).path("root")
    try:
        sent = make_store(folder, "sent") / caller if caller else ""
    except OSError as error:
        raise BadInputError(
            f"{CLUSTERS_FILE}: the root {folder} cannot be written to: {error.strerror}. Name a folder of yours there."
        ) from None
    places = {
        name: (os.path.expanduser(os.path.expandvars(text)), str(Node(text, origin).path(f"paths.{name}")))
        for name, text in paths.items()
    }
    return Grounds(installation=installation_name(context.database), root=str(folder), sent=str(sent), paths=places)


def sources(context: Context, campaign: str, arm: str) -> Sources:
    with context.database.read() as session:
        spec = ArmSpec.model_validate(get_arm(session, campaign, arm).spec)
    snapshot = spec.snapshot
    return Sources(
        file=spec.source and spec.source.file,
        code=spec.code,
        not_code=[*snapshot.links, *snapshot.left_out] if snapshot else [],
        named=sorted(named_paths(spec, spec.spellings)),
        files=[*spec.render.values()],
        inputs=[each.path for each in spec.all_inputs().values()],
        spoilt=[(each, right) for each, right in known_digests(spec).items() if _is_spoilt(each, right)],
    )


def _is_spoilt(source: Input, digest: str) -> bool:
    """By a later submit, also a dry run, or by a purge."""
    try:
        return is_sent(source.path) and digest_input(source) != digest
    except OSError:
        return True


def clean_abandoned(context: Context, root: str, body: CleanBody) -> list[Freed]:
    """Copies for a move or an export that nobody has gone on with. A receipt stays, and so does a bundle in force."""
    with context.database.read() as session:
        roots = {Path(root), *(Path(each).parents[1] for each in session.scalars(select(ArmRow.directory)))}
    folders = [
        path for each in sorted(roots) for kind in ("moves", "pickup") for path in each.glob(f".trainonce/{kind}/*")
    ]
    freed, long_ago = [], context.clock.now() - _ABANDONED
    for folder in (each for each in folders if each.is_dir() and each.stat().st_uid == os.getuid()):
        parts = [path for path in folder.iterdir() if not path.name.startswith(RECEIPT)]
        in_force = folder.name.startswith("out-") and any(folder.parent.glob(f"{folder.name}.*.json"))
        idle = parts and not in_force and all(path.lstat().st_mtime < long_ago for path in (folder, *parts))
        if idle and (body.only is None or str(folder) in body.only):
            said = {"path": str(folder), "size": usage.space_freed_by(*parts), "why": "a copy that was never finished"}
            freed.append(Freed.model_validate({"campaign": "", "name": "", "kind": "set_aside", **said}))
            for path in () if body.dry_run else parts:
                usage.remove(path)
    return freed


def require_unused(context: Context, inputs: Collection[Path]) -> None:
    """An edit on the user's machine must not fail arms that are at work here."""
    if not inputs:
        return
    moving = [state.value for state in State if state.moving]
    with context.database.read() as session:
        specs = map(ArmSpec.model_validate, session.scalars(select(ArmRow.spec).where(ArmRow.state.in_(moving))).all())
    used = {
        spec.full_name: path
        for spec in specs
        for each in spec.all_inputs().values()
        for path in inputs
        if path.is_relative_to(each.path) or Path(each.path).is_relative_to(path)
    }
    if used:
        raise ConflictError(
            f"{next(iter(used.values()))} has changed, and {listed([*used])} would fail without the old one. Give the "
            "new one another name, or cancel first. Nothing was changed."
        )
