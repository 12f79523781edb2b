"""The clusters in the home's `clusters.yaml` that have the key `ssh`."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.errors import SpecError, suggest
from orchestrator.spec.parsing.documents import read_document
from orchestrator.spec.parsing.layers import CLUSTERS_FILE
from orchestrator.spec.parsing.nodes import Node

log = logging.getLogger(__name__)
LOCAL = "local"
MAX_CLUSTERS, MAX_PATHS = 32, 100
CLUSTER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,39}")
HOST = re.compile(r"\w[\w.@:%+/\[\]-]{0,254}")  # ssh may put it into a ProxyCommand's shell line
_VARIABLE = re.compile(r"(?!(PATH|HOME|USER)$|TRAINONCE_|SLURM_|LD_)[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True)
class SshEntry:
    name: str
    host: str
    command: str | None = None  # a shell line that starts trainonce there
    paths: dict[str, str] = field(default_factory=dict)  # as typed, for the cluster to expand
    installed: Path | None = None  # a file that changes whenever this machine installs trainonce there


def state_folder(home: Path) -> Path:
    """For what this machine remembers of the clusters."""
    return home / "clusters"


def read_entries(home: Path) -> dict[str, SshEntry]:
    """Only the home's file counts: one that came with a repository must not choose a host or a command."""
    path = home / CLUSTERS_FILE
    try:
        clusters = read_document(path).mapping("A clusters file") if path.exists() else {}
    except SpecError as error:
        if state_folder(home).exists():
            raise
        log.warning("%s Until that is mended, no cluster with `ssh` is asked.", error)
        return {}  # it has never had one, and `cancel` must work in spite of a typing error
    return entries_among(clusters, home)


def entries_among(clusters: dict[str, Node], home: Path) -> dict[str, SshEntry]:
    entries = {name: _entry(name, node, home) for name, node in clusters.items() if node.get("ssh")}
    if len(entries) > MAX_CLUSTERS:
        raise clusters[[*entries][-1]].origin.error(f"At most {MAX_CLUSTERS} clusters may have `ssh`. Remove some.")
    return entries


def _entry(name: str, cluster: Node, home: Path) -> SshEntry:
    ssh = cluster.value["ssh"]
    if not CLUSTER_NAME.fullmatch(name) or name in (LOCAL, "slurm"):
        raise cluster.origin.error(
            f"{name!r} cannot name a cluster with `ssh`. Use up to 40 letters, digits and dashes, and neither "
            "`local` nor `slurm`."
        )
    keys = ssh.value if isinstance(ssh.value, dict) else {"host": ssh}
    for key in keys.keys() - {"host", "command"}:
        hint = suggest(key, ("host", "command"), "keys").replace(
            "The keys", "A port, a user or a key goes in ~/.ssh/config. The keys"
        )
        raise keys[key].origin.error(f"ssh has no key {key}. {hint}")
    if "host" not in keys or not HOST.fullmatch(host := keys["host"].string("ssh")):
        raise ssh.origin.error(
            "ssh must name one host, as you would after `ssh`: HOST or USER@HOST. Options go in ~/.ssh/config."
        )
    command = node.string("ssh.command").strip() if (node := ssh.get("command")) else None
    return SshEntry(name, host, command, _paths(cluster), state_folder(home) / f"{name}.installed")


def _paths(cluster: Node) -> dict[str, str]:
    node = cluster.get("paths")
    paths = node.mapping("paths") if node else {}
    for number, (name, path) in enumerate(paths.items()):
        if not _VARIABLE.fullmatch(name):
            raise path.origin.error(
                f"paths: {name!r} cannot be used. Give each a variable's name of your own, like DATA."
            )
        if not re.fullmatch(r"(~|[/~$].*[^/\s])/*", text := path.string(f"paths.{name}")) or not text.isprintable():
            raise path.origin.error(f"paths.{name} must be a folder on that cluster, starting with /, ~ or a variable.")
        if number == MAX_PATHS:
            raise path.origin.error(f"A cluster may have {MAX_PATHS} paths.")
    return {name: path.string(name).rstrip("/") for name, path in paths.items()}
