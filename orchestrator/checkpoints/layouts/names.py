"""What the name of a checkpoint says about its update."""

from __future__ import annotations

import re

TORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar", ".pt.tar")
_STATED = re.compile(
    r"^checkpoint-(\d+)$|(?<![a-z])(?:(?:global)?step|iter|iteration|update)[-_=]?(\d+)(?![a-z\d]|\.\d)"
    r"|_s(\d+)\.(?:pth?|safetensors)$",
    re.IGNORECASE,
)
_LAST_NUMBER = re.compile(r"(?:^|[-_.]|_s|steps|ckpt|checkpoint)(\d+)$")
_COUNTS_SOMETHING_ELSE = re.compile(r"(?:epoch|rank|seed|hpc_ckpt|of|state|=\d+)[-_.]\d+$", re.IGNORECASE)
_SUFFIX = re.compile(r"(\.(pt|pth|ckpt|bin|tar|pkl|safetensors)|\.orbax-checkpoint-tmp.*)+$")


def stated_update(name: str) -> int | None:
    """The number in a name that says it counts updates, so that contents can be held against it."""
    match = _STATED.search(name) or _STATED.search(_SUFFIX.sub("", name))
    return int(match[match.lastindex or 0]) if match else None


def likely_update(name: str) -> int | None:
    """Also a bare number, as in `400` or `model_400.pt`, which might count epochs."""
    stated, stem = stated_update(name), _SUFFIX.sub("", name)
    match = None if stated is not None or _COUNTS_SOMETHING_ELSE.search(stem) else _LAST_NUMBER.search(stem)
    return int(match[1]) if match else stated
