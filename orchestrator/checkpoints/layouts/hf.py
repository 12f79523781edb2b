"""HF Trainer's `checkpoint-N`: plain, with DeepSpeed, or with FSDP."""

import re
from pathlib import Path
from typing import Any

from orchestrator.checkpoints.layouts import dcp, deepspeed
from orchestrator.checkpoints.layouts.pickles import count, dig, fields
from orchestrator.checkpoints.layouts.spans import DamageError
from orchestrator.checkpoints.layouts.survey import GONE, TORCH_SUFFIXES, Survey, ranks, read_json

STATE, ARGUMENTS = "trainer_state.json", "training_args.bin"
_UNFINISHED = "checkpoint-is-incomplete.txt"
_WEIGHTS = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors|(adapter|pytorch)_model(_fsdp(_rank\d+)?|-\d+-of-\d+)?\.bin"
)
_SHARD = re.compile(r"(.*model)-\d+-of-(\d{5})\.(safetensors|bin)")
_INDEX = re.compile(r".*model\.(safetensors|bin)\.index\.json")
_SETTINGS = re.compile(r"((generation|adapter|tokenizer|(pre)?processor)_)?config\.json")
_BESIDE_WEIGHTS = re.compile(
    r"\..*|README\.md|(tokenizer|spiece|special_tokens_map|added_tokens|vocab|merges|chat_template)\.\w+|"
    + _SETTINGS.pattern
)
_OPTIMIZER = re.compile(r"(rank\d+-of-\d+-)?optimizer(_rank\d+)?\.(pt|bin)|optimizer(_0/|\.pt_).*")
_RANDOM = re.compile(r"rng_state(?:_(\d+))?\.pth")
_FSDP_DATA = re.compile(r"pytorch_model_fsdp_0/__([1-9]\d*)_\d+\.distcp")
_OTHER_STATE = re.compile(r"(scheduler|scaler)\.pt")


def recognises(survey: Survey) -> bool:
    names = survey.files
    if STATE in names:
        return ARGUMENTS in names or not _has_foreign_state(survey)
    numbered = re.fullmatch(r"(tmp-)?checkpoint-\d+", survey.name) is not None
    if ARGUMENTS in names or _UNFINISHED in names:  # save_model writes the arguments too, but no checkpoint
        return numbered or any(_OPTIMIZER.fullmatch(name) or _RANDOM.fullmatch(name) for name in names)
    if any(name.startswith("pytorch_model_fsdp_0/") for name in names) and numbered:
        return not any(name.startswith("random_states_") for name in names) and _has_only_fsdp(survey)
    # The Trainer writes its arguments before any other state, so with other state here this is some other script's.
    return numbered and all(_WEIGHTS.fullmatch(n) or _INDEX.fullmatch(n) or _BESIDE_WEIGHTS.fullmatch(n) for n in names)


def _has_only_fsdp(survey: Survey) -> bool:
    """Sharded FSDP saves no arguments, and begins with these files."""
    patterns = (re.compile(r"pytorch_model_fsdp_0/.*"), _OPTIMIZER, _RANDOM, _OTHER_STATE)
    return all(any(pattern.fullmatch(name) for pattern in patterns) for name in survey.files)


def _has_foreign_state(survey: Survey) -> bool:
    try:
        return "global_step" not in fields(read_json(survey.span(STATE)))
    except (DamageError, *GONE):
        return False


def check(survey: Survey) -> str:
    with_deepspeed = deepspeed.recognises(survey)
    with_fsdp = any(name.startswith("pytorch_model_fsdp") for name in survey.files)
    layout = "hf-deepspeed" if with_deepspeed else "hf-fsdp" if with_fsdp else "hf"
    if _UNFINISHED in survey.files:
        survey.problems.append(f"{_UNFINISHED} says that the save did not finish")
    if not survey.require([STATE], ": the Trainer writes it last, so the save did not finish"):
        return layout
    state = survey.json(STATE)
    if count(dig(state, "global_step")) is not None:
        survey.note_update(STATE, state["global_step"])
    elif state is not None:
        survey.problems.append(f"{STATE} has no global_step")
    arguments = survey.tensors(ARGUMENTS, needed=False) if ARGUMENTS in survey.files else None
    _check_weights(survey, optional=with_deepspeed)
    for prefix in dcp.folders(survey):
        dcp.check_folder(survey, prefix)

    kinds = (_OPTIMIZER, _RANDOM, _OTHER_STATE)
    state_files = [name for name in survey.files if any(kind.fullmatch(name) for kind in kinds)]
    only_model = dig(arguments, "save_only_model")
    if not with_deepspeed and (only_model is True or (only_model is None and not state_files)):
        survey.warnings.append("it has no optimizer state (save_only_model), so training cannot resume from it exactly")
        return layout
    if with_deepspeed:
        survey.require(["latest"], ": the Trainer cannot resume without it")
        engine = deepspeed.check_root(survey)
        if "lr_scheduler" in engine and engine["lr_scheduler"] is None:
            survey.require(["scheduler.pt"])
    else:
        if not any(map(_OPTIMIZER.fullmatch, state_files)):
            sharded = "pytorch_model_fsdp_0/.metadata" in survey.files
            survey.require(["optimizer_0/.metadata" if sharded else "optimizer.bin" if with_fsdp else "optimizer.pt"])
        survey.require(["scheduler.pt"])
    _check_ranks(survey, arguments)
    for name in state_files:
        if name.endswith((*TORCH_SUFFIXES, ".bin")) and "/" not in name:
            position = count(dig(survey.tensors(name), "last_epoch"))
            if name == "scheduler.pt" and position not in (None, survey.update):  # fp16 skips some updates
                survey.warnings.append(f"{name} is at step {position}, and {STATE} at {survey.update}")
    return layout


