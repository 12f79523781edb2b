"""Choosing, by a checkpoint's layout, where its weights come from."""

import re
from pathlib import Path

from orchestrator.checkpoints.inspection import list_files
from orchestrator.checkpoints.layouts import dcp, deepspeed, megatron, nanotron, orbax
from orchestrator.checkpoints.layouts.spans import DamageError
from orchestrator.checkpoints.layouts.survey import Survey
from orchestrator.checkpoints.weights import from_files, from_orbax, from_zero
from orchestrator.checkpoints.weights.choice import unknown_item
from orchestrator.checkpoints.weights.output import Output, Written
from orchestrator.checkpoints.weights.tensors import Tensor, WeightsError, from_entry, refusal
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
            source = _write(megatron.wrapped_iteration(checkpoint) or checkpoint, item, output)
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
        source, tensors = from_files.read(checkpoint, item, output.notes)
        output.write(tensors)
        return source
    survey = Survey(checkpoint, checkpoint.absolute().name, list_files(checkpoint))
    if orbax.recognises(survey):
        return from_orbax.write(survey, item, output)
    pretrained = None if item else from_files.write_pretrained(survey, output, may_be_stub=deepspeed.recognises(survey))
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
        return from_files.read_only_candidate(survey, item, notes)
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
        return from_files.read(survey.folder / "mp_rank_00" / "model_optim_rng.pt", item or "model", notes)
    if dcp.recognises(survey):
        return from_files.read(survey.folder, item, notes)
    if f"{_FSDP}/" in dcp.folders(survey):
        return from_files.read(survey.folder / _FSDP, item, notes)
    if "pytorch_model_fsdp_rank0.bin" in survey.files:
        raise refusal("it holds FSDP's local state, which only the same ranks can load")
    if nanotron.recognises(survey):
        if item not in (None, "model"):
            raise unknown_item(item or "", ["model"])
        notes.append("The names and shapes are nanotron's own.")
        return "model/", _nanotron_weights(survey)
    return from_files.read_only_candidate(survey, item, notes)


def _nanotron_weights(survey: Survey) -> dict[str, Tensor]:
    """Each parameter has a file, whose path is its name."""
    tensors = {}
    for name in survey.under("model/"):
        match = re.fullmatch(r"(.+)/model_(.+?)(_pp-rank-\d+-of-\d+_tp-rank-.*)?\.safetensors", name)
        if match is None:
            continue
        if any(int(size) > 1 for size in re.findall(r"(?:tp|exp)-rank-\d+-of-(\d+)", name)):
            raise refusal("it is a nanotron checkpoint that is split over tensor-parallel or expert ranks")
        for entry in from_files.entries(survey.folder / "model" / name).values():
            tensors[f"{match[1].replace('/', '.')}.{match[2]}"] = from_entry(entry)
    return tensors
