"""From a campaign document to resolved arms: reads inputs, templates and code, and writes nothing."""

import os
import re
import tempfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from orchestrator.armdir.folders import nearest_existing
from orchestrator.armdir.user_files import digest_input
from orchestrator.errors import BadInputError, SpecError, suggest
from orchestrator.model.arm import EDITION, ArmSpec, Input
from orchestrator.model.fields import answers_to, composed
from orchestrator.model.placeholders import PER_ALLOCATION, values_of
from orchestrator.model.rendering import render
from orchestrator.model.script import OUTPUT_PREFIX
from orchestrator.spec.arms import Copies, Draft, Stacked, expand, spellings_in
from orchestrator.spec.identity.science import describe_science, named_paths
from orchestrator.spec.identity.snapshot import CodeTree, scan
from orchestrator.spec.parsing.documents import parse_overrides, read_utf8
from orchestrator.spec.parsing.layers import Clusters, keys_from_cluster, with_includes
from orchestrator.spec.parsing.nodes import Node, Origin
from orchestrator.spec.parsing.validation import check_gpus, check_placeholders, known_in, unknown_in
from orchestrator.spec.ranks import keeping_the_batch
from orchestrator.spec.trainer_section import check_supply, count_epochs

NamedT = TypeVar("NamedT", Draft, Stacked)


@dataclass(frozen=True)
class ResolvedArm:
    spec: ArmSpec
    code: CodeTree | None
    branch_line: Origin | None = None  # where its `from` stands
    tree: Node | None = field(default=None, compare=False, repr=False)  # its settings, with their lines

    def counted(self, *, checked: bool = True) -> "ResolvedArm":
        """With what follows from its global batch, which for a branch or a recorded arm is known late."""
        if self.tree is None or self.spec.trainer is None:
            return self
        spec = count_epochs(self.spec, self.tree)
        if checked:
            check_supply(spec, self.tree)
        return replace(self, spec=spec)

    def going_on_from(self, old: ArmSpec) -> "ResolvedArm":
        return replace(self, spec=keeping_the_batch(old, self.spec))


def resolve(
    document: Node,
    home: Path,
    overrides: Sequence[str] = (),
    only: Sequence[str] = (),
    overrides_folder: Path | None = None,
    *,
    counted: bool = True,
    here: str | None = None,
    copies: Copies = lambda _: {},
) -> list[ResolvedArm]:
    """Resolve the arms named in `only`, or all. Raises SpecError with every problem found."""
    folder = document.origin.folder
    files = [folder / document.origin.file]
    clusters = Clusters.load(home, folder, here=here)
    changes = parse_overrides(list(overrides), overrides_folder or folder)
    # Where the cluster has been chosen, the file's other arms may name what only other clusters have.
    chosen = only if clusters.here else None
    drafts, problems = expand(with_includes(document, files), changes, clusters, chosen, copies)
    resolver = Resolver(drafts, leave_out=not_code([*files, *clusters.files], home))
    arms = []
    for draft in drafts if problems else _select(drafts, only, exactly=clusters.here is not None):
        try:
            arm = resolver.resolve(draft)
            arms.append(arm.counted() if counted else arm)
        except SpecError as error:
            problems.extend(error.problems)
    if problems:
        raise SpecError(problems)
    return arms


def not_code(read: Collection[Path], home: Path) -> set[Path]:
    """`read` are the files that a campaign was read from."""
    return {home.resolve(), *(path.parent.resolve() / path.name for path in read)}


def select_named(arms: list[NamedT], campaign: str, only: Sequence[str]) -> list[NamedT]:
    meant = set[str]()
    for name in only:
        typed = composed(name).removeprefix(f"{campaign}/")
        if not (found := {arm.name for arm in arms if answers_to(typed, arm.name, arm.family)}):
            raise BadInputError(f"The campaign file has no arm {name}. {suggest(name, (a.name for a in arms), 'arms')}")
        meant |= found
    return [arm for arm in arms if not only or arm.name in meant]


def _select(drafts: list[Draft], only: Sequence[str], *, exactly: bool) -> list[Draft]:
    if exactly and (names := set(only)):
        return [draft for draft in drafts if draft.name in names]
    return select_named(drafts, drafts[0].settings.campaign, only)


