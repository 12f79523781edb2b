"""Gives each branch of a submit its parent, which is part of its science."""

from dataclasses import replace
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session, undefer

from orchestrator.errors import suggest
from orchestrator.model.arm import ArmSpec, Branch
from orchestrator.model.fields import answers_to
from orchestrator.spec.branches import Family
from orchestrator.spec.identity.science import beginning_at
from orchestrator.spec.resolve import ResolvedArm
from orchestrator.store.queries import may_answer_to
from orchestrator.store.tables import ArmRow, CampaignRow


class Origins:
    """Parents come before their branches."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._settled: dict[str, ArmSpec] = {}  # as this submit leaves them, by their full names
        self._families: dict[tuple[str, str], Family] = {}

    def settle(self, spec: ArmSpec) -> None:
        self._settled[spec.full_name] = spec

    def bind(self, arm: ResolvedArm, recorded: ArmSpec | None) -> ResolvedArm:
        spec, link, where = arm.spec, arm.spec.branch, arm.branch_line
        if link is None or where is None:
            return arm
        old = recorded.branch if recorded else None
        same_words = old is not None and (old.named, old.update) == (link.named, link.update)
        family = self._family(spec.campaign, link.named)
        if family is None and recorded and same_words:  # its parent has gone since, or has another name
            return replace(arm, spec=beginning_at(spec, branch=old)).going_on_from(recorded)
        if family is None:
            raise where.error(f"from: there is no arm {link.named}. {self._hint(spec.campaign, link.named)}")
        parent = family.parent_of(spec, where)
        arm = arm.going_on_from(parent).counted(checked=False)
        spec = arm.spec
        new = Branch(
            named=link.named,
            update=link.update,
            parent=parent.full_name,
            directory=str(parent.directory),
            digest=parent.digest,
            code_digest=parent.code_digest,
            until=None if link.update else parent.target,
        )
        if old and (old.directory, old.update) == (new.directory, new.update) and old.is_of(parent):
            return replace(arm, spec=beginning_at(spec, branch=old.model_copy(update={"named": link.named})))
        if problem := self._problem(spec, new, parent):
            raise where.error(f"from: {spec.name} cannot begin at {new.origin}: {problem}.")
        return replace(arm, spec=beginning_at(spec, branch=new))

    def _family(self, own_campaign: str, named: str) -> Family | None:
        campaign, _, name = named.rpartition("/")
        key = campaign or own_campaign, name
        if key not in self._families:
            here = (each for each in self._settled.values() if each.campaign == key[0])
            members = [each for each in here if answers_to(name, each.name, each.family)] or self._recorded(*key)
            if not members:
                return None
            self._families[key] = Family([each for each in members if each.name == name] or members)
        return self._families[key]

    def _recorded(self, campaign: str, name: str) -> list[ArmSpec]:
        query = select(ArmRow).join(CampaignRow).where(CampaignRow.name == campaign, may_answer_to(name))
        rows = self._session.scalars(query.options(undefer(ArmRow.spec)).order_by(ArmRow.id))
        return [ArmSpec.model_validate(row.spec) for row in rows if answers_to(name, row.name, row.family)]

    def _hint(self, own_campaign: str, named: str) -> str:
        campaign, _, name = named.rpartition("/")
        query = (
            select(ArmRow.name, ArmRow.family).join(CampaignRow).where(CampaignRow.name == (campaign or own_campaign))
        )
        known = {family or each for each, family in self._session.execute(query)}
        known |= {each.family or each.name for each in self._settled.values() if not campaign}
        return f"{suggest(name, known, 'arms')} A parent must be on record, or be submitted along with its branch."

    def _problem(self, spec: ArmSpec, link: Branch, parent: ArmSpec) -> str | None:
        begins = link.update or parent.target
        if parent.outline:
            return "that arm is another user's. Submit with --from and its checkpoint"
        if self._descends(parent, spec.full_name):
            return "that makes a cycle"
        if link.update and parent.target and link.update > parent.target:
            return f"that arm ends at update {parent.target}"
        if begins and spec.target and spec.target <= begins:
            return f"it counts on from update {begins}, and would end at {spec.target}. Give it a later end"
        return unfit_for(parent, spec)

    def _descends(self, spec: ArmSpec, ancestor: str) -> bool:
        seen = {ancestor}
        while spec.full_name not in seen:
            seen.add(spec.full_name)
            if spec.branch is None:
                return False
            campaign, _, name = spec.branch.parent.partition("/")
            above = self._settled.get(spec.branch.parent) or next(iter(self._recorded(campaign, name)), None)
            if above is None:
                return spec.branch.parent == ancestor
            spec = above
        return True


def unfit_for(old: ArmSpec, new: ArmSpec) -> str | None:
    """Why the built-in trainer could not load the one's checkpoint with the other's settings."""
    if old.trainer is None or new.trainer is None:
        return "only one of the two uses the built-in trainer" if old.trainer or new.trainer else None
    parts: dict[str, Any] = {"model": True, "precision": True, "optimizer": {"name", "offload"}}
    free: dict[str, Any] = {"model": {"gpt": {"dropout"}}}
    before, after = (each.model_dump(include=parts, exclude=free) for each in (old.trainer, new.trainer))
    differing = [name for name in parts if before[name] != after[name]]
    return f"that checkpoint was saved with another trainer.{differing[0]}" if differing else None