def recorded_terms(checkpoint: Path) -> dict[str, Any]:
    """The terms of the hook's contract that a Trainer's own files tell, for a checkpoint that we did not see saved."""
    present = {name: (checkpoint / name).stat().st_size for name in (STATE, ARGUMENTS) if (checkpoint / name).is_file()}
    survey = Survey(checkpoint, checkpoint.name, present, quick=True)
    state, arguments = survey.json(STATE), survey.tensors(ARGUMENTS)
    seeds = (dig(arguments, "data_seed"), dig(arguments, "seed"))
    terms = {
        "accumulation": dig(arguments, "gradient_accumulation_steps"),
        "batch": dig(state, "train_batch_size"),
        "learning_rate": dig(arguments, "learning_rate"),
        "max_steps": dig(state, "max_steps"),
        "data_order_seed": next((seed for seed in seeds if seed is not None), None),
    }
    return {name: value for name, value in terms.items() if type(value) in (int, float)}


def recorded_best(checkpoint: Path) -> list[str]:
    """The path of the Trainer's best checkpoint, as this one knew it."""
    state = checkpoint / STATE
    survey = Survey(checkpoint, checkpoint.name, {STATE: state.stat().st_size} if state.is_file() else {}, quick=True)
    best = dig(survey.json(STATE), "best_model_checkpoint")
    return [best] if isinstance(best, str) else []


def _check_weights(survey: Survey, *, optional: bool) -> None:
    weights = set(filter(_WEIGHTS.fullmatch, survey.files))
    for shard in filter(None, map(_SHARD.fullmatch, list(weights))):
        stem, total, suffix = shard.groups()
        weights.update(f"{stem}-{number:05d}-of-{total}.{suffix}" for number in range(1, int(total) + 1))
        survey.require([f"{stem}.{suffix}.index.json"])
    for index in filter(_INDEX.fullmatch, survey.files):
        weights.update(name for name in fields(dig(survey.json(index), "weight_map")).values() if type(name) is str)
    survey.require(sorted(weights))
    for name in sorted(weights & survey.files.keys()):
        survey.tensors(name)
    for name in filter(_SETTINGS.fullmatch, survey.files):
        survey.json(name)
    if weights or optional or any(name.startswith("pytorch_model_fsdp_0/") for name in survey.files):
        return
    known = (_OPTIMIZER, _RANDOM, _OTHER_STATE, re.compile(re.escape(ARGUMENTS)))
    others = (name for name in survey.files if not any(kind.fullmatch(name) for kind in known))
    if not any(name.endswith((*TORCH_SUFFIXES, ".bin", ".safetensors")) for name in others):  # a subclass's names
        survey.problems.append("model.safetensors is missing, and no other file holds weights")


def _check_ranks(survey: Survey, arguments: Any) -> None:
    if recorded := ranks(dig(arguments, "distributed_state", "num_processes")):
        if survey.world_size is None:
            survey.note_world_size(ARGUMENTS, recorded)
        survey.world_size = recorded
    numbered = [int(match[1]) for match in map(_RANDOM.fullmatch, survey.files) if match and match[1]]
    # Sharded FSDP saves no arguments, but its metadata has already vouched for a data file of each rank.
    numbered += [int(match[1]) for match in map(_FSDP_DATA.fullmatch, survey.files) if match]
    seen = (ranks(max(numbered) + 1) or 1) if numbered else 1
    # A single process numbers no file, so even rank 0's alone tells of two ranks.
    world_size = survey.world_size or max(survey.expected_world_size or 1, seen, 2 if numbered else 1)
    survey.require([f"rng_state_{rank}.pth" for rank in range(world_size)] if world_size > 1 else ["rng_state.pth"])
    for stem in ("pytorch_model_fsdp_rank", "optimizer_rank"):
        if any(name.startswith(stem) for name in survey.files):
            survey.require(f"{stem}{rank}.bin" for rank in range(world_size))
    survey.world_size = world_size
