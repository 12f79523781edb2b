"""What `results` shows of one arm: each metric's last value, at whichever update that was reported."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from sqlalchemy.orm import Session

from orchestrator.model.arm import ArmSpec
from orchestrator.store.series import nearest
from orchestrator.store.tables import ArmRow, AttemptRow
from trainonce.hashing import hash_json


def results_of(session: Session, arm: ArmRow, spec: ArmSpec) -> dict[str, Any]:
    attempt = arm.attempts[-1]
    return results_with(last_values(session, attempt, attempt.metric_names), setting_of(arm.spec), spec)


def results_with(metrics: dict[str, Any], setting: str, spec: ArmSpec) -> dict[str, Any]:
    best, seed = spec.checkpoints.best, spec.params.get("seed")
    facts = {"metrics": metrics, "setting": setting, "best": best and dict(best)}
    # In the arm's row, its own seed hides a param of that name.
    return {**facts, "hidden": {"seed": seed}} if isinstance(seed, int) else facts


def without_seed(name: str) -> str:
    return re.sub(r"-s[0-9]+$", "", name)


def setting_of(spec: Mapping[str, Any]) -> str:
    """Of a stored spec. It is equal for arms that differ only in their seeds."""
    branch = spec.get("branch")
    science = {**spec["science"], "seed": None, "from": branch and [branch["named"], branch["update"]]}
    return hash_json(without_seed(spec["name"]) if spec.get("outline") else [science, spec.get("grid", {})])[:16]


def last_values(session: Session, attempt: AttemptRow, metrics: Collection[str]) -> dict[str, Any]:
    """An evaluation's figure beats one of the same name that the script has reported since."""
    values: dict[str, Any] = {}
    for evaluation in sorted((each for each in attempt.evaluations if each.counts), key=lambda each: each.of_update):
        values |= evaluation.metrics
    found = nearest(session, attempt, set(metrics) - values.keys(), 1, None, backwards=True)
    return dict(sorted({**values, **{name: value for name, (_, value) in found.items()}}.items()))
