"""Finding a checkpoint's weights: by its layout, by the names that HF gives them, or in the one file that has any."""

import re
from pathlib import Path

from orchestrator.checkpoints.inspection import list_files
from orchestrator.checkpoints.layouts import dcp, deepspeed, hf, loose_files, megatron, nanotron, orbax
from orchestrator.checkpoints.layouts.pickles import dig, fields
from orchestrator.checkpoints.layouts.spans import ByteSpan, DamageError
from orchestrator.checkpoints.layouts.survey import Survey, read_json
from orchestrator.checkpoints.layouts.tensor_files import Entry, looks_like_safetensors, read_safetensors
from orchestrator.checkpoints.weights import from_orbax, from_torch, from_zero
from orchestrator.checkpoints.weights.items import ambiguous, choose, is_training_state, unknown_item
from orchestrator.checkpoints.weights.tensors import MODEL, Output, Tensor, WeightsError, Written, from_entry, refusal
from trainonce.saving.kept import scripts_part
from trainonce.storage import sync

_COMPANIONS = re.compile(
    r"((generation|adapter|model|tokenizer|processor|(video_)?preprocessor)_)?config\.(json|yaml)"
    r"|(tokenizer|special_tokens_map|added_tokens|vocab|merges|chat_template)\.(json|txt|jinja)"
    r"|[^/]+\.(model|tiktoken)|(modeling|configuration|tokenization|processing)_\w+\.py"
)
_FSDP = "pytorch_model_fsdp_0"


def write_weights(checkpoint: Path, out: Path, *, item: str | None = None) -> Written:
    """Write serving weights into the empty folder `out`, which a failure leaves empty.

    `item` names the weights where a checkpoint has several candidates. Checksums are not compared: verify first.
    """
    if not out.is_dir() or any(out.iterdir()):
        raise WeightsError(f"{out} is not an empty folder. Name one that is.")
    output = Output(out)
    try:
        try:
            part = scripts_part(checkpoint)
            source = _write(megatron.wrapped_iteration(part) or part, item, output)
        except WeightsError as error:
            raise WeightsError(f"Cannot export {checkpoint}: {error}") from None
        except (DamageError, FileNotFoundError) as error:
            cause = f"{error.filename} is missing" if isinstance(error, FileNotFoundError) else error
            raise WeightsError(f"Cannot export {checkpoint}: {cause}. Run `trainonce verify` on it.") from None
    except BaseException:
        output.discard()
        raise
    for folder in {out, *((out / name).parent for name in output.files)}:
        sync(folder)
    return Written(sorted(output.files), source, output.notes)


def _write(checkpoint: Path, item: str | None, output: Output) -> str:
    if not checkpoint.is_dir():
        source, tensors = _read_weights(checkpoint, item, output.notes)
        output.write(tensors)
        return source
    survey = Survey(checkpoint, checkpoint.absolute().name, list_files(checkpoint))
    if orbax.recognises(survey):
        return from_orbax.write(survey, item, output)
    pretrained = None if item else _write_pretrained(survey, output, may_be_stub=deepspeed.recognises(survey))
    if pretrained:
        source = pretrained
    else:
        source, tensors = _read_folder(survey, item, output.notes)
        output.write(tensors)
        if "adapter_config.json" in survey.files:
            output.notes.append("The names are those of the model in training, not those of a PEFT adapter file.")
    for name in filter(_COMPANIONS.fullmatch, survey.files):
        output.copy(checkpoint / name, name)
    return source


def _read_folder(survey: Survey, item: str | None, notes: list[str]) -> tuple[str, dict[str, Tensor]]:
    if item and item.partition(":")[0] in survey.files:
        return _read_only_candidate(survey, item, notes)
    if deepspeed.recognises(survey):
        if item not in (None, "module"):
            raise unknown_item(item or "", ["module"])
        tag = deepspeed.find_tag(survey)
        if tag is None:
            raise DamageError(survey.problems[0])
        source, tensors = from_zero.weights(survey.folder / tag, notes)
        return f"{source} in {tag[:-1]}" if tag else source, tensors
    if megatron.recognises(survey):
        notes.append("The names and shapes are Megatron's own.")
    if ranked := {match[1] for match in map(megatron.RANK_FILE.fullmatch, survey.files) if match}:
        if ranked != {"00"}:
            raise refusal("it is a legacy Megatron checkpoint that is split over ranks, along axes it does not record")
        return _read_weights(survey.folder / "mp_rank_00" / "model_optim_rng.pt", item or "model", notes)
    if dcp.recognises(survey):
        return _read_weights(survey.folder, item, notes)
    if f"{_FSDP}/" in dcp.folders(survey):
        return _read_weights(survey.folder / _FSDP, item, notes)
    if "pytorch_model_fsdp_rank0.bin" in survey.files:
        raise refusal("it holds FSDP's local state, which only the same ranks can load")
    if nanotron.recognises(survey):
        if item not in (None, "model"):
            raise unknown_item(item or "", ["model"])
        notes.append("The names and shapes are nanotron's own.")
        return "model/", _nanotron_weights(survey)
    return _read_only_candidate(survey, item, notes)


