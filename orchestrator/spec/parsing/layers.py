"""The layers that make up an arm: template, cluster, includes, file, arm, and `--set` on top."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.bundled import bundled
from orchestrator.errors import SpecError, suggest
from orchestrator.spec.parsing.documents import read_document
from orchestrator.spec.parsing.nodes import Node, Origin, merge

CLUSTERS_FILE = "clusters.yaml"
TEMPLATES = "slurm_templates"
MAX_INCLUDE_DEPTH, MAX_INCLUDES = 20, 200
_CLUSTER_KEYS = ("scheduler", "template", "root", "resources", "setup", "exports", "wrap")
_EITHER_OR = (("seed", "seeds"), ("command", "trainer"))


def stack(lower: Node, higher: Node) -> Node:
    """Merge, where a layer that sets one of two rival keys also takes the other away from those below."""
    for pair in _EITHER_OR:
        for key, rival in (pair, pair[::-1]):
            if higher.get(key):
                lower = lower.without(rival)
    return merge(lower, higher)


def with_includes(document: Node, files: list[Path], chain: tuple[Path, ...] = ()) -> Node:
    """The document over what it includes. The paths that were read are added to `files`."""
    top = Node(document.mapping("A campaign file"), document.origin)
    include = top.get("include")
    below = Node({}, top.origin)
    for entry in [] if include is None else include.value if isinstance(include.value, list) else [include]:
        path = entry.path("include")
        if path in chain:
            raise entry.origin.error(f"{path} ends up including itself. Remove one `include`.")
        if len(chain) >= MAX_INCLUDE_DEPTH:
            raise entry.origin.error(f"Includes nest deeper than {MAX_INCLUDE_DEPTH} files. Merge some.")
        if len(files) > MAX_INCLUDES:
            raise entry.origin.error(f"Over {MAX_INCLUDES} files are included, each counted every time. Merge some.")
        files.append(path)
        below = stack(below, with_includes(read_document(path, entry.origin), files, (*chain, path)))
    return stack(below, top.without("include"))


def keys_from_cluster(tree: Node) -> list[str]:
    nodes = {key: tree.get(key) for key in ("setup", "wrap")}
    for top in ("resources", "exports"):
        nodes.update({f"{top}.{key}": node for key, node in tree.value[top].value.items()} if tree.get(top) else {})
    return [key for key, node in nodes.items() if node and node.origin.cluster]


def _of_a_cluster(node: Node) -> Node:
    value = (
        {key: _of_a_cluster(item) for key, item in node.value.items()} if isinstance(node.value, dict) else node.value
    )
    return replace(node, value=value, origin=replace(node.origin, cluster=True))


@dataclass
class Clusters:
    """The built-in clusters, then those in the home folder, then those beside the campaign file."""

    known: dict[str, Node] = field(default_factory=dict)
    template_folders: list[Path] = field(default_factory=list)
    files: set[Path] = field(default_factory=set)  # that have been read
    _profiles: dict[str, Node] = field(default_factory=dict)

    @classmethod
    def load(cls, *folders: Path) -> "Clusters":
        built_in = {"local": {"scheduler": "local"}, "slurm": {"template": "generic"}}
        tree = Node.wrap(built_in, Origin("the built-in clusters", None, Path()))
        files = [path for folder in folders if (path := folder / CLUSTERS_FILE).exists()]
        for document in map(read_document, files):
            tree = merge(tree, Node(document.mapping("A clusters file"), document.origin))
        return cls(tree.value, [folder / TEMPLATES for folder in folders], set(files))

    def under(self, settings: Node) -> Node:
        """Put the defaults of the arm's cluster under its settings."""
        named = settings.get("cluster") or Node("slurm" if shutil.which("sbatch") else "local", settings.origin)
        name = named.string("cluster")
        if name not in self.known:
            hint = suggest(name, self.known, "clusters")
            raise named.origin.error(f"There is no cluster {name} in {CLUSTERS_FILE}. {hint}")
        if name not in self._profiles:
            self._profiles[name] = _of_a_cluster(self._with_template(self.known[name], f"The cluster {name}", ()))
        return merge(merge(self._profiles[name], settings), Node({"cluster": named}, settings.origin))

    def _with_template(self, layer: Node, what: str, chain: tuple[Path, ...]) -> Node:
        """A lab's template may build on another, or on the built-in one of its own name."""
        layer = Node(layer.mapping(what), layer.origin)
        if unknown := layer.without(*_CLUSTER_KEYS).value:
            raise SpecError(
                node.origin.problem(f"A cluster has no key {key}. {suggest(key, _CLUSTER_KEYS, 'keys')}")
                for key, node in unknown.items()
            )
        named, below = layer.get("template"), Node({}, layer.origin)
        for template in [] if named is None else named.value if isinstance(named.value, list) else [named]:
            self.files.add(path := self._find_template(template, chain))
            below = merge(
                below, self._with_template(read_document(path, template.origin), "A template", (*chain, path))
            )
        return merge(below, layer.without("template"))

    def _find_template(self, template: Node, chain: tuple[Path, ...]) -> Path:
        files = [path for folder in (bundled(TEMPLATES), *self.template_folders) for path in folder.glob("*.yaml")]
        templates = {path.stem: path for path in files if path not in chain}
        wanted = template.string("template")
        path = template.path("template") if "/" in wanted or wanted.endswith(".yaml") else templates.get(wanted)
        if path is None:
            raise template.origin.error(f"There is no template {wanted}. {suggest(wanted, templates, 'templates')}")
        if path in chain:
            raise template.origin.error(f"{path} ends up being its own template. Remove one `template`.")
        if len(chain) >= MAX_INCLUDE_DEPTH:
            raise template.origin.error(f"Templates nest deeper than {MAX_INCLUDE_DEPTH} files. Merge some.")
        return path
