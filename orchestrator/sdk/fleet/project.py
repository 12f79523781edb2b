"""The files of this machine that arms need on a cluster.

They go to the same paths below one folder there, so a relative path means what it does here. A path that starts with
/, ~ or a variable is the cluster's own.
"""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.armdir.user_files import commit_of, digest_input, hash_once
from orchestrator.errors import BadInputError, SpecError, listed
from orchestrator.handoff.secrets import is_a_key_file
from orchestrator.model.arm import Settings
from orchestrator.model.paths import SENT_CLUSTER, SENT_LISTING
from orchestrator.model.placeholders import fill, names_in, param_values
from orchestrator.progress import Progress
from orchestrator.schemas.transfers import Shipment, ShippedFile, Sources
from orchestrator.sdk.fleet.mirror import ThisMachine, copy
from orchestrator.sdk.fleet.roster import Member, paths_of
from orchestrator.spec.arms import Stacked, spellings_in, stack_arms
from orchestrator.spec.identity.science import files_of_module, named_paths
from orchestrator.spec.identity.snapshot import scan
from orchestrator.spec.parsing.documents import read_document
from orchestrator.spec.parsing.layers import CLUSTERS_FILE, Clusters, is_of_the_cluster, with_includes
from orchestrator.spec.parsing.nodes import Node
from orchestrator.spec.parsing.validation import DATA_PATHS, rewrite
from trainonce.hashing import files_under
from trainonce.storage import FORMAT

if TYPE_CHECKING:
    from orchestrator.schemas.station import Station

_SETTINGS_FILES = ("render.*", "trainer.deepspeed")
_BESIDE_TOKENS = "manifest.json"


