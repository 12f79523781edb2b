"""The spec of an arm that moves to this installation: the same science, in another place."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.errors import ConflictError, SpecError, suggest
from orchestrator.model.arm import ArmSpec, Settings
from orchestrator.model.secrets import change_strings
from orchestrator.spec.changes import AMENDABLE
from orchestrator.spec.parsing.layers import Clusters, keys_from_cluster
from orchestrator.spec.parsing.nodes import Node, Origin, merge
from orchestrator.spec.parsing.validation import check_gpus, check_placeholders, make_paths_absolute, validate
from orchestrator.spec.ranks import keeping_the_batch

_MOVABLE = (*AMENDABLE, "cluster", "root", "code", "inputs")
_PLACE = ("cluster", "scheduler", "root", "resources", "setup", "exports", "wrap", "from_cluster", "source")
_NAMES_PATHS = (
    *("command", "trainer", "trainer_as_written", "params", "spellings", "edition"),
    *("env", "inputs", "copy_of", "render", "templates"),
)
_NO_PATHS = (
    *("campaign", "name", "science", "accepted", "rewritten", "moved"),
    *("grid", "family", "tags", "note", "clusters"),
)
_WORLD = ("nodes", "gpus", "ranks")
_SITE_WORDS = ("partition", "account", "qos")


def check_changes(changes: Node, spec: ArmSpec, secrets: Collection[str]) -> None:
    for key, node in changes.value.items():
        if key not in Settings.model_fields:
            raise node.origin.error(f"{key} is not a known key. {suggest(key, _MOVABLE, 'keys to set')}")
        if key not in _MOVABLE and not (key == "env" and node.mapping("env").keys() <= set(secrets)):
            raise ConflictError(
                f"{key} is part of what {spec.full_name} is. Adopt it with --hold, then `amend --accept`."
            )
    for name, node in changes.value["inputs"].mapping("inputs").items() if changes.get("inputs") else ():
        if name not in spec.inputs:
            raise node.origin.error(f"There is no input {name}. {suggest(name, spec.inputs, 'inputs')}")


def with_paths(stored: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    return {key: value if key in _NO_PATHS else change_strings(value, change) for key, value in stored.items()}


def as_it_was_here(stored: dict[str, Any], brought: ArmSpec, former: ArmSpec) -> dict[str, Any]:
    """Of an arm that comes back: its old place, and its old paths unless the experiment has been changed."""
    keys = [*_PLACE, *(("code", "snapshot") if former.code_digest == brought.code_digest else ())]
    keys += _NAMES_PATHS if former.digest == brought.digest else ()
    return {
        **{key: stored[key] for key in stored.keys() - set(keys)},
        **former.model_dump(mode="json", include={*keys}),
    }


def relocate(stored: dict[str, Any], brought: ArmSpec, changes: Node, home: Path, *, back: bool) -> ArmSpec:
    """What its old cluster gave is left behind. The new one's defaults go under the rest, and `changes` on top."""
    folder = changes.origin.folder
    origin = Origin(brought.full_name, None, folder, literal=True)
    clusters = Clusters.load(home, folder)
    file = (stored["source"] or {}).get("file")
    if not (back or (brought.source and file != brought.source.file and Path(file or "").is_file())):
        stored = {**stored, "source": None}  # its campaign file stays behind
    tree = Node.wrap(stored, origin)
    if changes.get("cluster") or not back:
        known = stored["cluster"] in clusters.known and not clusters.is_remote(stored["cluster"])
        usual = Node.wrap({"cluster": stored["cluster"]} if known else {}, origin)
        profile = clusters.under(
            changes.without(*changes.value.keys() - {"cluster"}) if changes.get("cluster") else usual
        )
        tree = _under_another_cluster(stored, brought, make_paths_absolute(profile), origin)
    tree = merge(tree, make_paths_absolute(changes.without("env", "inputs")))
    spec = validate(tree, ArmSpec)
    gpus = check_gpus(tree, spec.resources) if changes.get("resources") else ()
    if problems := [*check_placeholders(tree), *gpus]:
        raise SpecError(problems)
    if back and spec.root != stored["root"]:
        raise ConflictError(
            f"{spec.full_name} comes back to its old directory, below {stored['root']}. Leave root as it is."
        )
    return keeping_the_batch(brought, spec)


def _under_another_cluster(stored: dict[str, Any], brought: ArmSpec, profile: Node, origin: Origin) -> Node:
    left = set(brought.from_cluster)
    defaults = profile.value["resources"].mapping("resources") if profile.get("resources") else {}
    own = {
        key: value
        for key, value in stored["resources"].items()
        if key in _WORLD
        or (value not in (None, []) and f"resources.{key}" not in left and not (key in _SITE_WORDS and key in defaults))
    }
    if "alternatives" in own:
        own["alternatives"] = [
            each for each in own["alternatives"] if not each.keys() & defaults.keys() & {*_SITE_WORDS}
        ]
    exports = {name: value for name, value in stored["exports"].items() if f"exports.{name}" not in left}
    kept = {**stored, "resources": own, "exports": exports}
    dropped = ["cluster", "scheduler", *(key for key in ("setup", "wrap") if key in left or not stored[key])]
    dropped += ["root"] if stored["root"] == brought.root else []  # unless it was mapped
    usual = Node.wrap({"root": str(origin.folder.resolve() / "runs")}, origin)
    tree = merge(merge(usual, profile), Node.wrap(kept, origin).without(*dropped))
    return replace(tree, value={**tree.value, "from_cluster": Node.wrap(keys_from_cluster(tree), origin)})
