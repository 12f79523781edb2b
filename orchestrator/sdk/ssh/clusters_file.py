"""Changing the home's `clusters.yaml`, which is the user's: its comments, order and other keys stay."""

import fcntl
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from orchestrator.errors import ImpossibleError, SpecError
from orchestrator.sdk.ssh.entries import state_folder
from orchestrator.spec.parsing.documents import parse_document, read_text
from orchestrator.spec.parsing.layers import CLUSTERS_FILE
from orchestrator.spec.parsing.nodes import Node, Origin


class ClustersFile:
    def __init__(self, home: Path) -> None:
        self._home, self.path = home, home / CLUSTERS_FILE

    def clusters(self) -> dict[str, Node]:
        return self._parse(self._text())

    def put(self, name: str, keys: Mapping[str, str]) -> None:
        """The entry's other keys stay."""

        def edit(text: str, clusters: Any) -> str:
            quoted = {key: v if v.isalnum() else DoubleQuotedScalarString(v) for key, v in keys.items()}
            if clusters is None or (clusters and name not in clusters and not clusters.fa.flow_style()):
                return (text and text.removesuffix("\n") + "\n") + _dump({name: quoted})
            if clusters.get(name) is None:
                clusters[name] = {}
            clusters[name].update({key: each for key, each in quoted.items() if clusters[name].get(key) != each})
            return _dump(clusters)

        self._change(edit, lambda plain: {**plain, name: {**(plain.get(name) or {}), **keys}})

    def drop(self, name: str) -> None:
        def edit(text: str, clusters: Any) -> str:
            key = next(each for each in clusters if str(each) == name)
            if clusters.fa.flow_style():
                del clusters[key]
                return _dump(clusters)
            # By lines, since the parser gives an entry the comments above the next one.
            lines, first = text.split("\n"), clusters.lc.key(key)[0]
            end = min((line for each in clusters if (line := clusters.lc.key(each)[0]) > first), default=len(lines))
            while not lines[end - 1].strip() or lines[end - 1].startswith("#"):
                end -= 1
            return "\n".join([*lines[:first], *lines[end:]])

        self._change(edit, lambda plain: {key: each for key, each in plain.items() if key != name})

    def _change(self, edit: Callable[[str, Any], str], meant: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        (folder := state_folder(self._home)).mkdir(mode=0o700, exist_ok=True)
        with (folder / ".entries.lock").open("a") as lock:
            with suppress(OSError):  # this file system has no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            old = self._text()
            if (wanted := meant(before := self._plain(old))) == before:
                return
            new = edit(old, _yaml().load(old.replace("\t", " ") if old.lstrip().startswith("{") else old))
            with suppress(SpecError):
                if self._plain(new) == wanted:
                    self._write(new)
                    return
        raise ImpossibleError(
            f"{self.path} cannot be changed without changing its other entries, which may share an anchor with this "
            "one. Edit it yourself."
        )

    def _write(self, text: str) -> None:
        path = self.path.resolve()  # it may be a link into the user's dotfiles
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete=False) as draft:
            draft.write(text.encode())
            draft.flush()
            os.fsync(draft.fileno())
        if path.exists():
            shutil.copymode(path, draft.name)
        os.replace(draft.name, path)

    def _text(self) -> str:
        return read_text(self.path) if self.path.exists() else ""

    def _parse(self, text: str) -> dict[str, Node]:
        return parse_document(text, Origin(str(self.path), 1, self._home)).mapping("A clusters file")

    def _plain(self, text: str) -> dict[str, Any]:
        return {name: node.plain() for name, node in self._parse(text).items()}


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 1 << 16
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def _dump(value: Any) -> str:
    _yaml().dump(value, text := io.StringIO())
    return text.getvalue()
