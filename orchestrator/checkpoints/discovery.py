"""Finding the checkpoints in a folder, from names and listings alone."""

import os
import re
from pathlib import Path

from orchestrator.checkpoints.layouts import deepspeed, megatron, nanotron, orbax
from orchestrator.checkpoints.layouts.survey import TORCH_SUFFIXES, likely_update, stated_update
from trainonce.saving.pattern import find_kept, natural_order
from trainonce.saving.seal import SEAL_NAME, seal_path

MAX_DEPTH = 4
_ATTEMPT = re.compile(r"attempt-(\d+)")
_SKIPPED = re.compile(r"\..*|quarantine|staging|final|tmp-checkpoint-.*|wandb|lost\+found|__pycache__|node_modules")
_OF_A_CHECKPOINT = re.compile(
    r"checkpoint-\d+|(global_?)?step[-_=]?\d+|iter_\d+(\.pth)?|.+\.ckpt|.+\.orbax-checkpoint-tmp.*"
)
_SAVED = re.compile(r"last|best|ckpt|checkpoint|epoch|snapshot", re.IGNORECASE)
_RESUMABLE = re.compile(r"latest|scheduler\.pt|optimizer(_0|\.pt|\.bin)|rng_state(_\d+)?\.pth")
_MARKERS = {".metadata", orbax.STEP_METADATA, orbax.TREE_METADATA, nanotron.METADATA}
_DATA_SUFFIXES = (*TORCH_SUFFIXES, ".safetensors", ".bin", ".pkl", ".npz", ".npy", ".msgpack", ".h5", ".keras")


def find_checkpoints(path: Path) -> list[Path]:
    """The checkpoint at `path`, or those below it, whole or not. Oldest first, as far as names tell."""
    if not path.is_dir():
        return [path] if path.exists() else []
    found = _search(path, 0)
    if not found and any(name.endswith(_DATA_SUFFIXES) for name in _names(path)):
        return [path]
    distinct: dict[str, Path] = {}
    for each in sorted(found, key=lambda each: (each.is_symlink(), each)):  # `last.ckpt` gives way to its target
        distinct.setdefault(os.path.realpath(each), each)
    return sorted(distinct.values(), key=lambda each: age(each, likely_update(each.name)))


def age(path: Path, update: int | None) -> tuple[int, int, bool, bool, list[tuple[int, str]]]:
    """Sorts older before newer. A later attempt replaces an earlier one, however far that had come."""
    attempts = [int(match[1]) for match in map(_ATTEMPT.fullmatch, path.parts) if match]
    numbered = likely_update(path.name) is not None  # unlike `last.ckpt`, such a name keeps its meaning
    attempt, latest = attempts[-1] if attempts else 0, "best" not in path.name.lower()
    return attempt, -1 if update is None else update, numbered, latest, natural_order(str(path))


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):  # pruned just now
        return []


def _search(folder: Path, depth: int) -> list[Path]:
    name, names = os.path.basename(os.path.abspath(folder)), _names(folder)
    if SEAL_NAME in names or _OF_A_CHECKPOINT.fullmatch(name):
        return [folder]
    if "arm.json" in names and any(map(_ATTEMPT.fullmatch, names)):
        return [found for each in filter(_ATTEMPT.fullmatch, names) for found in _search(folder / each, 0)]
    if _ATTEMPT.fullmatch(name) and {"output", "allocations"} & set(names):
        return _search(folder / "output", 0)
    of_trainer = [each for each in names if re.fullmatch(r"checkpoint-\d+", each)]
    if of_trainer and {"trainer_state.json", "training_args.bin"} & set(names):
        names = of_trainer  # the rest is what a finished run left in its output root
    elif _is_marked(names):
        return [folder]

    if kept := find_kept(Path(os.path.abspath(folder))):
        return [each.path for each in kept]

    inner = []
    for child in (folder / each for each in names if not _SKIPPED.fullmatch(each)):
        if child.is_dir():
            inner += _search(child, depth + 1) if depth < MAX_DEPTH else []
        elif _is_checkpoint_file(child):
            inner.append(child)
    # A number in a folder's name may be a step, but also a job id or a seed.
    update = likely_update(name)
    if update is None and not (_SAVED.search(name) and re.search(r"\d$", name)):
        return inner
    if any(_counts_on_its_own(each, update) for each in inner):
        return inner
    holds_data = inner or any(each.endswith(_DATA_SUFFIXES) for each in names)
    return [folder] if holds_data or name.isdecimal() or _SAVED.search(name) else []


def _is_marked(names: list[str]) -> bool:
    if "trainer_state.json" in names and any(map(_RESUMABLE.fullmatch, names)):
        return True
    ranked = (name.endswith(".distcp") or megatron.RANK_FILE.fullmatch(f"{name}/model_optim_rng.pt") for name in names)
    return bool(_MARKERS.intersection(names)) or deepspeed.is_tag(names) or any(ranked)


def _is_checkpoint_file(path: Path) -> bool:
    name = path.name
    if name.endswith(TORCH_SUFFIXES):
        likely = likely_update(name) is not None or _SAVED.search(name) is not None
        likely = likely and name != "latest_train_state.pt"  # Megatron-Bridge's pointer
    else:
        likely = name.endswith((".safetensors", ".bin")) and stated_update(name) is not None
        likely = likely or (name.endswith(".safetensors") and likely_update(name) is not None)
    return (likely or seal_path(path).exists()) and path.is_file()


def _counts_on_its_own(path: Path, outer_update: int | None) -> bool:
    """Whether it is a checkpoint beside others, rather than a part of the folder around it."""
    update = likely_update(path.name)
    if path.is_dir():
        return (
            bool(_OF_A_CHECKPOINT.fullmatch(path.name)) or path.name.isdecimal() or stated_update(path.name) is not None
        )
    if update is None:
        return path.name.endswith(".ckpt") and re.search(r"\d", path.name) is not None
    return update != outer_update and (stated_update(path.name) is not None or _SAVED.search(path.name) is not None)
