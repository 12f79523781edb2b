"""Gives the arms of a submit that have moved here, and their new branches, the paths of this cluster."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from sqlalchemy import Text, cast, or_, select

from orchestrator.armdir.folders import make_store, store_once
from orchestrator.armdir.user_files import digest_input
from orchestrator.handoff.receive.path_map import PathMap
from orchestrator.handoff.send.contents import goes_along
from orchestrator.model.arm import ArmSpec, Input
from orchestrator.model.fields import answers_to
from orchestrator.service.context import Context
from orchestrator.spec.arms import Draft
from orchestrator.spec.changes import carry_over
from orchestrator.spec.moved import as_moved, has_moved, lasting, paths_here
from orchestrator.spec.resolve import ResolvedArm
from orchestrator.store.tables import ArmRow, CampaignRow
from trainonce.hashing import hash_json

_LARGEST_FOLDER = 512 << 20  # whose files are searched for paths


class MovedArms:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._recorded: dict[str, dict[str, ArmSpec]] = {}  # by campaign and name
        self._guides: dict[str, ArmSpec] = {}  # for each draft: its own record, or its parent's
        self._branches: dict[str, str] = {}  # the names that those answer to, for their own branches
        self._copies: dict[tuple[Input, str, str], tuple[Input, str] | None] = {}  # a grid's arms share their inputs

    def paths(self, draft: Draft) -> dict[str, str]:
        if (guide := self._guide(draft)) is None:
            return {}
        self._guides[draft.name] = guide
        self._branches |= {name: draft.name for name in (draft.base_name, draft.name) if draft.branch}
        return paths_here(guide, draft)

    def follow(self, arm: ResolvedArm) -> ResolvedArm:
        if (guide := self._guides.get(arm.spec.name)) is None:
            return arm
        return replace(arm, spec=self._with_rewritten_inputs(carry_over(guide, as_moved(guide, arm.spec))))

    def _guide(self, draft: Draft) -> ArmSpec | None:
        if (own := self._of(draft.settings.campaign).get(draft.name)) or draft.branch is None:
            return own
        campaign, _, name = draft.branch.named.rpartition("/")
        known = self._of(campaign or draft.settings.campaign).values()
        family = (each for each in known if answers_to(name, each.name, each.family))
        parent = max(family, key=lambda each: each.seed == draft.settings.seed, default=None)
        return parent or self._guides.get(self._branches.get(draft.branch.named, ""))

    def _of(self, campaign: str) -> dict[str, ArmSpec]:
        if campaign not in self._recorded:
            marked = or_(*(cast(ArmRow.spec, Text).contains(f'"{key}"') for key in ("moved", "copy_of")))
            query = select(ArmRow.spec).join(CampaignRow).where(CampaignRow.name == campaign, marked)
            with self._context.database.read() as session:
                specs = [*map(ArmSpec.model_validate, session.scalars(query))]
            self._recorded[campaign] = {spec.name: spec for spec in specs if has_moved(spec)}
        return self._recorded[campaign]

    def _with_rewritten_inputs(self, spec: ArmSpec) -> ArmSpec:
        """Those that the move did not see."""
        inputs, rewritten, copy_of = dict(spec.inputs), dict(spec.rewritten), dict(spec.copy_of)
        for name, source in (each for each in spec.inputs.items() if spec.moved and each[0] not in spec.copy_of):
            if (key := (source, spec.root, hash_json(spec.moved))) not in self._copies:
                self._copies[key] = _rewritten_copy(spec, source)
            if copy := self._copies[key]:
                (inputs[name], rewritten[name]), copy_of[name] = copy, source.path
        return spec.model_copy(update={"inputs": inputs, "rewritten": rewritten, "copy_of": copy_of})


def _rewritten_copy(spec: ArmSpec, source: Input) -> tuple[Input, str] | None:
    """With its digest. Copies are kept by content, so one from a dry run changes nothing."""
    path = Path(source.path)
    if not ((path.is_file() or goes_along(path, _LARGEST_FOLDER)) and PathMap(spec.moved).affected_in(path)):
        return None
    key = hash_json([digest_input(source.model_copy(update={"check": "content"})), spec.moved, path.name])
    folder = make_store(Path(spec.root), "rewritten") / key[:32]
    store_once(folder, partial(_rewrite, spec, path), private=True)
    copy = source.model_copy(update={"path": str(folder / path.name)})
    return copy, digest_input(copy)


def _rewrite(spec: ArmSpec, path: Path, folder: Path) -> None:
    PathMap(lasting(spec.moved)).rewrite_input(path, folder / path.name, check=False)
