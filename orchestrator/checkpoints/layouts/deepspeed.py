"""DeepSpeed: a tag folder, or a folder that holds `latest` and the tag that it names."""

import re
from collections.abc import Iterable
from itertools import islice
from typing import Any

from orchestrator.checkpoints.layouts.pickles import count, dig, fields
from orchestrator.checkpoints.layouts.survey import Survey, likely_update, ranks, stated_update
from orchestrator.checkpoints.layouts.tensor_files import TorchFile

MODEL = re.compile(r"(?:zero_pp_rank_(\d+)_)?mp_rank_(\d+)_model_states\.pt")
OPTIMIZER = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")
_GROUPS_COMPARED = 8


def is_tag(names: Iterable[str]) -> bool:
    return any(MODEL.fullmatch(name) or OPTIMIZER.fullmatch(name) for name in names)


def tags(survey: Survey) -> list[str]:
    """Oldest first."""
    split = (name.partition("/") for name in survey.files)
    found = {folder for folder, _, rest in split if is_tag([rest])}
    return sorted(found, key=lambda tag: (likely_update(tag) or 0, tag))


def recognises(survey: Survey) -> bool:
    return is_tag(survey.files) or bool(tags(survey)) or {"latest", "zero_to_fp32.py"} <= survey.files.keys()


def check(survey: Survey) -> str:
    if not is_tag(survey.files) and "latest" not in survey.files:
        survey.warnings.append("latest is missing, so DeepSpeed loads nothing unless it is given the tag")
    check_root(survey)
    return "deepspeed"


def find_tag(survey: Survey) -> str | None:
    """The prefix of the files that DeepSpeed would load."""
    if is_tag(survey.files):
        return ""
    present = tags(survey)
    if "latest" not in survey.files:
        return f"{present[-1]}/"
    with survey.reading("latest"):
        tag = survey.span("latest").head(4096).decode(errors="replace").strip()
        if tag in present:
            return f"{tag}/"
        survey.problems.append(f"latest names {tag[:80]!r}, which is missing or empty" if tag else "latest is empty")
    return None


def check_root(survey: Survey) -> dict[Any, Any]:
    """Gives the engine's state, as its first rank saved it."""
    prefix = find_tag(survey)
    if prefix is None:
        return {}
    for other in set(tags(survey)) - {prefix[:-1]}:  # other checkpoints, which say nothing about this one
        for name in survey.under(f"{other}/"):
            del survey.files[f"{other}/{name}"]
    names = survey.under(prefix)
    models = [match for match in map(MODEL.fullmatch, names) if match]
    shards = [match for match in map(OPTIMIZER.fullmatch, names) if match]
    engine = fields(survey.tensors(prefix + models[0][0])) if models else {}
    optimizer = dig(survey.tensors(prefix + shards[0][0]), "optimizer_state_dict") if shards else None

    if replicas := ranks(engine.get("dp_world_size")):
        survey.note_world_size(prefix + models[0][0], replicas * (ranks(engine.get("mp_world_size")) or 1))
    if survey.require(prefix + name for name in _grid(survey, models, shards, engine, optimizer)):
        steps = {match[0]: dig(survey.tensors(prefix + match[0]), "global_steps") for match in models[1:]}
        for name, step in steps.items():
            if None not in (count(step), count(engine.get("global_steps"))) and step != engine["global_steps"]:
                first = f"{models[0][0]} of step {engine['global_steps']}"
                survey.problems.append(f"{prefix}{name} is of step {step}, and {first}")
        _compare_shards(survey, [prefix + match[0] for match in shards])
    if (step := count(engine.get("global_steps"))) is not None:
        _compare_steps(survey, prefix, prefix + models[0][0], step)
    return engine


def _grid(
    survey: Survey, models: list[re.Match[str]], shards: list[re.Match[str]], engine: dict[Any, Any], optimizer: Any
) -> list[str]:
    """The files that should be here. Their names do not say how many there are, but their contents do."""
    slices = ranks(engine.get("mp_world_size")) or ranks(max(int(match[2]) for match in models + shards) + 1) or 1
    partitions = dig(optimizer, "partition_count")  # for each group: experts are spread over fewer ranks
    recorded = max((ranks(n) or 0 for n in (partitions if type(partitions) is list else [partitions])), default=0)
    seen = ranks(max(int(match[1] or 0) for match in models + shards) + 1) or 1
    replicas = recorded or ranks(engine.get("dp_world_size")) or max(seen, (survey.expected_world_size or 0) // slices)
    if not ranks(replicas * slices):
        replicas = 1
    grid = [f"zero_pp_rank_{rank}_mp_rank_{part:02d}" for part in range(slices) for rank in range(replicas)]
    split = any(match[1] for match in models) or dig(optimizer, "zero_stage") == 3
    names = [f"{stem}_model_states.pt" for stem in (grid if split else (f"mp_rank_{n:02d}" for n in range(slices)))]
    if shards or engine.get("param_shapes"):  # only an engine with a sharded optimizer saves the shapes
        bf16 = shards[0][0].startswith("bf16_") if shards else dig(engine, "ds_config", "bf16", "enabled") is True
        names += [f"{'bf16_' if bf16 else ''}{stem}_optim_states.pt" for stem in grid]
    return names


def _compare_shards(survey: Survey, names: list[str]) -> None:
    """Skipped updates put the optimizer behind the engine, but never one rank behind another."""
    first_at: dict[float, str] = {}
    for name in names:
        if isinstance(file := survey.open(name), TorchFile):
            zero = dig(file.value, "optimizer_state_dict")
            states = fields(dig(zero, "base_optimizer_state", "state") or dig(zero, "optimizer_state_dict", "state"))
            with survey.reading(name):
                steps = [file.number(dig(state, "step")) for state in islice(states.values(), _GROUPS_COMPARED)]
                if step := max(filter(None, steps), default=None):
                    first_at.setdefault(step, name)
    if len(first_at) > 1:
        (old, stale), (new, fresh) = min(first_at.items()), max(first_at.items())
        survey.problems.append(f"{stale} is of optimizer step {old:.0f}, and {fresh} of step {new:.0f}")


def _compare_steps(survey: Survey, prefix: str, name: str, step: int) -> None:
    claims = (survey.expected_update, survey.update, stated_update(prefix[:-1]))
    survey.update = update = next((claim for claim in claims if claim is not None), step)
    if step > update:
        survey.problems.append(f"{name} is of step {step}, ahead of update {update}: it was saved in mid-update")
    elif step < update:
        survey.warnings.append(f"{name} is of step {step}, behind update {update}")
