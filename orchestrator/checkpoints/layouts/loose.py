"""The files that no rule of a layout asks for: a user's extras, or all of an unknown layout."""

from __future__ import annotations

from orchestrator.checkpoints.layouts import dcp, orbax
from orchestrator.checkpoints.layouts.names import TORCH_SUFFIXES
from orchestrator.checkpoints.layouts.safetensors_file import looks_like_safetensors
from orchestrator.checkpoints.layouts.spans import DamageError
from orchestrator.checkpoints.layouts.survey import Survey, read_json
from orchestrator.checkpoints.layouts.torch_file import ZIP_MAGIC

_ZIP_END = b"PK\x05\x06"
_ZIP_END_SIZE = 22


def check(survey: Survey, *, known_layout: bool) -> None:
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
