"""What makes two arms the same experiment, and how two specs differ, in lines for people."""

import itertools
import json
import posixpath
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import listed
from orchestrator.model.arm import ArmSpec, Settings
from orchestrator.model.placeholders import PLACEHOLDER, Typed, fill, param_values, tidy
from orchestrator.model.secrets import (
    MASK,
    Masker,
    change_strings,
    is_credential,
    is_secret,
    mask_line,
    strings_in,
    without_credentials,
)
from orchestrator.model.trainer import FREE
from orchestrator.spec.identity.snapshot import CodeTree, hash_text
from trainonce.hashing import hash_json

# 007 and 3.10 name something, and 7 and 3.1 something else. 0.10, 1.0 and 1e-1 are only numbers.
_A_NAME = re.compile(r"0[0-9]+|[1-9][0-9]*\.[0-9]*[1-9]0+")


def describe_science(spec: ArmSpec, inputs: Mapping[str, str], files: Mapping[str, str]) -> dict[str, Any]:
    """The value that the science digest hashes. It holds no name, location, resource, policy or secret."""
    command, env = (change_strings(without_credentials(each), tidy) for each in (spec.command, spec.env))
    params = without_credentials(_with_names(spec.params, "params", spec.spellings))
    templates = {name: tidy(without_credentials(text)) for name, text in spec.templates.items()}
    return _science(spec, command, env, params, templates, inputs, files)


def as_written_here(spec: ArmSpec) -> dict[str, Any]:
    """The science of a campaign file that says what a recorded arm's settings do.

    A recorded arm keeps its own, though it has moved to other paths or is of an earlier edition.
    """
    return describe_science(spec, _inputs(spec), spec.science.get("files", {}))


def by_value(spec: ArmSpec) -> ArmSpec:
    """To compare with an arm of edition 1, which kept no spellings."""
    return spec.model_copy(update={"spellings": {}})


def first_edition_digest(spec: ArmSpec) -> str:
    """What the same file's digest would be in edition 1."""
    files = spec.science.get("files", {})
    return hash_json(_science(spec, spec.command, spec.env, spec.params, spec.templates, _inputs(spec), files))


def named_paths(spec: Settings, spellings: Mapping[str, str]) -> set[str]:
    """Every relative path that the command or a param could mean, `-m package.module` included."""
    values = param_values(spec.params, spellings)
    known = PLACEHOLDER.sub(
        lambda match: fill(match[0], values) if match[1] in values else "",
        shlex.join(spec.command) if isinstance(spec.command, list) else spec.command or "",
    )
    words = re.split(r"""[\s=,;:|&<>()'"]+""", known)
    paths = {*words, *strings_in(spec.params)}
    with suppress(ValueError):  # bash knows quoting that shlex does not
        paths.update(word.rpartition("=")[2] for word in shlex.split(known))
    modules = [(word, "/__main__.py") for flag, word in itertools.pairwise(words) if flag in ("-m", "--module")]
    if spec.trainer and spec.trainer.model.factory:
        modules.append((spec.trainer.model.factory.partition(":")[0], "/__init__.py"))
    for module, inside in modules:
        paths.update(files_of_module(module, inside))
    return {posixpath.normpath(path) for path in paths if path and not posixpath.isabs(path)}


def files_of_module(module: str, inside: str) -> list[str]:
    """Where it may lie in the code. `inside` is the file that counts if it is a package."""
    return [f"{top}{module.replace('.', '/')}{end}" for top in ("", "src/") for end in (".py", inside)]


def _science(
    spec: ArmSpec,
    command: Any,
    env: Mapping[str, str],
    params: Mapping[str, Any],
    templates: Mapping[str, str],
    inputs: Mapping[str, str],
    files: Mapping[str, str],
) -> dict[str, Any]:
    science = {
        "command": command,
        "trainer": spec.trainer.science() if spec.trainer else None,
        "params": params,
        "env": env,
        "inputs": dict(inputs),
        "render": {name: hash_text(text) for name, text in templates.items()},
        "files": dict(files),
        "from": _origin(spec),
    }
    return {"seed": spec.seed, **{key: value for key, value in science.items() if value}}


def _origin(spec: ArmSpec) -> dict[str, Any] | None:
    return spec.branch.science() if spec.branch else {"checkpoint": spec.start_digest} if spec.start_digest else None