def _nanotron_weights(survey: Survey) -> dict[str, Tensor]:
    """Each parameter has a file, whose path is its name."""
    tensors = {}
    for name in survey.under("model/"):
        match = re.fullmatch(r"(.+)/model_(.+?)(_pp-rank-\d+-of-\d+_tp-rank-.*)?\.safetensors", name)
        if match is None:
            continue
        if any(int(size) > 1 for size in re.findall(r"(?:tp|exp)-rank-\d+-of-(\d+)", name)):
            raise refusal("it is a nanotron checkpoint that is split over tensor-parallel or expert ranks")
        for entry in _entries(survey.folder / "model" / name).values():
            tensors[f"{match[1].replace('/', '.')}.{match[2]}"] = from_entry(entry)
    return tensors


_OF_HF = ("adapter_model.safetensors", "adapter_model.bin", MODEL, "pytorch_model.bin", "pytorch_model_fsdp.bin")


def _read_weights(path: Path, item: str | None, notes: list[str]) -> tuple[str, dict[str, Tensor]]:
    """From one file or DCP folder."""
    if path.is_dir():
        key, tensors = from_torch.dcp_weights(path, item, notes)
    elif _is_safetensors(path):
        key, chosen = choose(_entries(path), item, notes)
        tensors = {name: from_entry(entry) for name, entry in chosen.items()}
    else:
        key, tensors = from_torch.file_weights(from_torch.load(ByteSpan.whole(path)), item, notes)
    return f"the item {key} of {path.name}" if key else path.name, tensors


def _entries(path: Path) -> dict[str, Entry]:
    try:
        return read_safetensors(ByteSpan.whole(path))
    except DamageError as error:
        raise DamageError(f"{path.name} {error}") from None


def _is_safetensors(path: Path) -> bool:
    return path.suffix == ".safetensors" or looks_like_safetensors(ByteSpan.whole(path).head(16))


def _write_pretrained(survey: Survey, output: Output, *, may_be_stub: bool) -> str | None:
    """From what `save_pretrained` writes, if that is here. Under ZeRO-3 it can be a stub, with nothing in it."""
    name = next((name for name in _OF_HF if {name, f"{name}.index.json"} & survey.files.keys()), None)
    if name is None:
        return None
    index = [] if name in survey.files else [f"{name}.index.json"]
    shards = _shards(survey, index[0]) if index else [name]
    tensors: dict[str, Tensor] = {}
    for path in (survey.folder / shard for shard in shards):
        if _is_safetensors(path):
            tensors |= {key: from_entry(entry) for key, entry in _entries(path).items()}
        elif from_torch.tree((file := from_torch.load(ByteSpan.whole(path))).value):
            tensors |= from_torch.file_weights(file, None, output.notes)[1]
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


def _read_only_candidate(survey: Survey, item: str | None, notes: list[str]) -> tuple[str, dict[str, Tensor]]:
    """`item` is a file, a key in the only file, or FILE:KEY."""
    folders = [prefix[:-1] for prefix in dcp.folders(survey)]
    name, _, key = (item or "").partition(":")
    if name in survey.files or (name and name in folders):
        return _read_weights(survey.folder / name, key or None, notes)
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
    return _read_weights(survey.folder / candidates[0], item, notes)


def _is_state_file(name: str) -> bool:
    words = re.split(r"[-_./\d]+", name.lower())
    return not {"model", "weights"} & set(words) and any(
        is_training_state(word) for word in words if word not in ("step", "steps", "epoch", "loss")
    )


def _holds_weights(survey: Survey, name: str) -> bool:
    path = survey.folder / name
    if name.endswith((".npz", ".zip")) or not loose_files.holds_tensors(survey, name):
        return False
    tree = _entries(path) if _is_safetensors(path) else from_torch.tree(from_torch.load(ByteSpan.whole(path)).value)
    return not all(map(is_training_state, tree))
