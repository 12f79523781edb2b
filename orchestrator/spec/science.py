"""What makes two arms the same experiment."""

import itertools
import posixpath
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from orchestrator.model.arm import ArmSpec, Settings
from orchestrator.model.placeholders import PLACEHOLDER, fill, param_values, tidy
from orchestrator.model.secrets import change_strings, strings_in, without_credentials
from orchestrator.spec.snapshot import hash_text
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
    }
    return {"seed": spec.seed, **{key: value for key, value in science.items() if value}}


def _inputs(spec: ArmSpec) -> dict[str, str]:
    return {name: spec.input_digest(name) for name in spec.all_inputs()}


def _with_names(value: Any, name: str, spellings: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _with_names(item, f"{name}.{key}", spellings) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_names(item, f"{name}.{index}", spellings) for index, item in enumerate(value)]
    return spellings[name] if _A_NAME.fullmatch(spellings.get(name, "")) else value