def beginning_at(spec: ArmSpec, **origin: Any) -> ArmSpec:
    """With another `branch` or `start_digest`, and the science that follows."""
    spec = spec.model_copy(update=origin)
    science = {key: value for key, value in {**spec.science, "from": _origin(spec)}.items() if value is not None}
    return spec.model_copy(update={"science": science})


def _inputs(spec: ArmSpec) -> dict[str, str]:
    return {name: spec.input_digest(name) for name in spec.all_inputs()}


def _with_names(value: Any, name: str, spellings: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_names(item, f"{name}.{key}", spellings) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_names(item, f"{name}.{index}", spellings) for index, item in enumerate(value)]
    return spellings[name] if _A_NAME.fullmatch(spellings.get(name, "")) else value


_MISSING = object()
_SETTINGS = {
    *("cluster", "root", "launch", "resume_args", "links", "setup", "exports", "wrap", "gate", "resources", "until"),
    *("checkpoints", "stop", "watch", "hook", "after", "evaluate", "policy", "tags", "note", "clusters"),
}
_FILES = 20
NOT_SET = "(not set)"
Pairs = dict[str, tuple[str, str]]  # two values as text, by their key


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
    science, settings = (
        {key: f"{key}: {before} -> {after}" for key, (before, after) in each.items()} for each in side_by_side(old, new)
    )
    files = []
    if old.code_digest != new.code_digest:
        files = (code.changes_since(old.code_folder) if code else []) or ["its list of files"]
    return Differences(science, settings, files)


def side_by_side(old: ArmSpec, new: ArmSpec) -> tuple[Pairs, Pairs]:
    """What differs in the science, and what in the other settings. No value shows a secret."""
    mask = Masker([old, new])
    science, settings = (
        {key: (mask(before), mask(after)) for key, (before, after) in _leaves(of(old), of(new)).items()}
        for of in (as_written_here, _settings)
    )
    return science, {key: pair for key, pair in settings.items() if key not in science}


def describe_files(files: list[str]) -> str:
    return f"code: {listed(files, _FILES)}"


def _settings(spec: ArmSpec) -> dict[str, Any]:
    """With what the science leaves out of its own keys: secrets, and how a number is spelled."""
    params = param_values(spec.params, spec.spellings).items()
    return {
        **spec.model_dump(mode="json", include=_SETTINGS),
        "trainer": _trainer_settings(spec),
        "inputs": {name: source.path for name, source in spec.all_inputs().items()},
        "command": change_strings(spec.command, tidy),
        "env": change_strings(spec.env, tidy),
        "render": {name: hash_text(tidy(text)) for name, text in spec.templates.items()},
        **{name: each for name, each in params if not isinstance(getattr(each, "value", None), dict)},
    }


def _trainer_settings(spec: ArmSpec) -> dict[str, Any] | None:
    """`coalesce: false` counts only where it was written, since arms on record have it by default."""
    if spec.trainer is None:
        return None
    written = "coalesce" in ((spec.trainer_as_written or {}).get("batch") or {})
    refused = {"batch": {"coalesce": False}} if written and not spec.trainer.batch.coalesce else {}
    return {**spec.trainer.model_dump(include=set(FREE)), **refused}


def _leaves(old: Any, new: Any, key: str = "") -> Pairs:
    left = {} if old is _MISSING else old
    right = {} if new is _MISSING else new
    if isinstance(left, dict) and isinstance(right, dict) and (left or right):
        below = (
            _leaves(left.get(name, _MISSING), right.get(name, _MISSING), f"{key}.{name}".lstrip("."))
            for name in {**left, **right}
        )
        return {leaf: pair for each in below for leaf, pair in each.items()}
    if _show(old) == _show(new):
        return {}
    name = key.rpartition(".")[2]
    secret = key.startswith(("env.", "exports.")) and is_secret(name)
    before, after = (
        MASK if (secret or is_credential(name, each)) and isinstance(each, str) else _shorten(_show(each))
        for each in (change_strings(old, mask_line), change_strings(new, mask_line))
    )
    return {key: (before, after)}


def _show(value: Any) -> str:
    if isinstance(value, Typed):
        return value.text
    return NOT_SET if value is _MISSING or value is None else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _shorten(shown: str) -> str:
    return shown[1:13] if re.fullmatch(r'"[0-9a-f]{64}"', shown) else shown
