"""`from`: reading it, refusing a cycle, and finding the one parent that goes with a branch's seed and grid values."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from orchestrator.errors import listed, suggest
from orchestrator.model.arm import ArmSpec, Branch
from orchestrator.model.fields import composed
from orchestrator.model.placeholders import fill, flatten, names_in, param_values
from orchestrator.spec.parsing.nodes import Node, Origin

_FORMS = "Write ARM@UPDATE, such as trunk@8000, or ARM for its end. CAMPAIGN/ARM reaches another campaign."


def read_from(node: Node, params: Node | None) -> Branch:
    values = param_values(params.plain(), dict(params.spellings("params"))) if params else {}
    text = node.string("from")
    for name in names_in(text):
        if name not in values:
            raise node.origin.error(f"from: {{{{{name}}}}} has no value here. {suggest(name, values, 'placeholders')}")
    match = re.fullmatch(r"([^@/]+/)?([^@/]+?)(?:\s*@\s*([1-9][0-9_]{0,14}))?", composed(fill(text, values).strip()))
    if match is None:
        raise node.origin.error(f"from: {text!r} is not an origin. {_FORMS}")
    return Branch(named=f"{match[1] or ''}{match[2]}", update=int(match[3].replace("_", "")) if match[3] else None)


def depths(parents: Mapping[str, tuple[str, Origin]]) -> dict[str, int]:
    """How many arms of the file lie above each that is given with its parent. Raises at a cycle."""
    found: dict[str, int] = {}
    for name in parents:
        line = [name]
        while line[-1] in parents and line[-1] not in found:
            parent, origin = parents[line[-1]]
            if parent in line:
                cycle = " from ".join([*line[line.index(parent) :], parent])
                raise origin.error(f"from: that makes a cycle: {cycle}. One of them must begin from zero.")
            line.append(parent)
        base = found.get(line[-1], 0)
        found |= {each: base + depth for depth, each in enumerate(reversed(line))}
    return found


class Family:
    """The arms that a `from` may mean."""

    def __init__(self, members: Sequence[ArmSpec]) -> None:
        self._keys = list(dict.fromkeys(key for each in members for key in each.grid))
        self._members = [(each, self._values_of(each)) for each in members]
        self._having: dict[tuple[str, str | None], set[int]] = defaultdict(set)  # places, by a key and its value
        for place, (_, values) in enumerate(self._members):
            for key in self._keys:
                self._having[key, values.get(key)].add(place)
        self._fitting: dict[tuple[tuple[str, str], ...], dict[int, list[ArmSpec]]] = {}
        self._seeds_differ = len({each.seed for each in members}) > 1

    def parent_of(self, branch: ArmSpec, origin: Origin) -> ArmSpec:
        """A value of the parents' grid that the branch has too must be the same. So must the seed, if they differ."""
        assert branch.branch is not None
        if (first := self._members[0][0]).name == branch.branch.named.rpartition("/")[2]:
            return first  # its whole name leaves nothing to pair
        by_seed = self._by_seed(tuple(self._values_of(branch).items()))
        fitting = by_seed.get(branch.seed, []) if self._seeds_differ else next(iter(by_seed.values()), [])
        if len(fitting) == 1:
            return fitting[0]
        names = listed([each.name for each in fitting or (each for each, _ in self._members)])
        cause = f"could be any of {names}" if fitting else f"has no arm with its seed and grid values, only {names}"
        raise origin.error(f"from: for {branch.name}, {branch.branch.named} {cause}. Give both the same, or name one.")

    def _by_seed(self, wanted: tuple[tuple[str, str], ...]) -> dict[int, list[ArmSpec]]:
        """Those that have these values, or none of their own for a key. A grid may have thousands of each."""
        if wanted not in self._fitting:
            each_key = [self._having[key, value] | self._having[key, None] for key, value in wanted]
            found = self._fitting[wanted] = {}
            for place in sorted(set.intersection(*each_key)) if each_key else range(len(self._members)):
                found.setdefault(self._members[place][0].seed, []).append(self._members[place][0])
        return self._fitting[wanted]

    def _values_of(self, spec: ArmSpec) -> dict[str, str]:
        """Of the keys that the family varies, as far as this arm sets them. A rollback does not change its grid."""
        settings = {"params": spec.params, "trainer": spec.trainer_as_written, "env": spec.env}
        given = dict(flatten("", settings)) if self._keys else {}
        values = {key: spec.grid.get(key, given.get(f".{key}")) for key in self._keys}
        return {key: _comparable(value) for key, value in values.items() if value is not None}


def _comparable(value: Any) -> str:
    """The same for 3e-4 and 0.0003, and for a value and the text that a grid keeps of it."""
    if isinstance(value, dict):
        value = [f"{key}:{_comparable(item)}" for key, item in value.items()]
    text = ",".join(map(_comparable, value)) if isinstance(value, list | tuple) else str(value)
    return "".join(map(_in_one_spelling, re.split("([,:])", text)))


def _in_one_spelling(word: str) -> str:
    with suppress(ValueError):
        return repr(float(word))
    return word.lower() if word.lower() in ("true", "false") else word
