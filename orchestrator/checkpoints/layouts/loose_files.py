"""Files that are judged each on its own.

These are a checkpoint that is one file (torch.save, Lightning or safetensors), and the files that no rule of a layout
asks for: a user's extras, or all of an unknown layout.
"""

from pathlib import Path
from typing import Any

from orchestrator.checkpoints.layouts import dcp, orbax
from orchestrator.checkpoints.layouts.pickles import count, dig, fields
from orchestrator.checkpoints.layouts.spans import DamageError
from orchestrator.checkpoints.layouts.survey import TORCH_SUFFIXES, Survey, read_json
from orchestrator.checkpoints.layouts.tensor_files import ZIP_MAGIC, Entry, looks_like_safetensors

_STEP_KEYS = ("global_step", "update", "step", "iteration", "iter_num")
_LIGHTNING_VERSION = "pytorch-lightning_version"


def check_single(survey: Survey, name: str) -> str | None:
    """Gives the layout, if it is one of these."""
    if survey.files[name] == 0:
        survey.problems.append(f"{name} is empty")
        return None
    if not holds_tensors(survey, name):
        check_rest(survey, known_layout=False)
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
    saved = survey.tensors(checkpoint.name) if holds_tensors(survey, checkpoint.name) else None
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


_ZIP_END = b"PK\x05\x06"
_ZIP_END_SIZE = 22


def check_rest(survey: Survey, *, known_layout: bool) -> None:
    for prefix in dcp.folders(survey):
        dcp.check_folder(survey, prefix)
    if not known_layout:
        for prefix in orbax.folders(survey):
            orbax.check_folder(survey, prefix)
    for name in survey.files:
        if name in survey.examined:
            continue
        if name.endswith(".json"):
            with survey.reading(name):
                try:
                    read_json(survey.span(name))
                except DamageError:
                    if not known_layout:
                        raise
                    survey.warnings.append(f"{name} is not valid JSON, but is no part of this layout")
        elif holds_tensors(survey, name):
            survey.tensors(name, needed=False)


def holds_tensors(survey: Survey, name: str) -> bool:
    """Whether a file is, or was meant to be, torch.save or safetensors. A `.bin` or `.ckpt` can be anything."""
    span = survey.span(name)
    named = name.endswith(TORCH_SUFFIXES)
    if name.endswith(".safetensors") or (named and span.size == 0):
        return True
    try:
        head = span.head(16)
        if head.startswith(ZIP_MAGIC) or looks_like_safetensors(head):
            return True
        if named and (head.startswith(b"\x80\x02") or ZIP_MAGIC.startswith(head) or not any(head)):
            return True
        return (
            name.endswith((*TORCH_SUFFIXES, ".bin"))
            and span.size >= _ZIP_END_SIZE
            and span.part(span.size - _ZIP_END_SIZE, len(_ZIP_END)).read() == _ZIP_END
        )
    except (DamageError, FileNotFoundError, NotADirectoryError, IsADirectoryError):
        survey.problems.append(f"{name} changed while it was read")
        return False
