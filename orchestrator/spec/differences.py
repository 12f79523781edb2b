"""How two specs of one arm differ, in lines for people."""

import json
import re
from dataclasses import dataclass
from typing import Any

from orchestrator.model.arm import ArmSpec
from orchestrator.model.placeholders import Typed, param_values, tidy
from orchestrator.model.secrets import MASK, Masker, change_strings, is_credential, is_secret, mask_line
from orchestrator.model.trainer import FREE
from orchestrator.spec.science import as_written_here
from orchestrator.spec.snapshot import CodeTree, hash_text

_MISSING = object()
_SETTINGS = {
    *("cluster", "root", "launch", "resume_args", "links", "setup", "exports", "wrap", "gate", "resources", "until"),
    *("checkpoints", "stop", "watch", "hook", "after", "policy"),
}
_FILES = 20


@dataclass(frozen=True)
class Differences:
    """Each line reads like `params.lr: 0.1 -> 0.2`, and is kept under its key. No line shows a secret."""

    science: dict[str, str]
    settings: dict[str, str]
    code: list[str]  # files, such as `train.py (changed)`

    def __bool__(self) -> bool:
        return bool(self.science or self.settings or self.code)

    def lines(self) -> list[str]:
        return [*self.science.values(), *self.settings.values(), *([describe_files(self.code)] if self.code else [])]

    def __str__(self) -> str:
        return "; ".join(self.lines())


def compare(old: ArmSpec, new: ArmSpec, code: CodeTree | None = None) -> Differences:
    """`code` is that of the new one, where it has been read again."""
    mask = Masker([old, new])
    science = {key: mask(line) for key, line in _leaves(as_written_here(old), as_written_here(new)).items()}
    settings = {key: mask(line) for key, line in _leaves(_settings(old), _settings(new)).items() if key not in science}
    files = []
    if old.code_digest != new.code_digest:
        files = (code.changes_since(old.code_folder) if code else []) or ["its list of files"]
    return Differences(science, settings, files)


def describe_files(files: list[str]) -> str:
    more = f" and {len(files) - _FILES} more" if files[_FILES:] else ""
    return f"code: {', '.join(files[:_FILES])}{more}"


def _settings(spec: ArmSpec) -> dict[str, Any]:
    """With what the science leaves out of its own keys: secrets, and how a number is spelled."""
    params = param_values(spec.params, spec.spellings).items()
    return {
        **spec.model_dump(mode="json", include=_SETTINGS),
        "trainer": spec.trainer.model_dump(include=set(FREE)) if spec.trainer else None,
        "inputs": {name: source.path for name, source in spec.all_inputs().items()},
        "command": change_strings(spec.command, tidy),
        "env": change_strings(spec.env, tidy),
        "render": {name: hash_text(tidy(text)) for name, text in spec.templates.items()},
        **{name: each for name, each in params if not isinstance(getattr(each, "value", None), dict)},
    }


def _leaves(old: Any, new: Any, key: str = "") -> dict[str, str]:
    left = {} if old is _MISSING else old
    right = {} if new is _MISSING else new
    if isinstance(left, dict) and isinstance(right, dict) and (left or right):
        below = (
            _leaves(left.get(name, _MISSING), right.get(name, _MISSING), f"{key}.{name}".lstrip("."))
            for name in {**left, **right}
        )
        return {leaf: line for each in below for leaf, line in each.items()}
    if _show(old) == _show(new):
        return {}
    name = key.rpartition(".")[2]
    secret = key.startswith(("env.", "exports.")) and is_secret(name)
    before, after = (
        MASK if (secret or is_credential(name, each)) and isinstance(each, str) else _shorten(_show(each))
        for each in (change_strings(old, mask_line), change_strings(new, mask_line))
    )
    return {key: f"{key}: {before} -> {after}"}


def _show(value: Any) -> str:
    if isinstance(value, Typed):
        return value.text
    return "(not set)" if value is _MISSING or value is None else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _shorten(shown: str) -> str:
    return shown[1:13] if re.fullmatch(r'"[0-9a-f]{64}"', shown) else shown
