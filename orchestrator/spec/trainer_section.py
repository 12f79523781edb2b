"""What a `trainer:` section leaves to files: their settings, and how much data they hold.

The settings are copied in, so that the spec holds all of them wherever the arm goes. The data is counted before
anything is queued, to learn whether it lasts and what an epoch is.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from orchestrator.errors import Problem, SpecError
from orchestrator.model.arm import ArmSpec, Settings
from orchestrator.model.trainer import Source, Trainer
from orchestrator.spec.parsing.documents import read_document
from orchestrator.spec.parsing.nodes import Node, Origin, merge
from orchestrator.spec.parsing.validation import validate
from trainonce.stages import WIDTHS, Stage, count_windows, plan_stages, records_in

SettingsT = TypeVar("SettingsT", bound=Settings)
_EPOCHS = re.compile(r"\s*([0-9]*\.?[0-9]+)\s*(?:epochs?|ep)\s*", re.IGNORECASE)


class _TokenizerName(BaseModel):
    name: str | None = None


class _Manifest(BaseModel):
    """What `data prepare` wrote beside a token file."""

    dtype: str | None = None
    vocabulary: int = 0
    tokenizer: _TokenizerName = _TokenizerName()


def complete(trainer: Node) -> Node:
    """A value that still holds a placeholder is left for a second call."""
    keys = dict(trainer.mapping("trainer"))
    if (file := trainer.get("deepspeed")) and _is_text(file):
        keys["deepspeed"] = Node.wrap(read_document(Path(file.value), file.origin).plain(), file.origin)
    sources = [keys[key] for key in ("data", "validation") if trainer.get(key)]
    manifests = [
        _manifest(each) for node in sources for each in (node.value if isinstance(node.value, list) else [node])
    ]
    for key in filter(trainer.get, ("data", "validation")):
        node = keys[key]
        keys[key] = (
            replace(node, value=[*map(_with_dtype, node.value)]) if isinstance(node.value, list) else _with_dtype(node)
        )
    model = trainer.get("model") or Node({}, trainer.origin)
    vocabulary = max((each.vocabulary for each in manifests), default=0)
    if hf := model.get("hf"):
        keys["model"] = _with_folder(_flattened(model, hf))
    elif vocabulary and not model.get("factory"):
        keys["model"] = merge(Node.wrap({"gpt": {"vocabulary": vocabulary}}, model.origin), model)
    return replace(trainer, value=keys)


def _manifest_of(path: str) -> _Manifest:
    """Another tool's manifest.json is passed over. A damaged one of ours is not: it gives the width of a token."""
    file = Path(path).parent / "manifest.json"
    if not (path.endswith(".bin") and os.path.isfile(file) and os.access(file, os.R_OK)):
        return _Manifest()
    data, mend = file.read_bytes(), "Restore it, or run `trainonce data prepare` again."
    try:
        found = json.loads(data)
        files = found.get("files") if isinstance(found, dict) else None
        return _Manifest.model_validate(found if isinstance(files, dict) and Path(path).name in files else {})
    except ValidationError as error:
        detail = error.errors()[0]
        raise SpecError([Problem(str(file), None, f"{detail['loc'][0]}: {detail['msg']}. {mend}")]) from None
    except ValueError as error:
        if data.strip() and b'"vocabulary"' not in data:
            return _Manifest()
        raise SpecError([Problem(str(file), None, f"This is not valid JSON: {error}. {mend}")]) from None


def _manifest(source: Node) -> _Manifest:
    path = source.get("path") or source
    return _manifest_of(path.value) if _is_text(path) else _Manifest()


def _with_dtype(source: Node) -> Node:
    if dtype := _manifest(source).dtype:
        given = source if isinstance(source.value, dict) else Node({"path": source}, source.origin)
        return merge(Node.wrap({"dtype": dtype}, source.origin), given)
    return source


def _flattened(model: Node, hf: Node) -> Node:
    """`hf: {name: X, revision: Y}` is `hf: X, revision: Y`."""
    if not isinstance(hf.value, dict):
        return model
    named = hf.get("name") or hf.get("path")
    if named is None:
        raise hf.origin.error("trainer.model.hf needs a name, or the path of a folder.")
    return replace(model, value={**model.value, **hf.without("name", "path").value, "hf": named})