class Resolver:
    """Reads each input and code folder once, however many arms use it."""

    def __init__(
        self,
        drafts: list[Draft],
        leave_out: set[Path],
        linked: Collection[Path] = (),
        digests: Mapping[Input, str] | None = None,
        named: Collection[str] = (),
    ) -> None:
        """The inputs in `digests` are not read again."""
        # Those of all arms, so that the snapshot does not depend on which are submitted.
        self._all_inputs = {Path(source.path) for draft in drafts for source in draft.settings.all_inputs().values()}
        self._all_inputs.update(linked, (Path(path) for draft in drafts for path in draft.passed_over))
        self._named = {
            *named,
            *(name for each in drafts for name in named_paths(each.settings, spellings_in(each.tree))),
        }
        self._leave_out = leave_out | {Path(draft.settings.root) for draft in drafts}
        self._digests = dict(digests or {})
        self._writable: set[tuple[str, bool]] = set()
        self._trees: dict[str, CodeTree] = {}

    def resolve(self, draft: Draft) -> ResolvedArm:
        settings = draft.settings
        problems = [*check_placeholders(draft.tree), *check_gpus(draft.tree, settings.resources)]
        inputs, templates = {}, {}
        for name, source in settings.all_inputs().items():
            origin = (
                draft.origin("inputs", name) if name in settings.inputs else draft.origin(*re.findall(r"[a-z]+", name))
            )
            try:
                if source not in self._digests:
                    self._digests[source] = digest_input(source)
                inputs[name] = self._digests[source]
            except OSError as error:
                problems.append(
                    origin.problem(f"The input {error.filename} cannot be read: {error.strerror}. Check the path.")
                )
        for name, path in settings.render.items():
            templates[name] = read_utf8(Path(path), draft.origin("render", name))
            for number, line in enumerate(templates[name].split("\n"), 1):
                if "{{" in line:
                    problems.extend(unknown_in(Node(line, Origin(path, number, Path())), known_in(draft.tree)))
        if settings.code and not os.path.isdir(settings.code):
            problems.append(
                draft.origin("code").problem(f"code: {settings.code} is not a folder. Name the one with your script.")
            )
        if problems:
            raise SpecError(problems)
        if (settings.root, "\\" in draft.name) not in self._writable:
            _check_root(draft)
            self._writable.add((settings.root, False))
        code = self._code(draft)
        _check_working_folder(draft, code)
        spec = ArmSpec.model_construct(
            **dict(settings),
            name=draft.name,
            family=draft.family,
            grid=draft.grid,
            branch=draft.branch,
            edition=EDITION,
            spellings=spellings_in(draft.tree),
            snapshot=code.snapshot if code else None,
            templates=templates,
            trainer_as_written=draft.trainer_as_written,
            from_cluster=keys_from_cluster(draft.tree),
            clusters=[*draft.clusters],
            science={},
        )
        _check_rendering(spec)
        files = (
            {name: code.files[name] for name in sorted(named_paths(spec, spec.spellings)) if name in code.files}
            if code
            else {}
        )
        science = describe_science(spec, inputs, files)
        return ResolvedArm(spec.model_copy(update={"science": science}), code, draft.branch_line, draft.tree)

    def _code(self, draft: Draft) -> CodeTree | None:
        folder = draft.settings.code
        if folder is not None and folder not in self._trees:
            try:
                self._trees[folder] = scan(Path(folder), self._all_inputs, self._leave_out, self._named)
            except (ValueError, OSError) as error:
                raise draft.origin("code").error(f"code: {error}.") from None
        return None if folder is None else self._trees[folder]


def _check_rendering(spec: ArmSpec) -> None:
    for name, template in spec.templates.items():
        later = dict.fromkeys((*PER_ALLOCATION, *(f"render.{each}" for each in spec.render)), "/")
        render(template, spec.render[name], {**values_of(spec), **later})


def _check_root(draft: Draft) -> None:
    folder = Path(draft.settings.root, draft.settings.campaign)
    existing = nearest_existing(folder)
    try:
        tempfile.TemporaryFile(dir=existing).close()  # permission bits do not tell of read-only mounts
    except OSError as error:
        cause = f"{existing} is not a folder that you can write to: {error.strerror}"
        raise draft.origin("root").error(f"root: {cause}. Name another.") from None
    if "\n" in str(folder) or "\\" in str(folder / draft.name):
        raise draft.origin("root").error(
            f"Slurm cannot log below {folder / draft.name}: it has a backslash or a line break. "
            "Set another `root`, or rename the arm."
        )


def _check_working_folder(draft: Draft, code: CodeTree | None) -> None:
    if not (draft.settings.links or draft.settings.stop.file):
        return
    taken = (
        {str(path) for name in (*code.files, *code.symlinks) for path in (Path(name), *Path(name).parents)}
        if code
        else set()
    )
    for name in draft.settings.links:
        if name in taken and not (code and name in code.symlinks):
            raise draft.origin("links", name).error(
                f"links.{name}: the code has a file or folder of that name. Add it to .gitignore."
            )
    if (file := draft.settings.stop.file) and (
        os.path.normpath(file) in {".", *taken, *draft.settings.links} or not OUTPUT_PREFIX.sub("", file)
    ):
        raise draft.origin("stop", "by").error(
            f"stop.by: {file} exists already. Name a file that only asks for a stop."
        )
