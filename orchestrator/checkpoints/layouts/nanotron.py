"""nanotron's step folder. The name of each rank's file gives the size of the whole grid."""

import itertools
import math
import re
from collections.abc import Iterator

from orchestrator.checkpoints.layouts.pickles import count, dig
from orchestrator.checkpoints.layouts.survey import Survey, ranks

METADATA = "checkpoint_metadata.json"
_OPTIMIZER_SETTINGS = "optimizer/optimizer_config.json"
_AXIS = re.compile(r"(?<![a-z])((?:tp|dp|pp|exp)-)(\d+)(-of-(\d+))")
_TENSOR_AXIS = re.compile(r"(tp-rank-)(\d+)(-of-(\d+))")  # a weight lives on one pipeline rank only
_WEIGHT = re.compile(r"model/.+/model_[^/]+\.safetensors")


def recognises(survey: Survey) -> bool:
    names = survey.files
    if names.keys() == {"config.yaml"}:
        return survey.name.isdecimal()
    ranked = any(name.startswith(("optimizer/", "random/")) and _AXIS.search(name) for name in names)
    return ranked or (any(map(_WEIGHT.fullmatch, names)) and ("config.yaml" in names or METADATA in names))


def check(survey: Survey) -> str:
    if survey.expected_update is None and survey.name.isdecimal():
        survey.expected_update = int(survey.name)
    if not survey.require([METADATA, "model_config.json"], ": the save did not finish"):
        return "nanotron"
    metadata = survey.json(METADATA)
    survey.note_update(METADATA, count(dig(metadata, "metas", "last_train_step") or dig(metadata, "last_train_step")))
    survey.json("model_config.json")
    survey.json(_OPTIMIZER_SETTINGS)
    for folder in ("model", "optimizer", "lr_scheduler", "random"):
        axis, suffix = (_TENSOR_AXIS, ".safetensors") if folder == "model" else (_AXIS, ".pt")
        names = [name for name in survey.files if name.startswith(f"{folder}/") and name.endswith(suffix)]
        if not names:
            survey.problems.append(f"{folder}/ is missing or empty")
        one_of_each = {axis.sub(r"\1\3", name): name for name in names}
        if survey.require(sibling for name in one_of_each.values() for sibling in _grid(name, axis)):
            for name in names:
                survey.tensors(name)
        if folder == "random" and names and _AXIS.search(names[0]):
            survey.note_world_size(names[0], math.prod(int(match[4]) for match in _AXIS.finditer(names[0])))
    return "nanotron"


def _grid(name: str, axis: re.Pattern[str]) -> Iterator[str]:
    sizes = [int(match[4]) for match in axis.finditer(name)]
    if ranks(math.prod(sizes)):
        template = axis.sub(r"\1%d\3", name.replace("%", "%%"))
        yield from (template % place for place in itertools.product(*map(range, sizes)))
