"""From an arm's `checkpoints` keys to the shape that is looked for in its output folder."""

import posixpath

from orchestrator.spec.models import ArmSpec
from orchestrator.spec.placeholders import fill, values_of
from orchestrator.spec.script import OUTPUT_PREFIX
from trainonce.pattern import DEFAULT, Pattern
from trainonce.shape import Shape


def shape_of(spec: ArmSpec) -> Shape:
    require = tuple(fill(glob, {**values_of(spec), "output": "."}) for glob in spec.checkpoints.require)
    return Shape(Pattern(below_output(spec, spec.checkpoints.path or DEFAULT)), require)


def below_output(spec: ArmSpec, path: str) -> str:
    """People give the path as the script sees it, too: through one of the `links`."""
    for name, target in spec.links.items():
        if path.startswith(f"{name}/") and OUTPUT_PREFIX.match(target):
            path = f"{target}/{path.removeprefix(f'{name}/')}"
    return posixpath.normpath(fill(OUTPUT_PREFIX.sub("", path), {**values_of(spec), "output": "."}))
