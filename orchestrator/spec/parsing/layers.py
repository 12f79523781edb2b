"""The layers that make up an arm: template, cluster, includes, file, arm, and `--set` on top."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.bundled import bundled
from orchestrator.errors import SpecError, suggest
from orchestrator.model.paths import SENT_CLUSTER
from orchestrator.spec.parsing.documents import read_document
from orchestrator.spec.parsing.nodes import Node, Origin, merge
from orchestrator.spec.parsing.validation import DATA_PATHS, rewrite

CLUSTERS_FILE = "clusters.yaml"
TEMPLATES = "slurm_templates"
MAX_INCLUDE_DEPTH, MAX_INCLUDES = 20, 200
_CLUSTER_KEYS = ("scheduler", "template", "root", "resources", "setup", "exports", "wrap")
_OF_THE_WAY_THERE = ("ssh", "paths")
MAX_LISTED = 8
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


def is_of_the_cluster(path: str) -> bool:
    """In a campaign for another cluster. Any other path is one on the machine that sends it."""
    return path.startswith(("/", "~", "$"))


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
    here: str | None = None  # the cluster that has been chosen, whichever the file names
    moved: dict[str, str] | None = None  # if another machine has sent the file: the other clusters' folders, with ours
    _profiles: dict[str, Node] = field(default_factory=dict)

    @classmethod
    def load(cls, *folders: Path, here: str | None = None) -> "Clusters":
        built_in = {"local": {"scheduler": "local"}, "slurm": {"template": "generic"}}
        tree = Node.wrap(built_in, Origin("the built-in clusters", None, Path()))
        files = [path for folder in folders if (path := folder / CLUSTERS_FILE).exists()]
        clusters = cls({}, [folder / TEMPLATES for folder in folders], set(files))
        sent = read_document(path) if (path := folders[-1] / SENT_CLUSTER).exists() else None
        for path in (each for each in files if not (sent and each.parent == folders[-1])):
            document = read_document(path)
            entries = document.mapping("A clusters file")
            for ssh in filter(None, (each.get("ssh") for each in entries.values() if path.parent != folders[0])):
                raise ssh.origin.error(f"ssh is read only from {folders[0] / CLUSTERS_FILE}. Move this cluster there.")
            tree = merge(tree, Node(entries, document.origin))
        if sent:
            clusters.here, clusters.moved = sent.value["name"].string("name"), sent.value["moved"].plain()
            tree = merge(tree, Node({clusters.here: sent.value["profile"]}, sent.origin))
        clusters.known = tree.value
        clusters.here = clusters.here or (here if here in clusters.known and not clusters.is_remote(here) else None)
        return clusters

    def listed_in(self, settings: Node) -> list[str]:
        """The clusters that an arm may be on."""
        named = settings.get("cluster") or Node("slurm" if shutil.which("sbatch") else "local", settings.origin)
        nodes = named.value if isinstance(named.value, list) else [named]
        names = [*dict.fromkeys(node.string("cluster") for node in nodes)]
        if not 0 < len(names) <= MAX_LISTED:
            raise named.origin.error(f"cluster must be a name, or a list of up to {MAX_LISTED}.")
        if self.here:
            return names
        for name in (name for name in names if name not in self.known):
            hint = suggest(name, self.known, "clusters")
            raise named.origin.error(f"There is no cluster {name} in {CLUSTERS_FILE}. {hint}")
        if sum(not self.is_remote(name) for name in names) > 1:
            raise named.origin.error(
                "All but one of a list of clusters must have `ssh`. To take whichever partition or size starts first "
                "on one cluster, use resources.alternatives."
            )
        return names

    def is_remote(self, name: str | None) -> bool:
        return name in self.known and self.known[name].get("ssh") is not None

    def profile(self, name: str) -> Node:
        if name not in self._profiles:
            entry = Node(self.known[name].mapping(f"The cluster {name}"), self.known[name].origin)
            self._profiles[name] = _of_a_cluster(self._with_template(entry.without(*_OF_THE_WAY_THERE), "", ()))
        return self._profiles[name]

    def under(self, settings: Node) -> Node:
        """Put the defaults of the arm's cluster under its settings."""
        names, origin = self.listed_in(settings), settings.nearest(["cluster"]).origin
        if self.here:
            settings = self._as_here(settings, meant=self.here in names)
        name = self.here or next((each for each in names if not self.is_remote(each)), None)
        if name is None:
            raise origin.error(
                f"{names[0]} is reached over SSH, and this installation's own arms cannot be there. "
                "Use `trainonce submit` or `trainonce move` without TRAINONCE_URL."
            )
        return merge(merge(self.profile(name), settings), Node({"cluster": Node(name, origin, name)}, settings.origin))

    def _as_here(self, settings: Node, *, meant: bool) -> Node:
        """A relative root is a folder of the other machine, and an arm that has moved here has left its own behind."""
        moved, root = self.moved or {}, settings.get("root")
        if root and not (meant and (self.moved is None or is_of_the_cluster(root.string("root")))):
            settings = settings.without("root")

        def move(node: Node) -> Node:
            olds = (old for old in moved if f"{node.value}/".startswith(f"{old}/"))
            old = max(olds, key=len, default=None)
            return node if old is None else Node(moved[old] + node.value.removeprefix(old), node.origin)

        for pattern in DATA_PATHS if moved else ():
            settings = rewrite(settings, pattern.split("."), move)
        return settings

    def _with_template(self, layer: Node, what: str, chain: tuple[Path, ...]) -> Node:
        """A lab's template may build on another, or on the built-in one of its own name."""
        layer = Node(layer.mapping(what), layer.origin)
        if unknown := layer.without(*_CLUSTER_KEYS).value:
            keys = (*_CLUSTER_KEYS, *(() if chain else _OF_THE_WAY_THERE))
            raise SpecError(
                node.origin.problem(f"A cluster has no key {key}. {suggest(key, keys, 'keys')}")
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
