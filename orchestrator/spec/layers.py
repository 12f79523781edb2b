"""The layers that make up an arm: template, cluster, includes, file, arm, and `--set` on top."""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.bundled import bundled
from orchestrator.spec.documents import read_document
from orchestrator.spec.nodes import Node, Origin, merge, suggest

CLUSTERS_FILE = "clusters.yaml"
MAX_INCLUDE_DEPTH = 20
_CLUSTER_KEYS = ("scheduler", "template", "root", "resources", "setup")
_EITHER_OR = (("seed", "seeds"), ("command", "trainer"))


def stack(lower: Node, higher: Node) -> Node:
    """Merge, where a layer that sets one of two rival keys also takes the other away from those below."""
    for pair in _EITHER_OR:
        for key, rival in (pair, pair[::-1]):
            if higher.get(key):
                lower = lower.without(rival)
    return merge(lower, higher)


def with_includes(document: Node, files: set[Path], chain: tuple[Path, ...] = ()) -> Node:
    """The document over what it includes. The paths that were read are added to `files`."""
    top = Node(document.mapping("A campaign file"), document.origin)
    include = top.get("include")
    below = Node({}, top.origin)
    for entry in [] if include is None else include.value if isinstance(include.value, list) else [include]:
        path = entry.path("include")
        if path in chain:
            raise entry.origin.error(f"{path} ends up including itself.")
        if len(chain) >= MAX_INCLUDE_DEPTH:
            raise entry.origin.error(f"Includes nest deeper than {MAX_INCLUDE_DEPTH} files.")
        files.add(path)
        below = stack(below, with_includes(read_document(path, entry.origin), files, (*chain, path)))
    return stack(below, top.without("include"))


@dataclass
class Clusters:
    """The built-in clusters, then those in the home folder, then those beside the campaign file."""

    known: dict[str, Node] = field(default_factory=dict)
    _profiles: dict[str, Node] = field(default_factory=dict)

    @classmethod
    def load(cls, *folders: Path) -> "Clusters":
        built_in = {"local": {"scheduler": "local"}, "slurm": {"template": "generic"}}
        tree = Node.wrap(built_in, Origin("the built-in clusters", None, Path()))
        for path in (folder / CLUSTERS_FILE for folder in folders):
            if path.exists():
                document = read_document(path)
                tree = merge(tree, Node(document.mapping("A clusters file"), document.origin))
        return cls(tree.value)

    def under(self, settings: Node) -> Node:
        """Put the defaults of the arm's cluster under its settings."""
        named = settings.get("cluster") or Node("slurm" if shutil.which("sbatch") else "local", settings.origin)
        name = named.string("cluster")
        if name not in self.known:
            hint = suggest(name, self.known, "clusters")
            raise named.origin.error(f"There is no cluster {name} in {CLUSTERS_FILE}. {hint}")
        if name not in self._profiles:
            self._profiles[name] = self._profile(name)
        return merge(merge(self._profiles[name], settings), Node({"cluster": named}, settings.origin))

    def _profile(self, name: str) -> Node:
        cluster = Node(self.known[name].mapping(f"The cluster {name}"), self.known[name].origin)
        for key, node in cluster.value.items():
            if key not in _CLUSTER_KEYS:
                raise node.origin.error(f"A cluster has no key {key}. {suggest(key, _CLUSTER_KEYS, 'keys')}")
        template = cluster.get("template")
        if template is None:
            return cluster
        templates = {path.stem: path for path in bundled("slurm_templates").glob("*.yaml")}
        wanted = template.string("template")
        if wanted not in templates:
            raise template.origin.error(f"There is no template {wanted}. {suggest(wanted, templates, 'templates')}")
        return merge(read_document(templates[wanted]), cluster.without("template"))
