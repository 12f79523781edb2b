"""A checkpoint that is one file: torch.save, Lightning or safetensors."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from orchestrator.checkpoints.layouts import loose
from orchestrator.checkpoints.layouts.pickles import count, dig, fields
from orchestrator.checkpoints.layouts.safetensors_file import Entry
from orchestrator.checkpoints.layouts.survey import Survey

_STEP_KEYS = ("global_step", "update", "step", "iteration", "iter_num")
_LIGHTNING_VERSION = "pytorch-lightning_version"


def check(survey: Survey, name: str) -> str | None:
    """Gives the layout, if it is one of these."""
    if survey.files[name] == 0:
        survey.problems.append(f"{name} is empty")
        return None
    if not loose.holds_tensors(survey, name):
        loose.check(survey, known_layout=False)
        return None
    saved = fields(survey.tensors(name))
    if name.endswith(".safetensors") or any(isinstance(value, Entry) for value in saved.values()):
        return "safetensors"
    if _LIGHTNING_VERSION in saved:
        _check_lightning(survey, name, saved)
        return "lightning"
    key = next((key for key in _STEP_KEYS if count(saved.get(key)) is not None), None)
    survey.update = saved[key] if key else None
    if key and survey.expected_update not in (None, survey.update):
        # A script's own counter may start at 0, or count batches.
        survey.warnings.append(f"{name} has {key} {survey.update}, though it is taken for {survey.expected_update}")
    return "torch"


def recorded_best(checkpoint: Path) -> list[str]:
    """The path of the best checkpoint by each of Lightning's ModelCheckpoint callbacks, as this one knew it."""
    survey = Survey(checkpoint.parent, checkpoint.name, {checkpoint.name: checkpoint.stat().st_size}, quick=True)
    saved = survey.tensors(checkpoint.name) if loose.holds_tensors(survey, checkpoint.name) else None
    paths = (dig(state, "best_model_path") for state in fields(dig(saved, "callbacks")).values())
    return [path for path in paths if isinstance(path, str)]


def _check_lightning(survey: Survey, name: str, saved: dict[Any, Any]) -> None:
    step, version = count(saved.get("global_step")), saved[_LIGHTNING_VERSION]
    # Before 1.6, the name was one behind the contents.
    old = isinstance(version, str) and version.startswith(("0.", "1.0.", "1.1.", "1.2.", "1.3.", "1.4.", "1.5."))
    if not (old and step and step - 1 == survey.expected_update):
        survey.note_update(name, step)
    if "optimizer_states" not in saved:
        survey.warnings.append(f"{name} holds weights only, so training cannot resume from it exactly")