def _with_folder(model: Node) -> Node:
    hf, revision = model.value["hf"], model.get("revision")
    given = (
        {"revision": Node(revision.string("revision"), revision.origin)} if revision else {}
    )  # a commit may be all digits
    if _is_text(hf) and (hf.value.startswith(tuple("/.~$")) or (hf.origin.folder / hf.value).is_dir()):
        folder = hf.path("trainer.model.hf")
        if not (config := _json(folder / "config.json")):
            raise hf.origin.error(f"trainer.model.hf: {folder} has no config.json. Name a model's folder.")
        given["hf"] = Node(str(folder), replace(hf.origin, literal=True))
        longest = config.get("max_position_embeddings") or config.get("n_positions") or 1024
        given |= {"context": Node(longest, hf.origin)} if longest < 1024 and not model.get("context") else {}
    return replace(model, value={**model.value, **given})


def _is_text(node: Node) -> bool:
    return isinstance(node.value, str) and "{{" not in node.value


def _json(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return found if isinstance(found := json.loads(path.read_bytes()), dict) else {}
    return {}


def validate_with_epochs(tree: Node, model: type[SettingsT]) -> SettingsT:
    """An `until` in epochs stands at the end of the schedule, until `count_epochs` knows the global batch."""
    if _epochs_in(tree) is None:
        return validate(tree, model)
    settings = validate(tree.without("until"), model)
    if settings.trainer is None or settings.trainer.model.brings_data:
        raise tree.value["until"].origin.error(
            "until: epochs can be counted only in files that the built-in trainer reads. Give an update."
        )
    return settings.model_copy(update={"until": settings.trainer.schedule.updates})


def count_epochs(spec: ArmSpec, tree: Node) -> ArmSpec:
    """`until: 2 epochs` becomes the update that ends the last stage's second epoch."""
    if (epochs := _epochs_in(tree)) is None:
        return spec
    last = stages_of(spec, tree.nearest(["trainer", "data"]).origin)[-1]
    return spec.model_copy(update={"until": last.start - 1 + last.updates_in(epochs)})


def _epochs_in(tree: Node) -> float | None:
    until = tree.get("until")
    counted = until and until.get("epochs")
    match = until and _EPOCHS.fullmatch(f"{counted.value} epochs" if counted else str(until.value))
    return float(match[1]) if match else None


def check_supply(settings: ArmSpec, tree: Node) -> None:
    """A factory's own data is counted when its job starts."""
    trainer = settings.trainer
    if trainer is None or trainer.model.brings_data:
        return
    if _epochs_in(tree) is not None:  # the update that they come to must pass as one that was typed would
        until = Node(settings.until, tree.value["until"].origin)
        validate(replace(tree, value={**tree.value, "until": until}), ArmSpec if tree.get("science") else Settings)
    origin = tree.nearest(["trainer", "data"]).origin
    if trainer.validation:
        _count(trainer, trainer.validation, tree.nearest(["trainer", "validation"]).origin)
    shortages = (stage.shortage(settings.target or 0) for stage in stages_of(settings, origin))
    if problems := [origin.problem(shortage) for shortage in shortages if shortage]:
        raise SpecError(problems)


def stages_of(settings: ArmSpec, origin: Origin) -> list[Stage]:
    trainer = settings.trainer
    assert trainer is not None
    return plan_stages(
        [stage.start for stage in trainer.data],
        [_count(trainer, stage, origin) for stage in trainer.data],
        [stage.epochs or trainer.epochs for stage in trainer.data],
        trainer.batch.of_a_rank * settings.written_for,
        trainer.schedule.updates,
        [stage.skip for stage in trainer.data],
    )


def describe_supply(settings: ArmSpec) -> Iterator[str]:
    """For the plan."""
    trainer, until = settings.trainer, settings.target or 0
    if trainer is None or trainer.model.brings_data:
        return
    for stage, source in zip(stages_of(settings, Origin("trainer", None, Path())), trainer.data, strict=True):
        name, used = Path(source.path or "").name, stage.used(until)
        span = f"Updates {stage.start} to {min(stage.end, until)} go through it {used / stage.samples:.2f} times."
        yield (
            f"{name} has {stage.samples:,} samples, or {stage.per_epoch:,} updates an epoch. {span if used else ''}"
        ).strip()
        made_with = _manifest_of(source.path or "").tokenizer.name
        if trainer.model.hf and source.kind == "bytes":
            yield f"{name} IS READ AS BYTES, not with the model's tokenizer. Tokenize it with `trainonce data prepare`."
        elif trainer.model.hf and made_with not in (None, trainer.model.hf):
            yield f"{name} was tokenized with {made_with}. Make sure that this is the tokenizer of {trainer.model.hf}."
    kinds = {source.kind == "tokens" for source in trainer.sources.values()}
    if len(kinds) > 1 and not (trainer.model.hf or trainer.model.factory):
        yield "SOME FILES ARE READ AS BYTES and others as tokens, so an id means two things. Tokenize them all alike."
    if trainer.model.hf and not (trainer.model.folder or trainer.model.revision):
        yield f"If {trainer.model.hf} changes on the hub, a resume is refused. Pin it with trainer.model.revision."


def _count(trainer: Trainer, source: Source, origin: Origin) -> int:
    path, model = source.path or "", trainer.model
    if not os.path.isfile(path):
        raise origin.error(f"trainer.data: {path} is not a file. Name text, a .bin of tokens, or a .jsonl of records.")
    stat, most = os.stat(path), None if model.hf or model.factory else model.gpt.vocabulary
    if source.kind == "records":
        return _count_records(path, source.field, most, stat.st_size, stat.st_mtime_ns)
    if Path(path).suffix.lower() in (".gz", ".zst", ".zip", ".npy", ".parquet", ".arrow", ".pt"):
        raise origin.error(f"trainer.data: {path} is neither text, .bin nor .jsonl. See `trainonce data prepare`.")
    manifest = _manifest_of(path)
    width, vocabulary = WIDTHS[source.token_type], manifest.vocabulary
    if (written := manifest.dtype or source.dtype) != source.dtype:
        raise origin.error(f"trainer.data: {path} holds {written}, as its manifest says. Leave `dtype` out.")
    if stat.st_size % width:
        raise origin.error(
            f"trainer.data: {path} has {stat.st_size} bytes, which is no whole number of {source.dtype}. Check `dtype`."
        )
    if most and vocabulary > most:
        raise origin.error(
            f"trainer.data: {path} has a vocabulary of {vocabulary}, and the model {most}. "
            "Raise trainer.model.gpt.vocabulary."
        )
    if not (count := count_windows(path, source.token_type, model.window)):
        raise origin.error(
            f"trainer.data: {path} has {stat.st_size} bytes, and one sample takes {(model.window + 1) * width}. "
            "Add data, or lower the model's `context`."
        )
    return count


@lru_cache(maxsize=64)
def _count_records(path: str, field: str, vocabulary: int | None, *_version: int) -> int:
    """A bad line is found now, and not on the second day. Only a `gpt` has a known `vocabulary`."""
    count, problems = 0, []
    for number, _, line in records_in(path):
        count += 1
        try:
            fault = _fault_of(json.loads(line), field, vocabulary)
        except (ValueError, RecursionError) as error:
            fault = f"This is not a line of JSON in UTF-8: {error}. Write one object on each line, and nothing else."
        problems += [Problem(path, number, fault)] if fault else []
        if len(problems) >= 10:
            break
    if problems or not count:
        raise SpecError(problems or [Problem(path, None, "It has no records.")])
    return count


def _fault_of(record: Any, field: str, vocabulary: int | None) -> str | None:
    def holds(key: str, kind: type) -> bool:
        return isinstance(record, dict) and isinstance(record.get(key), kind) and bool(record[key])

    if holds(field, str) or (holds("completion", str) and isinstance(record.get("prompt"), str)):
        return None
    if ids := next((record[key] for key in ("tokens", "input_ids") if holds(key, list)), None):
        if not all(type(each) is int and each >= 0 for each in ids):
            return "Its tokens are not all whole numbers."
        fits = vocabulary is None or max(ids) < vocabulary
        return None if fits else f"It has the token {max(ids)}, and trainer.model.gpt.vocabulary is {vocabulary}."
    if holds("messages", list):
        if not all(isinstance(each, dict) and {"role", "content"} <= each.keys() for each in record["messages"]):
            return "Each of its messages needs a role and a content."
        if not any(each["role"] == "assistant" for each in record["messages"][1:]):
            return "None of its replies has the role `assistant`, so nothing of it would be learnt."
        return None if vocabulary is None else "`messages` need the chat template of an hf model."
    return (
        f"The record has none of `{field}`, `prompt` with `completion`, `messages` and `tokens`. "
        "Set the stage's `field`."
    )
