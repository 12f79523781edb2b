"""What becomes of a recorded arm whose campaign file or code has changed. The file is the truth."""

import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from orchestrator.armdir.directory import ArmDirectory
from orchestrator.checkpoints.shape import shape_of
from orchestrator.errors import ConflictError, SpecError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.history import History
from orchestrator.model.records import FailRequest
from orchestrator.model.secrets import shown_submit
from orchestrator.schemas.bodies import SubmitBody
from orchestrator.service.submit.shapes import require_workable_shapes
from orchestrator.spec.changes import (
    as_its_file_has_it,
    carry_over,
    in_place_of,
    known_digests,
    resolve_again,
    with_settings_of,
)
from orchestrator.spec.identity.science import Differences, beginning_at, by_value, compare, first_edition_digest
from orchestrator.spec.parsing.documents import parse_overrides
from orchestrator.spec.ranks import describe_change_of_ranks, require_the_same_ranks
from orchestrator.spec.resolve import ResolvedArm
from trainonce.errors import TrainonceError

Action = Literal["amend", "accept", "restart"]
_ACCEPT = "`--accept REASON` takes it and goes on from the checkpoint"
_FROM_NOT_APPLIED = "It is on record already, so --from was not applied."
_RESTART = "`--restart` begins from zero"


@dataclass(frozen=True)
class Revision:
    action: Action
    arm: ResolvedArm  # as it will be
    changes: Differences
    resumes: bool = False
    afresh: bool = False  # it begins from zero, so it takes today's environment as a new arm would


@dataclass(frozen=True)
class Review:
    revision: Revision | None = None
    notes: list[str] = field(default_factory=list)


def review(old: ArmSpec, today: ResolvedArm, body: SubmitBody) -> Review:
    """Raises ConflictError if the file is another experiment, and no option says what to do about that."""
    if old.outline:
        return Review(notes=["It is another user's, so it was not compared with the file."])
    afresh, today = today, today.going_on_from(old).counted(checked=False)
    anew = body.restart and today.spec.start_digest and old.start_from != today.spec.start_from
    new = beginning_at(today.spec, root=old.root, start_digest=today.spec.start_digest if anew else old.start_digest)
    today = replace(today, spec=beginning_at(today.spec, start_digest=new.start_digest))
    notes = [] if today.spec.root == old.root else [_stays("root", old.root)]
    if new.start_from and new.start_from != old.start_from:
        notes.append(_FROM_NOT_APPLIED)
    changes = _changes(old, ResolvedArm(new, today.code))
    if not changes:
        again = [f"Nothing differs. To train it again all the same: `trainonce restart {_name(old)}`."] * body.restart
        return Review(notes=[*notes, *again])
    earlier = bool(changes.science) and _has_been(old, today.spec)
    history, asked = _history(old), body.accept is not None or body.restart
    obstacle = _obstacle(old, new, changes, history)
    failed = _has_failed(history)
    retry = failed and not earlier and history is not None and not _has_a_checkpoint(history, new)
    must_restart = obstacle is not None or _other_ranks(old, new)
    action = _action(changes, body, unasked=retry and not asked, must_restart=must_restart)
    if "cluster" in changes.settings and action and not (retry and history and not history.open_numbers):
        raise ConflictError(f"{old.full_name}: {_stays('cluster', old.cluster)}")
    if obstacle and action in ("amend", "accept"):
        raise ConflictError(
            f"{old.full_name} cannot go on from its checkpoints, as {obstacle}. {_RESTART}. "
            "To leave it as it is, name only the other arms."
        )
    if action == "amend":
        require_the_same_ranks(old, new)
    if action is None:
        if changes.science and not earlier:
            listed = "".join(f"\n  {line}" for line in changes.lines())
            raise ConflictError(
                f"{old.full_name} is on record as another experiment:{listed}\n"
                f"{_options(changes, obstacle)} Or give the new one another name."
            )
        notes += ["It has been moved or amended with --accept since, and stays as amended."] * earlier
        return Review(notes=[*notes, *_not_applied(old, changes, obstacle, ranks=_other_ranks(old, new))])
    if action == "restart" and not (old.start_from and not new.start_from and not body.restart):
        new = new.model_copy(update={"batch_ranks": afresh.spec.batch_ranks})
    revised = _revised(action, old, replace(today, spec=new).counted(), keep_origin=not body.restart)
    require_workable_shapes(replace(revised, tree=today.tree))
    applied = compare(old, revised.spec, revised.code) or changes
    notes = [note for note in notes if not (action == "restart" and note is _FROM_NOT_APPLIED)]
    notes += ["It had failed with no checkpoint, so it takes today's file and code."] * (retry and not asked)
    notes += [f"Changed: {line}" for line in applied.lines()]
    notes += describe_change_of_ranks(old, revised.spec)
    if action == "amend" and changes.code:
        notes += _not_applied(old, Differences({}, {}, changes.code), None)
    if action != "restart" and history and history.running and (applied.science or applied.code):
        notes.append("The running job keeps what it has. To have the change at once, cancel the arm and resume it.")
    resumes = failed and (retry or action == "accept")
    return Review(Revision(action, revised, applied, resumes, afresh=retry or action == "restart"), notes)


