"""What differs between two arms: their settings and their code."""

from typing import Any

from orchestrator.errors import BadInputError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.placeholders import tidy
from orchestrator.model.secrets import MASK, Masker, is_credential, is_secret, shown_env, without_credentials
from orchestrator.schemas.differences import ArmDifferences, CodeDifferences, DifferingSetting
from orchestrator.schemas.shares import Likeness
from orchestrator.service.context import Context
from orchestrator.service.reports.code_differences import code_differences, file_digests, files_that_differ
from orchestrator.spec.identity.science import NOT_SET, Pairs, side_by_side
from orchestrator.spec.identity.snapshot import hash_text
from orchestrator.store.queries import get_arm

_IN_AN_OUTLINE = ("seed", "params.", "until", "cluster", "resources.nodes", "resources.gpus", "resources.time")


def differences(context: Context, left: str, right: str, *, with_code: bool) -> ArmDifferences:
    """Without `with_code`, the files that differ are only named."""
    old, new = _spec_of(context, left), _spec_of(context, right)
    return _between(old, new, code_differences(old, new, with_text=with_code))


def likeness(context: Context, full_name: str) -> Likeness:
    """All of an arm that may leave this installation."""
    spec = _spec_of(context, full_name)
    mask = Masker([spec])
    hidden = {
        "env": shown_env(spec),
        "exports": {name: MASK if is_secret(name) else value for name, value in spec.exports.items()},
        "params": _masked(spec.params),
        "templates": {name: hash_text(tidy(without_credentials(text))) for name, text in spec.templates.items()},
        "source": None,
        "trainer_as_written": None,
        "kept_digest": spec.digest,
    }
    stored = {key: value for key, value in spec.stored().items() if key != "snapshot"}
    return Likeness(spec=mask.within({**stored, **hidden}), code_digest=spec.code_digest, files=file_digests(spec))


def differences_apart(left: Likeness, right: Likeness) -> ArmDifferences:
    """Of arms of two installations."""
    old, new = (ArmSpec.model_validate(each.spec) for each in (left, right))
    found = _between(old, new, files_that_differ(left, right))
    found.notes.append("They are on different clusters, so their secrets are not compared.")
    return found


def _masked(params: dict[str, Any]) -> dict[str, Any]:
    """Even those that are too short for a `Masker`."""
    return {
        key: _masked(value) if isinstance(value, dict) else MASK if is_credential(key, value) else value
        for key, value in params.items()
    }


def _between(old: ArmSpec, new: ArmSpec, code: CodeDifferences) -> ArmDifferences:
    science, others = side_by_side(old, new)
    science = _with_origins(science, old, new)
    settings = [
        DifferingSetting(key=key, left=_if_set(before), right=_if_set(after), science=key in science)
        for key, (before, after) in {**science, **others}.items()
    ]
    foreign = dict.fromkeys(each.full_name for each in (old, new) if each.outline)
    return ArmDifferences(
        left=old.full_name,
        right=new.full_name,
        settings=[each for each in settings if not foreign or _is_in_an_outline(each)],
        notes=[
            f"{name} is another user's, so only its seed, size and numeric params are compared." for name in foreign
        ],
        code=code,
    )


def split_name(full_name: str) -> tuple[str, str]:
    campaign, _, name = full_name.partition("/")
    if not (campaign and name):
        raise BadInputError(f"{full_name[:100]!r} does not name one arm. Write CAMPAIGN/ARM.")
    return campaign, name


def _spec_of(context: Context, full_name: str) -> ArmSpec:
    with context.database.read() as session:
        return ArmSpec.model_validate(get_arm(session, *split_name(full_name)).spec)


def _with_origins(science: Pairs, old: ArmSpec, new: ArmSpec) -> Pairs:
    """In words, where those tell the two apart. The science has only digests of them."""
    before, after = (each.branch.origin if each.branch else each.start_from or NOT_SET for each in (old, new))
    if before == after:
        return science
    return {"from": (before, after), **{key: pair for key, pair in science.items() if not key.startswith("from.")}}


def _if_set(value: str) -> str | None:
    return None if value == NOT_SET else value


def _is_in_an_outline(setting: DifferingSetting) -> bool:
    return setting.key.startswith(_IN_AN_OUTLINE) and MASK not in f"{setting.left}{setting.right}"