@dataclass
class Project:
    """Its paths are real ones. The links on the way to each go along too."""

    home: Path
    folders: set[Path] = field(default_factory=set)  # those whose clusters.yaml counts
    files: set[Path] = field(default_factory=set)
    inputs: set[Path] = field(default_factory=set)
    code: set[Path] = field(default_factory=set)
    not_code: set[Path] = field(default_factory=set)
    named: set[str] = field(default_factory=set)  # in the code, by a command
    notes: list[str] = field(default_factory=list)
    _links: dict[Path, Path] = field(default_factory=dict)
    _shipment: Shipment | None = None

    def add_document(self, document: Node, file: Path | None) -> None:
        """With what it includes."""
        read = [file] if file else []
        with_includes(document, read)
        for each in (document, *map(read_document, read[bool(file) :])):
            for node in _nodes_at(each, ("include", "include.*")):
                if self._find(node) is None:
                    raise node.origin.error(
                        "For a cluster with `ssh`, write this as a path from the file's own folder."
                    )
        self.files.update(read)
        self.not_code.update(read)

    def add_settings(self, tree: Node, *, needed: bool = True) -> None:
        """The data of an arm that is not `needed` is only kept out of the code."""
        values = _values_in(tree)
        for path in filter(None, (self._find(node, values) for node in _nodes_at(tree, DATA_PATHS))):
            (self.inputs if needed else self.not_code).add(path)
            if needed and tree.get("trainer") and path.suffix == ".bin":
                self.files.add(path.with_name(_BESIDE_TOKENS))
        if needed:
            self.files.update(filter(None, map(self._find, _nodes_at(tree, _SETTINGS_FILES))))
            self.code.update(filter(None, map(self._find, _nodes_at(tree, ["code"]))))
        self.named.update(_named_in(tree))

    def add_input(self, path: Node, tree: Node) -> None:
        self.inputs.update(filter(None, [self._find(path, _values_in(tree))]))

    def add_arms(self, arms: Sequence[Stacked], needed: Iterable[str]) -> None:
        names = set(needed)
        for arm in arms:
            self.add_settings(arm.tree, needed=arm.name in names)

    def add_recorded(self, sources: Sources, sent: str, *, with_inputs: bool) -> dict[str, Path]:
        """What an arm was taken from, as it is today. Return those files and folders by their paths in the record."""

        def ours(paths: Iterable[str | None]) -> dict[str, Path]:
            here = {path: Path(path.removeprefix(sent)) for path in paths if path and path.startswith(f"{sent}/")}
            return {there: path for there, path in here.items() if path.exists()}

        code, file, files = ours([sources.code]), ours([sources.file]), ours(sources.files)
        inputs = ours(sources.inputs) if with_inputs else {}
        self.code.update(code.values())
        self.not_code.update(folder / name for folder in code.values() for name in sources.not_code)
        self.files.update(files.values())
        self.inputs.update(inputs.values())
        self.named.update(sources.named)
        for path in file.values():
            self.files.add(path)
            self.folders.add(path.parent)
            self.not_code.add(path.with_name(CLUSTERS_FILE))
            with suppress(SpecError):  # the cluster will say so, if it matters
                self.add_document(document := read_document(path), path)
                self.add_arms(stack_arms(with_includes(document, []), Node({}, document.origin)), needed=())
        return {**code, **file, **files, **inputs}

    def add_those_put_back(self, sources: Sources, sent: str) -> bool:
        """Return whether this machine has any input as the arm needs it, whose copy there is not."""
        before = len(self.inputs)
        for source, digest in (each for each in sources.spoilt if each[0].path.startswith(f"{sent}/")):
            with suppress(OSError):
                if digest_input(here := source.model_copy(update={"path": source.path.removeprefix(sent)})) == digest:
                    self.inputs.add(Path(here.path))
        return len(self.inputs) > before

    def send(self, member: Member, progress: Progress) -> str:
        """Return the folder there below which our paths lie."""
        sent, shipment = member.grounds().sent, self._ship().model_copy(deep=True)
        for folder in self.folders:
            shipment.texts[_name(folder / SENT_CLUSTER)] = _entry_of(member, Clusters.load(self.home, folder))

        def deliver(station: "Station") -> None:
            copy(ThisMachine(), shipment, station, sent, f"Sending to {member.name}", progress)
            station.settle_files(sent, shipment)

        member.ask(deliver)
        return sent

    def _find(self, node: Node, values: dict[str, object] | None = None) -> Path | None:
        """None if it is the cluster's, or only a job can tell what it is."""
        text = node.string("A path")
        if values is not None and values.keys() >= set(names_in(text)):
            text = fill(text, values)
        if not text or is_of_the_cluster(text) or "{{" in text or "\0" in text:
            return None
        if "$" in text:
            raise node.origin.error(
                f"For a cluster with `ssh`, a variable may only begin a path, and {text} has one inside."
            )
        place = Path(os.path.realpath(node.origin.folder))
        for part in Path(text).parts:
            if (place := Path(os.path.normpath(place / part))).is_symlink():
                self._links[place] = Path(os.path.realpath(place))
                place = self._links[place]
        return place

    def _ship(self) -> Shipment:
        if self._shipment is None:
            shipment = Shipment(folder="/")
            try:
                for folder in sorted(filter(Path.is_dir, self.code)):
                    self._add_code(shipment, folder)
                inputs = sorted(path for path in self.inputs if path.exists())
                paths = {path for path in (*self.files, *inputs) if path.is_file()}
                paths |= {folder / name for folder in inputs if folder.is_dir() for name in files_under(folder)}
                for path, digest in zip(paths, hash_once([*paths]), strict=True):
                    found = path.stat()
                    file = ShippedFile(digest=digest, size=found.st_size, executable=bool(found.st_mode & 0o100))
                    shipment.files[_name(path)] = file
            except OSError as error:
                raise BadInputError(f"{error.filename} cannot be read: {error.strerror}. Nothing was sent.") from None
            shipment.links |= {_name(link): os.path.relpath(to, link.parent) for link, to in self._links.items()}
            shipment.links = {name: to for name, to in shipment.links.items() if name not in shipment.files}
            shipment.inputs = [*map(_name, inputs)]
            shipment.whole += [_name(path) for path in inputs if path.is_dir()]
            self._shipment = shipment
        return self._shipment

    def _add_code(self, shipment: Shipment, folder: Path) -> None:
        """What git ignores may hold a secret, so it stays here unless a command names it."""
        try:
            tree = scan(folder, self.inputs, {*self.not_code, *self._links, self.home.resolve()}, self.named)
        except ValueError as error:
            raise BadInputError(f"code: {error}.") from None
        keys = [name for name in tree.files if is_a_key_file(folder / name)]
        staying = {*keys, *(name for name in tree.unversioned if name not in self.named)}
        names, executable = [name for name in tree.files if name not in staying], set(tree.executable)
        for name in names:
            size = (folder / name).stat().st_size
            shipment.files[_name(folder / name)] = ShippedFile(
                digest=tree.files[name], size=size, executable=name in executable
            )
        shipment.links |= {_name(folder / name): target for name, target in tree.symlinks.items()}
        listing = {"files": [*names, *tree.symlinks], "commit": commit_of(folder)}
        shipment.texts[_name(folder / SENT_LISTING)] = json.dumps({"format": FORMAT, **listing})
        shipment.whole.append(_name(folder))
        outside = [name for name, target in tree.symlinks.items() if os.path.isabs(target) and os.path.exists(target)]
        if behind := sorted({*staying, *tree.ignored, *outside}):
            self.notes.append(
                f"What git ignores, files of keys and what links lead to stay on this machine: {listed(behind)}. "
                "If the script reads any of it, declare that under `inputs`."
            )


