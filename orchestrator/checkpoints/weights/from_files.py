"""Weights in ordinary files: under the names that HF gives them, or in the one file of a folder that has any."""

import re
from pathlib import Path

from orchestrator.checkpoints.layouts import dcp, hf, loose
from orchestrator.checkpoints.layouts.pickles import dig, fields
from orchestrator.checkpoints.layouts.safetensors_file import Entry, looks_like_safetensors, read_safetensors
from orchestrator.checkpoints.layouts.spans import DamageError, Span
from orchestrator.checkpoints.layouts.survey import Survey, read_json
from orchestrator.checkpoints.weights import from_dcp, from_torch
from orchestrator.checkpoints.weights.choice import ambiguous, choose, is_training_state
from orchestrator.checkpoints.weights.output import MODEL, Output
from orchestrator.checkpoints.weights.tensors import Tensor, WeightsError, from_entry

_OF_HF = ("adapter_model.safetensors", "adapter_model.bin", MODEL, "pytorch_model.bin", "pytorch_model_fsdp.bin")


def read(path: Path, item: str | None, notes: list[str]) -> tuple[str, dict[str, Tensor]]:
    """From one file or DCP folder."""
    if path.is_dir():
        key, tensors = from_dcp.weights(path, item, notes)
    elif _is_safetensors(path):
        key, chosen = choose(entries(path), item, notes)
        tensors = {name: from_entry(entry) for name, entry in chosen.items()}
    else:
        key, tensors = from_torch.weights(from_torch.load(Span.whole(path)), item, notes)
    return f"the item {key} of {path.name}" if key else path.name, tensors


def entries(path: Path) -> dict[str, Entry]:
    try:
        return read_safetensors(Span.whole(path))
    except DamageError as error:
        raise DamageError(f"{path.name} {error}") from None


def _is_safetensors(path: Path) -> bool:
    return path.suffix == ".safetensors" or looks_like_safetensors(Span.whole(path).head(16))


def write_pretrained(survey: Survey, output: Output, *, may_be_stub: bool) -> str | None:
    """From what `save_pretrained` writes, if that is here. Under ZeRO-3 it can be a stub, with nothing in it."""
    name = next((name for name in _OF_HF if {name, f"{name}.index.json"} & survey.files.keys()), None)
    if name is None:
        return None
    index = [] if name in survey.files else [f"{name}.index.json"]
    shards = _shards(survey, index[0]) if index else [name]
    tensors: dict[str, Tensor] = {}
    for path in (survey.folder / shard for shard in shards):
        if _is_safetensors(path):
            tensors |= {key: from_entry(entry) for key, entry in entries(path).items()}
        elif from_torch.tree((file := from_torch.load(Span.whole(path))).value):
            tensors |= from_torch.weights(file, None, output.notes)[1]
    sizes = [tensor.size for tensor in tensors.values()]
    if not any(sizes) or (may_be_stub and not all(sizes)):
        output.notes.append(f"{name} is only a stub, and was passed over.")
        return None
    if name.endswith(".safetensors"):
        for each in (*shards, *index):
            output.copy(survey.folder / each, each)
    else:
        output.write(tensors, "adapter_model.safetensors" if name.startswith("adapter") else MODEL)
    return index[0] if index else name


def _shards(survey: Survey, index: str) -> list[str]:
    shards = sorted(set(map(str, fields(dig(read_json(survey.span(index)), "weight_map")).values())))
    for shard in shards:
        if shard not in survey.files:
            raise DamageError(f"{shard}, which {index} names, is missing")
    return shards


def read_only_candidate(survey: Survey, item: str | None, notes: list[str]) -> tuple[str, dict[str, Tensor]]:
    """`item` is a file, a key in the only file, or FILE:KEY."""
    folders = [prefix[:-1] for prefix in dcp.folders(survey)]
    name, _, key = (item or "").partition(":")
    if name in survey.files or (name and name in folders):
        return read(survey.folder / name, key or None, notes)
    files = [name for name in survey.files if not name.endswith(".distcp") and name != hf.ARGUMENTS]
    candidates = [name for name in folders if not _is_state_file(name)]
    candidates += [name for name in files if not _is_state_file(name) and _holds_weights(survey, name)]
    if len(candidates) > 1:
        raise ambiguous(candidates)
    if not candidates:
        raise WeightsError(
            "no torch.save or safetensors file in it holds weights. To convert another format, give the command "
            "as the `after` key of the campaign file."
        )
    return read(survey.folder / candidates[0], item, notes)


def _is_state_file(name: str) -> bool:
    words = re.split(r"[-_./\d]+", name.lower())
    return not {"model", "weights"} & set(words) and any(
        is_training_state(word) for word in words if word not in ("step", "steps", "epoch", "loss")
    )


def _holds_weights(survey: Survey, name: str) -> bool:
    path = survey.folder / name
    if name.endswith((".npz", ".zip")) or not loose.holds_tensors(survey, name):
        return False
    tree = entries(path) if _is_safetensors(path) else from_torch.tree(from_torch.load(Span.whole(path)).value)
    return not all(map(is_training_state, tree))
