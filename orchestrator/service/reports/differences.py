"""What differs between two arms: their settings and their code."""

from orchestrator.errors import BadInputError
from orchestrator.model.arm import ArmSpec
from orchestrator.model.secrets import MASK
from orchestrator.schemas.differences import ArmDifferences, DifferingSetting
from orchestrator.service.context import Context
from orchestrator.service.reports.code_differences import code_differences
from orchestrator.spec.identity.science import NOT_SET, Pairs, side_by_side
from orchestrator.store.queries import get_arm

_IN_AN_OUTLINE = ("seed", "params.", "until", "cluster", "resources.nodes", "resources.gpus", "resources.time")


def differences(context: Context, left: str, right: str, *, with_code: bool) -> ArmDifferences:
    """Without `with_code`, the files that differ are only named."""
    old, new = _spec_of(context, left), _spec_of(context, right)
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
        code=code_differences(old, new, with_text=with_code),
    )


def _spec_of(context: Context, full_name: str) -> ArmSpec:
    campaign, _, name = full_name.partition("/")
    if not (campaign and name):
        raise BadInputError(f"{full_name[:100]!r} does not name one arm. Write CAMPAIGN/ARM.")
    with context.database.read() as session:
        return ArmSpec.model_validate(get_arm(session, campaign, name).spec)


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
