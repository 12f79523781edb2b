"""Which part of a saved state is the model. A tree is nested dicts with text keys; all else in it is a tensor."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from orchestrator.checkpoints.weights.tensors import WeightsError

Tree = dict[str, Any]
_USUAL = re.compile(r"(model_?)?(state_dict|params|weights)|model(_state)?|module|net|network")
_WRAPPING = {"state_dict", "params", "module"}
_OPTIMIZER = re.compile(r"(.*_)?(opt|optim|optimizers?|adamw?)([_\d].*)?|chained_\d+", re.IGNORECASE)
_BOOKKEEPING = re.compile(
    r"(.*_)?(rngs?|random|scheduler|sched|scaler|sampler|dataloader|loss|step|epoch)(s|_.*)?|callbacks|loops",
    re.IGNORECASE,
)
_LONE_STATE = re.compile(r"(.*_)?(rngs?|rng_state|random_state|loss)|(global_)?step|epoch|update|iteration")


def is_training_state(name: str) -> bool:
    """By the name of a key or a file. A dotted key is a module's path, in which only an optimizer stands out."""
    first, dotted, _ = name.partition(".")
    if dotted:
        return re.fullmatch(r"optim|optimizers?|opt_state|chained_\d+", first) is not None
    return not _USUAL.fullmatch(name) and bool(_OPTIMIZER.fullmatch(name) or _BOOKKEEPING.fullmatch(name))


def nest(leaves: Iterable[tuple[Sequence[object], Any]]) -> Tree:
    tree: Tree = {}
    for (*parents, last), leaf in leaves:
        node = tree
        for key in parents:
            node = node.setdefault(str(key), {})
        node[str(last)] = leaf
    return tree


def flatten(tree: Tree, prefix: str = "") -> Tree:
    flat = {}
    for key, value in tree.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def choose(
    tree: Tree, item: str | None, notes: list[str], *, is_model: bool = False, modules_nest: bool = False
) -> tuple[str, Tree]:
    """The path of the weights, and the weights by their dotted names.

    In torch, dicts side by side are different models. With `modules_nest`, as in JAX, they are the layers of one.
    """
    path, node = _follow(tree, item) if item else ([], tree)
    inside = is_model or bool(path and (not modules_nest or names_weights(path[-1])))
    left_out = []
    while True:
        kept = {key: value for key, value in node.items() if not _is_left_out(key, value, inside)}
        if not kept:
            raise WeightsError("it holds no model weights, only training state. Export a checkpoint that has them.")
        key = _next_step(path, kept, inside, modules_nest, beside_state=len(kept) < len(node))
        left_out += [other.partition(".")[0] for other in node if (other != key if key else other not in kept)]
        if key is None:
            break
        path, node, inside = [*path, key], kept[key], inside or names_weights(key)
    if left_out:
        notes.append(_some(set(left_out), "These were not taken for weights: ") + ".")
    return ".".join(path), flatten(kept)


def _next_step(path: list[str], kept: Tree, inside: bool, modules_nest: bool, *, beside_state: bool) -> str | None:
    """The key below which the model lies, or None if it lies here."""
    parts = [key for key, value in kept.items() if isinstance(value, dict)]
    usual = list(filter(names_weights, parts))
    if inside or "batch_stats" in kept:  # Flax keeps them beside the parameters, and serving needs both
        return parts[0] if len(kept) == 1 and _WRAPPING.intersection(parts) else None
    if not parts or any("." in key for key in kept.keys() - set(parts)):
        return None
    if modules_nest and not beside_state and usual in ([], ["model"]):  # `model` may be a layer, beside a head
        return parts[0] if parts in (["state"], ["train_state"]) else None
    if len(usual or kept) == 1:
        return (usual or parts)[0]
    if modules_nest and not usual:
        return None
    raise ambiguous(".".join([*path, key]) for key in usual or parts)


def names_weights(key: str) -> bool:
    return _USUAL.fullmatch(key) is not None


def ambiguous(items: Iterable[str]) -> WeightsError:
    return WeightsError(f"it has several items that could be the weights: {_some(items)}. Choose one with --item.")


def unknown_item(item: str, items: Iterable[str]) -> WeightsError:
    return WeightsError(
        f"it has no item {item!r} with tensors. " + (_some(items, "It has: ") or "Leave out --item") + "."
    )


def _some(items: Iterable[str], lead: str = "") -> str:
    listed = sorted(items)
    return lead + ", ".join(listed[:12]) + (", ..." if len(listed) > 12 else "") if listed else ""


def _is_left_out(key: str, value: Any, inside: bool) -> bool:
    """A model may call a layer or a parameter anything, such as `loss_head` or `step_embedding`."""
    if isinstance(value, dict):
        return is_training_state(f"{key}." if inside else key)
    return not inside and (is_training_state(key) if "." in key else _LONE_STATE.fullmatch(key) is not None)


def _follow(tree: Tree, item: str) -> tuple[list[str], Tree]:
    path = [item] if item in tree else re.split(r"[./]", item)
    for key in path:
        if not isinstance(tree.get(key), dict):
            if below := {name.removeprefix(f"{key}."): v for name, v in tree.items() if name.startswith(f"{key}.")}:
                tree = below
                continue
            raise unknown_item(item, (name for name, value in tree.items() if isinstance(value, dict)))
        tree = tree[key]
    return path, tree