def _name(path: Path) -> str:
    return str(path).removeprefix("/")


def _nodes_at(tree: Node, patterns: Iterable[str]) -> Iterator[Node]:
    found: list[Node] = []
    for pattern in patterns:
        rewrite(tree, pattern.split("."), lambda node: found.append(node) or node)  # type: ignore[func-returns-value]
    return iter(found)


def _values_in(tree: Node) -> dict[str, object]:
    params, seed = tree.get("params"), tree.get("seed")
    plain = params.plain() if params and isinstance(params.value, dict) else {}
    return {**param_values(plain, spellings_in(tree)), "seed": seed.plain() if seed else 0}


def _named_in(tree: Node) -> set[str]:
    """By any of its commands."""
    params = tree.get("params")
    keys = ("command", "gate", "setup", "after", "after.command", "evaluate", "evaluate.command")
    lines = [node.string("") for node in _nodes_at(tree, (f"{key}{items}" for key in keys for items in ("", ".*")))]
    plain = params.plain() if params and isinstance(params.value, dict) else {}
    named = named_paths(Settings.model_construct(command=" ".join(lines), params=plain), spellings_in(tree))  # type: ignore[call-arg]
    modules = (node.string("").partition(":")[0] for node in _nodes_at(tree, ["trainer.model.factory"]))
    return named | {name for module in modules for name in files_of_module(module, "/__init__.py")}


def _entry_of(member: Member, clusters: Clusters) -> str:
    """With its templates worked in, and without the way there."""
    ours = paths_of(clusters.known[member.name])
    others = (paths_of(entry) for entry in clusters.known.values() if isinstance(entry.value, dict))
    moved = {
        path: ours[name] for each in others for name, path in each.items() if name in ours and path not in ours.values()
    }
    return (
        f'{{"name": "{member.name}", "moved": {json.dumps(moved)}, "profile": {_as_yaml(member.profile(clusters))}}}\n'
    )


def _as_yaml(node: Node) -> str:
    """A number keeps its spelling, as `account: 007` must."""
    if isinstance(node.value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {_as_yaml(item)}" for key, item in node.value.items()) + "}"
    if isinstance(node.value, list):
        return "[" + ", ".join(map(_as_yaml, node.value)) + "]"
    return node.text if node.text and isinstance(node.value, int | float) else json.dumps(node.value)
