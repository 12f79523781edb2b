"""Where arms write, as far as their settings show: in their own output folders, or in a place that they share."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from orchestrator.model.arm import ArmSpec
from orchestrator.model.placeholders import PLACEHOLDER, fill, names_in, values_of
from orchestrator.model.secrets import strings_in
from orchestrator.service.programs import UNKNOWN, words_of
from orchestrator.spec.resolve import ResolvedArm

_OUTPUT = re.compile(
    r"-o|(.*[-_.])?(out(put)?|save|results?|(ckpt|checkpoints?|run|exp(eriment)?|work|default_root)(?=[-_]?[df]))"
    r"([-_]?(dir|folder|path|to))?",
    re.IGNORECASE,
)
_SETTING = re.compile(r"""^\s*["']?([\w.-]+)["']?\s*[:=]\s*["']?([^\s"',#]+)""", re.MULTILINE)


def uses_its_output_folder(spec: ArmSpec) -> bool:
    texts = list(strings_in([spec.command, spec.env, spec.links, spec.templates, spec.setup, spec.exports]))
    return any("output" in names_in(text) or "TRAINONCE_OUTPUT" in text for text in texts)


def shared_outputs(arms: Sequence[ResolvedArm]) -> dict[str, tuple[str, str]]:
    """By arm: a path that it seems to write to, and another arm that does too."""
    writers = defaultdict(list)
    for spec in (arm.spec for arm in arms):
        for path in set(_fixed_outputs(spec)):
            writers[path].append(spec.name)
    return {
        name: (path, names[name == names[0]]) for path, names in sorted(writers.items()) if names[1:] for name in names
    }


def _fixed_outputs(spec: ArmSpec) -> Iterator[str]:
    words, values = words_of(spec), values_of(spec)

    def filled(text: str) -> str:
        return fill(text, {**dict.fromkeys(PLACEHOLDER.findall(text), UNKNOWN), **values})

    settings = [*itertools.pairwise(words), *(word.partition("=")[::2] for word in words)]
    settings += [(name, filled(value)) for name, value in spec.env.items()]
    settings += [pair for text in spec.templates.values() for pair in _SETTING.findall(filled(text))]
    named = [value for key, value in settings if _OUTPUT.fullmatch(key)]
    if not (named or uses_its_output_folder(spec)) and (spec.checkpoints.path or spec.watch.update):
        # It saves somewhere, and not where we look. Any folder that it is given without a flag may be the place.
        named = [word for flag, word in itertools.pairwise(words) if flag[:1] != "-" and not os.path.isfile(word)]
    inputs = {source.path for source in spec.all_inputs().values()}
    for name in named:
        if (path := _beyond_the_working_folder(spec, name)) and path not in inputs and not path.startswith("/dev/"):
            yield path


def _beyond_the_working_folder(spec: ArmSpec, name: str) -> str | None:
    """Each arm has a working folder of its own, in which only its `links` lead to what others see too."""
    if not name or UNKNOWN in re.sub(r"^\$\{?[A-Z_]+\}?/|/\$\{?USER\}?", "", name):
        return None
    if name.startswith(("/", "~", "$")):
        return os.path.normpath(name)
    path = PurePosixPath(name)
    for link, target in spec.links.items():
        if path.is_relative_to(link):
            return None if "{{" in target else os.path.normpath(target / path.relative_to(link))
    return None