def drift(spec: ArmSpec, home: Path, option: str | None = None) -> list[str]:
    """For a verb that works from the record: how today's file and code differ from what it is about to run."""
    if spec.outline:
        return []
    source = spec.source if spec.source and Path(spec.source.file).is_file() else None
    try:
        today = as_its_file_has_it(spec, source, home) if source else None
    except SpecError as error:
        return [f"Its campaign file cannot be compared with it: {error.problems[0]}"]
    if source is None or today is None:
        return _drift_of_code(spec, home)
    changes = _changes(spec, ResolvedArm(today.spec.model_copy(update={"root": spec.root}), today.code))
    if not changes:
        return []
    obstacle = _obstacle(spec, today.spec, changes, _history(spec))
    weighty = changes.science or changes.code or _other_ranks(spec, today.spec)
    option = "--restart" if obstacle else (option or "--accept REASON") if weighty else "--amend"
    return [
        f"It runs what is on record, and today's {'file' if changes.science or changes.settings else 'code'} "
        f"differs from that: {changes}.",
        f"To take today's instead: `{shown_submit(spec)} {option}`.",
    ]


def _action(changes: Differences, body: SubmitBody, *, unasked: bool, must_restart: bool) -> Action | None:
    """An arm takes the changes `unasked` if nothing is at stake."""
    if (unasked or body.restart) and (changes.science or changes.code or must_restart):
        return "restart"
    if body.accept is not None:
        return "accept"
    return "amend" if unasked or (body.amend and changes.settings and not changes.science) else None


def _has_been(old: ArmSpec, today: ArmSpec) -> bool:
    """Whether the file still says what it did, and it is the arm that has been moved or changed."""
    of_then = [*old.accepted, *([old.digest] if old.edition == 1 else [])]
    return today.digest in (old.digest, *old.accepted) or first_edition_digest(today) in of_then


def _drift_of_code(spec: ArmSpec, home: Path) -> list[str]:
    try:
        today = resolve_again(spec, parse_overrides([], Path()), home, known_digests(spec))
    except SpecError:  # its code folder is gone, which is no reason not to run the copy
        return []
    changes = _changes(spec, today)
    advice = f"To take today's instead: `trainonce amend {_name(spec)} --accept REASON`."
    return [f"It runs what is on record, and today's code differs from that: {changes}.", advice] * bool(changes)


def _changes(old: ArmSpec, today: ResolvedArm) -> Differences:
    if old.edition > 1:
        return compare(old, today.spec, today.code)
    changes, code = compare(old, by_value(today.spec), today.code), today.code
    if code is None or code.first_edition_digest != old.code_digest or not (changes.code or code.ignored):
        return changes
    # Nobody has edited the code, and a snapshot now has more. That matters only to an arm that may have failed for it.
    failed = _has_failed(_history(old))
    return replace(changes, code=[*changes.code, *(f"{name} (linked)" for name in code.ignored)] if failed else [])


def _revised(action: Action, old: ArmSpec, today: ResolvedArm, *, keep_origin: bool) -> ResolvedArm:
    if action == "amend":
        return ResolvedArm(with_settings_of(old, today.spec), None)
    new = carry_over(old, today.spec)
    if action == "accept":
        return ResolvedArm(in_place_of(old, new), today.code)
    origin = None if new.branch else new.start_from or (old.start_from if keep_origin else None)
    return ResolvedArm(beginning_at(new, start_from=origin, start_digest=origin and new.start_digest), today.code)


def _history(spec: ArmSpec) -> History | None:
    try:
        return ArmDirectory(spec.directory).attempts()[-1].history()
    except (TrainonceError, OSError):  # the reconciler reports it
        return None


def _has_failed(history: History | None) -> bool:
    return history is not None and isinstance(history.halt, FailRequest)


def _has_a_checkpoint(history: History, new: ArmSpec) -> bool:
    """Also by today's `checkpoints.path`, which may be the very thing that has been mended."""
    output = ArmDirectory(history.spec.directory).paths.attempt(history.attempt).output
    return bool(history.sealed) or any(shape_of(spec).pattern.find(output) for spec in (history.spec, new))


def _other_ranks(old: ArmSpec, new: ArmSpec) -> bool:
    return old.resources.world_size != new.resources.world_size


def _obstacle(old: ArmSpec, new: ArmSpec, changes: Differences, history: History | None) -> str | None:
    """Why it could not go on from its checkpoints."""
    done = history.completion if history else None
    of_the_trainer = {key for key in changes.science if key.startswith("trainer")}
    if old.trainer and done and done.sealed == old.trainer.schedule.updates:
        of_the_trainer -= {"trainer.schedule.updates"}
    if "seed" in changes.science or of_the_trainer:
        return f"its {'trainer' if of_the_trainer else 'seed'} would change"
    uncoalesces = "trainer.batch.coalesce" in changes.settings and new.trainer and not new.trainer.batch.coalesce
    if uncoalesces and history and ArmDirectory(old.directory, attempt=history.attempt).terms().get("coalesce"):
        return "it coalesces its gradients, which only a branch can change"
    if any(key.startswith("from") for key in changes.science):
        return "its origin would change"
    if "cluster" in changes.settings:
        return "it would be on another cluster"
    return "it is complete and has none" if done and not done.sealed and (changes.science or changes.code) else None


def _options(changes: Differences, obstacle: str | None, *, ranks: bool = False) -> str:
    if obstacle:
        return f"It cannot go on from its checkpoints, as {obstacle}. Submit again: {_RESTART}."
    if changes.science or changes.code or ranks:
        return f"Submit again: {_ACCEPT}, and {_RESTART}."
    return "Submit again with `--amend` to apply that."


def _not_applied(old: ArmSpec, changes: Differences, obstacle: str | None, *, ranks: bool = False) -> list[str]:
    lines = [f"Differs from what is on record, and was not applied: {line}" for line in changes.lines()]
    if "cluster" in changes.settings:
        return [*lines, _stays("cluster", old.cluster)]
    alone = ["`--amend` applies the settings alone."] if changes.settings and changes.code and not obstacle else []
    return [*lines, _options(changes, obstacle, ranks=ranks), *(() if changes.science or ranks else alone)]


def _stays(key: str, value: str) -> str:
    return (
        f"Its {key} stays {value}. To carry it on elsewhere, use `trainonce move` or `handoff`; to train it anew "
        "there, give it another name and submit with `--duplicate REASON`."
    )


def _name(spec: ArmSpec) -> str:
    return shlex.quote(spec.full_name)
